"""The manifests as kustomize builds them, and the pods that they lead to."""

import copy
import os
import shutil
from dataclasses import dataclass

import pytest
import yaml

from tests.support.processes import ROOT, run

SOURCE = ROOT / "k8s"
FOLDERS = sorted(
    str(file.parent.relative_to(SOURCE))
    for file in SOURCE.rglob("kustomization.yaml")
    if yaml.safe_load(file.read_text())["kind"] == "Kustomization"
)
JOBS = [folder for folder in FOLDERS if folder.startswith("jobs/")]
CLUSTERS = [folder for folder in FOLDERS if folder not in JOBS]
MANUAL = (ROOT / "docs/guides/kubernetes.md").read_text()


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    found = shutil.which(name, path=ROOT / ".venv" / "kubernetes" / "bin") or shutil.which(name)
    return found or missing(f"no {name}: run scripts/install_kubernetes.sh")


def build_all(scratch):
    """From a copy, with tokens that are made as the manual says."""
    kustomize = program("kustomize")
    shutil.copytree(SOURCE, scratch / "k8s", ignore=shutil.ignore_patterns("tokens.env"))
    making = next(line for line in MANUAL.splitlines() if line.endswith("> k8s/base/tokens.env"))
    run("-ec", making, command="sh", cwd=scratch, check=True)
    built = {}
    for folder in FOLDERS:
        result = run("build", scratch / "k8s" / folder, command=kustomize)
        assert (result.returncode, result.stderr) == (0, ""), folder
        built[folder] = list(yaml.safe_load_all(result.stdout))
    return built


def each(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def one(objects, kind, name=None):
    (found,) = (item for item in each(objects, kind) if name in (None, item["metadata"]["name"]))
    return found


def groups(cluster):
    spec = cluster["spec"]
    return {"headgroup": spec["headGroupSpec"]} | {g["groupName"]: g for g in spec["workerGroupSpecs"]}


@dataclass
class Pod:
    name: str
    labels: dict
    spec: dict

    @property
    def container(self):
        return self.spec["containers"][0]

    def manifest(self, namespace):
        metadata = {"name": self.name, "namespace": namespace, "labels": self.labels}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": self.spec}


def pods(objects):
    """One for each template, by its group's or its owner's name."""
    found = []
    for cluster in each(objects, "RayCluster"):
        found += [_ray_pod(cluster, name, group) for name, group in groups(cluster).items()]
    for item in each(objects, "Deployment") + each(objects, "Job"):
        found.append(_pod(item["metadata"]["name"], item["spec"]["template"]))
    return {pod.name: pod for pod in found}


def _pod(name, template):
    template = copy.deepcopy(template)
    return Pod(name, template.get("metadata", {}).get("labels", {}), template["spec"])


def _ray_pod(cluster, name, group):
    """With the labels that KubeRay adds, and its autoscaler beside the head."""
    pod, is_head = _pod(name, group["template"]), name == "headgroup"
    pod.labels["ray.io/cluster"], pod.labels["ray.io/group"] = cluster["metadata"]["name"], name
    pod.labels["ray.io/node-type"] = "head" if is_head else "worker"
    pod.labels["ray.io/is-ray-node"] = "yes"
    if is_head and cluster["spec"].get("enableInTreeAutoscaling"):
        options = cluster["spec"].get("autoscalerOptions", {})
        given = {key: options[key] for key in ("securityContext", "volumeMounts", "env") if key in options}
        pod.spec["containers"].append({"name": "autoscaler", "image": pod.container["image"], **given})
    return pod


def selected(labels, among):
    return [pod for pod in among.values() if labels.items() <= pod.labels.items()]
