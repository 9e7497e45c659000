"""The commands that KubeRay 1.7 makes of a RayCluster and a RayJob."""

import json
import math
import shlex

from ray.autoscaler._private.kuberay.utils import parse_quantity

_STANDARD_RESOURCES = {"cpu": "num-cpus", "gpu": "num-gpus", "memory": "memory"}


def ray_start(group, head=None):
    """A line for bash. `head` is the head's name, for a group of workers."""
    resources = group["template"]["spec"]["containers"][0]["resources"]
    limits = resources["limits"]
    flags = {
        "num-cpus": math.ceil(parse_quantity((resources["requests"] | limits)["cpu"])),
        "memory": int(parse_quantity(limits["memory"])),
        "metrics-export-port": 8080,
        "dashboard-agent-listen-port": 52365,
    }
    flags |= {"address": f"{head}:6379"} if head else {"head": "true", "dashboard-host": "0.0.0.0"}
    if not head:
        flags["no-monitor"] = "true"  # the autoscaler has its own container
    if "nvidia.com/gpu" in limits:
        flags["num-gpus"] = limits["nvidia.com/gpu"]
    flags |= group["rayStartParams"] | {"block": "true"}
    custom = {}
    for name, amount in group.get("resources", {}).items():
        if flag := _STANDARD_RESOURCES.get(name.lower()):
            flags[flag] = int(parse_quantity(amount))
        else:
            custom[name] = float(amount)
    if custom:
        flags["resources"] = shlex.quote(json.dumps(custom))
    words = [f"--{key}" if value == "true" else f"--{key}={value}" for key, value in flags.items()]
    return " ".join(["ray", "start", *words])
