"""The commands and variables that KubeRay 1.7 makes of a RayCluster."""

import json
import math
import shlex

from ray.autoscaler._private.kuberay.utils import parse_quantity

from tests.kubernetes.manifests import groups, pods

HEAD_SERVICE = "dinfer-head-svc"
_STANDARD_RESOURCES = {"cpu": "num-cpus", "gpu": "num-gpus", "memory": "memory"}


def ray_pod(cluster, name):
    """A group's, as the operator would hand it to a kubelet."""
    pod, is_head = pods([cluster])[name], name == "headgroup"
    container, redis = pod.container, cluster["spec"]["gcsFaultToleranceOptions"]
    own = [*container.get("command", []), *container.get("args", [])]
    start = _ray_start(groups(cluster)[name], None if is_head else HEAD_SERVICE)
    container["command"], container["args"] = (
        ["bash", "-c"],
        [f"{' '.join(own)} && {start}" if own else start],
    )
    added = {"RAY_NODE_TYPE_NAME": name, "RAY_ADDRESS": f"{'127.0.0.1' if is_head else HEAD_SERVICE}:6379"}
    if is_head:
        added["RAY_REDIS_ADDRESS"] = redis["redisAddress"]
        container["env"].append({"name": "REDIS_PASSWORD", **redis["redisPassword"]})
    container["env"] = [*container["env"], *({"name": key, "value": value} for key, value in added.items())]
    return pod


def _ray_start(group, head):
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
        flags["redis-password"] = "$REDIS_PASSWORD"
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
