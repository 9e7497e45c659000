"""Why KubeRay 1.7's operator would refuse a RayCluster that the API server has accepted.

These are the rules of its `controllers/ray/utils/validation.go`, and its webhook's rule on group names. The
feature gates are at their defaults, so a field behind a closed gate is refused whatever it holds.
"""

import re

from packaging.version import Version

_LONGEST_NAME = 53
_GATED = ("historyServerOptions", "networkPolicy", "tlsOptions")
_LABEL = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"(?=[^/]{1,253}/)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_V2_VARIABLE = "RAY_enable_autoscaler_v2"


def refusals(item):
    """Every rule that the object breaks. The operator stops at the first."""
    metadata, spec = item["metadata"], item["spec"]
    name, annotations = metadata["name"], metadata.get("annotations", {})
    rules = {
        "the name is too long": len(name) > _LONGEST_NAME,
        "the name is no DNS-1035 label": not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name),
    }
    rules |= _upgrade(spec, metadata.get("labels", {})) | _cluster(spec, annotations)
    return [rule for rule, is_broken in rules.items() if is_broken]


def _upgrade(spec, labels):
    kind = spec.get("upgradeStrategy", {}).get("type")
    is_owned = labels.get("ray.io/originated-from-crd") in ("RayJob", "RayService")
    return {
        "an unknown upgradeStrategy": kind not in (None, "Recreate", "None"),
        "an upgradeStrategy in a cluster that another object made": kind and is_owned,
    }


def _cluster(spec, annotations):
    workers = spec.get("workerGroupSpecs", [])
    groups = {"head": spec["headGroupSpec"]} | {group["groupName"]: group for group in workers}
    if not all(_pod(group).get("containers") for group in groups.values()):
        return {"a group has no container": True}
    rules = {"two groups have one name": len({group["groupName"] for group in workers}) < len(workers)}
    rules |= {f"{field} needs a feature gate": field in spec for field in _GATED}
    rules |= _autoscaler(spec) | _fault_tolerance(spec, annotations) | _authentication(spec)
    for name, group in groups.items():
        own = _group(spec, group) | (_worker_group(spec, group) if "groupName" in group else {})
        rules |= {f"{name}: {rule}": is_broken for rule, is_broken in own.items()}
    return rules


def _group(spec, group):
    flags, labels = group.get("rayStartParams", {}), group.get("labels", {})
    in_flags = any(map(flags.get, ("num-cpus", "num-gpus", "memory", "resources")))
    on_v2 = spec.get("enableInTreeAutoscaling") and spec.get("autoscalerOptions", {}).get("version") == "v2"
    return {
        "resources are in rayStartParams too": group.get("resources") and in_flags,
        "labels are in rayStartParams": "labels" in flags,
        "a label's key is invalid": not all(re.fullmatch(f"({_DOMAIN}/)?{_LABEL}", k, re.A) for k in labels),
        "a label's value is invalid": not all(re.fullmatch(f"({_LABEL})?", v, re.A) for v in labels.values()),
        "its pods restart under autoscaler v2": on_v2 and _restarts(group),
    }


def _worker_group(spec, group):
    least, most = group.get("minReplicas"), group.get("maxReplicas")
    scales, is_bounded = spec.get("enableInTreeAutoscaling"), None not in (least, most)
    has_v2 = spec.get("autoscalerOptions", {}).get("version") == "v2" or _v2_by_variable(spec)
    return {
        "it lacks a bound, with no autoscaler": not scales and not is_bounded,
        "a bound is negative": min(least or 0, most or 0) < 0,
        "minReplicas is over maxReplicas": is_bounded and least > most,
        "it is suspended under the autoscaler": scales and group.get("suspend"),
        "idleTimeoutSeconds is negative": group.get("idleTimeoutSeconds", 0) < 0,
        "idleTimeoutSeconds needs autoscaler v2": "idleTimeoutSeconds" in group and not has_v2,
        "priority needs autoscaler v2": group.get("priority") and not has_v2,
        "priority needs Ray 2.56": group.get("priority") and not _has_ray(spec, "2.56"),
    }


def _autoscaler(spec):
    scales, options = spec.get("enableInTreeAutoscaling"), spec.get("autoscalerOptions", {})
    given_twice = "version" in options and _V2_VARIABLE in _head_variables(spec)
    return {
        "autoscaler v2 is asked for, with no autoscaler": not scales and _v2_by_variable(spec),
        "the autoscaler's version is given twice": scales and given_twice,
        "the autoscaler's idleTimeoutSeconds is negative": options.get("idleTimeoutSeconds", 0) < 0,
        "the autoscaler's command is the operator's": "KUBERAY_GEN_AUTOSCALER_START_CMD"
        in _variables(options),
    }


def _fault_tolerance(spec, annotations):
    variables, flags = _head_variables(spec), spec["headGroupSpec"].get("rayStartParams", {})
    options, annotated = spec.get("gcsFaultToleranceOptions"), annotations.get("ray.io/ft-enabled", "")
    rules = {
        "Redis's user is outside the options": flags.get("redis-username") or "REDIS_USERNAME" in variables
    }
    if options is None:
        has_redis = "RAY_REDIS_ADDRESS" in variables
        return rules | {"Redis is named, with no fault tolerance": has_redis and annotated.lower() != "true"}
    return rules | {
        "fault tolerance is annotated too": annotated,
        "Redis's password is outside the options": flags.get("redis-password")
        or "REDIS_PASSWORD" in variables,
        "Redis's address is outside the options": "RAY_REDIS_ADDRESS" in variables,
        "the storage namespace is outside the options": annotations.get("ray.io/external-storage-namespace"),
        "rocksdb needs a feature gate": options.get("backend") == "rocksdb",
        "storage is only for rocksdb": options.get("backend") != "rocksdb" and "storage" in options,
    }


def _authentication(spec):
    options = spec.get("authOptions", {})
    by_token, by_kubernetes = options.get("mode") == "token", options.get("enableK8sTokenAuth")
    return {
        "tokens need Ray 2.52": by_token and not _has_ray(spec, "2.52"),
        "Kubernetes's tokens need Ray 2.55": by_kubernetes and not _has_ray(spec, "2.55"),
        "Kubernetes's tokens need the mode `token`": by_kubernetes and not by_token,
        "Kubernetes's tokens take no Secret": by_kubernetes and options.get("secretName"),
    }


def _pod(group):
    return group["template"]["spec"]


def _restarts(group):
    return _pod(group).get("restartPolicy", "Never") != "Never"


def _variables(container):
    return {variable["name"]: variable.get("value") for variable in container.get("env", [])}


def _head_variables(spec):
    return _variables(_pod(spec["headGroupSpec"])["containers"][0])


def _v2_by_variable(spec):
    return _head_variables(spec).get(_V2_VARIABLE) in ("1", "true")


def _has_ray(spec, least):
    stated = re.match(r"v?\d+(\.\d+)+", spec.get("rayVersion", ""))
    return bool(stated) and Version(stated[0]) >= Version(least)
