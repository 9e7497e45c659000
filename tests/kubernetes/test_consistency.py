"""What no API server checks: that the objects, the image and the pins agree with each other."""

import re
import shlex
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from dinfer.backend.registry import installed
from tests.kubernetes.manifests import (
    FOLDERS,
    JOBS,
    MANUAL,
    SOURCE,
    each,
    groups,
    one,
    pods,
    selected,
)
from tests.support.processes import ROOT

CLUSTERS = [folder for folder in FOLDERS if folder not in JOBS]
DOCKERFILE = (ROOT / "workers" / "Dockerfile").read_text()


def values(words, flag):
    return [words[place + 1] for place, word in enumerate(words) if word == flag]


def with_cluster(built, folder):
    return built[folder] + (built["base"] if folder in JOBS else [])


@pytest.mark.parametrize("folder", CLUSTERS)
def test_rays_autoscaler_can_supply_all_that_the_job_asks_for(built, folder):
    cluster, job = one(built[folder], "RayCluster"), one(built[folder], "RayJob")["spec"]
    assert job["clusterSelector"] == {"ray.io/cluster": cluster["metadata"]["name"]}
    for group in cluster["spec"]["workerGroupSpecs"]:
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]

    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()

    def room(resource, size):
        return sum(kind["resources"].get(resource, 0) * kind[size] for kind in kinds)

    words = shlex.split(job["entrypoint"])
    asked = dict(re.fullmatch(r"(\w+)\.(\w+)=1", text).groups() for text in values(words, "--resource"))
    assert room(asked.pop("gateway"), "min_workers") == int(*values(words, "--gateways"))
    assert set(asked) == set(values(words, "--compute")[0].split(",")) <= set(installed())
    for resource in asked.values():
        assert room(resource, "min_workers") >= int(values(words, "--replicas")[0].split(":")[0])
    assert not any(kind["resources"]["CPU"] for kind in kinds if "gateway" in kind["resources"])
    assert room("GPU", "max_workers") == room("cuda", "max_workers")


def test_the_gpu_overlay_adds_only_cuda_to_the_command_that_is_run_for_real(built):
    base, gpu = (one(built[folder], "RayJob")["spec"]["entrypoint"] for folder in ("base", "gpu"))
    assert gpu.replace("--compute cuda,", "--compute ").replace(" --resource cuda.cuda=1", "") == base


@pytest.mark.parametrize("folder", CLUSTERS)
def test_each_group_has_a_budget_that_only_the_head_cannot_spare(built, folder):
    among, all_groups = pods(built[folder]), groups(one(built[folder], "RayCluster"))
    spare = {}
    for budget in each(built[folder], "PodDisruptionBudget"):
        (pod,) = selected(budget["spec"]["selector"]["matchLabels"], among)
        spare[pod.name] = all_groups[pod.name].get("minReplicas", 1) > budget["spec"]["minAvailable"]
    assert spare == {name: name != "headgroup" for name in all_groups}


@pytest.mark.parametrize("folder", CLUSTERS)
def test_services_lead_to_the_gateways_ports(built, folder):
    for service in each(built[folder], "Service"):
        (pod,) = selected(service["spec"]["selector"], pods(built[folder]))
        assert pod.name == "gateway"
        ports = {port["name"]: port["containerPort"] for port in pod.container["ports"]}
        # A headless Service translates no port.
        assert all(ports[port["targetPort"]] == port["port"] for port in service["spec"]["ports"])


def test_the_policies_let_in_only_who_must_come(built):
    policies = [policy["spec"] for policy in each(built["gpu"], "NetworkPolicy")]
    among = pods(built["gpu"] + [item for folder in JOBS for item in built[folder]])

    def chosen(selector):
        return [pod.name for pod in selected(selector.get("matchLabels", {}), among)]

    assert {name for policy in policies for name in chosen(policy["podSelector"])} == set(among)
    opened = {
        (source, target, port.get("port"))
        for policy in policies
        for target in chosen(policy["podSelector"])
        for rule in policy.get("ingress", [])
        for peer in rule["from"]
        if "namespaceSelector" not in peer
        for source in chosen(peer["podSelector"])
        for port in rule.get("ports", [{}])
    }
    ray = groups(one(built["gpu"], "RayCluster"))
    jobs = {job["metadata"]["name"] for folder in JOBS for job in each(built[folder], "Job")}
    assert opened == {
        *((source, target, None) for source in ray for target in ray),
        *((job, "gateway", port) for job in jobs for port in (8000, 8001)),
        ("dinfer-serve", "headgroup", 8265),
    }


def test_prometheus_is_sent_to_every_gateway_and_let_in(built):
    (job,) = yaml.safe_load((SOURCE / "prometheus.yaml").read_text())["scrape_configs"]
    (target,) = job["dns_sd_configs"]
    name, namespace, *_ = target["names"][0].split(".")
    service = one(built["base"], "Service", name)
    assert (service["metadata"]["namespace"], service["spec"]["clusterIP"]) == (namespace, "None")
    assert target["port"] == next(p["port"] for p in service["spec"]["ports"] if p["name"] == "metrics")
    rules = one(built["base"], "NetworkPolicy", "dinfer-ray")["spec"]["ingress"]
    assert any({"port": target["port"]} in rule.get("ports", []) for rule in rules)


@pytest.mark.parametrize("folder", FOLDERS)
def test_all_that_pods_name_exists(built, folder):
    objects = with_cluster(built, folder)
    for pod in pods(built[folder]).values():
        for variable in pod.container.get("env", []):
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert one(objects, "Secret", secret["name"])["data"][secret["key"]]
        for volume in pod.spec["volumes"]:
            if "configMap" in volume:
                one(objects, "ConfigMap", volume["configMap"]["name"])
            elif "persistentVolumeClaim" in volume:
                one(objects, "PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"])
            elif "secret" in volume and not volume["secret"].get("optional"):
                one(objects, "Secret", volume["secret"]["secretName"])


def test_only_the_head_is_given_the_control_token(built):
    among = pods([item for folder in FOLDERS for item in built[folder]])
    assert [name for name, pod in among.items() if "control-token" in str(pod.spec)] == ["headgroup"]
    secret = one(built["base"], "Secret", "dinfer-tokens")["data"]
    assert secret["token"] != secret["control-token"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_pods_fit_the_image(built, folder):
    (user,) = set(re.findall(r"^USER (\d+):", DOCKERFILE, re.M))
    (home,) = re.findall(r"^ENV HOME=(\S+)", DOCKERFILE, re.M)
    for pod in pods(built[folder]).values():
        assert pod.spec["securityContext"]["runAsUser"] == int(user)
        assert pod.container["resources"]["requests"].keys() >= {"cpu", "memory"}
        assert "memory" in pod.container["resources"]["limits"]
        for container in pod.spec["containers"]:
            assert ":" in container["image"], "k8s/settings did not give it a tag"
            assert home in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_the_cluster_names_the_ray_that_the_image_has(built):
    assert re.search(r'^RUN pip install --constraint requirements.txt .*"ray\[default\]"', DOCKERFILE, re.M)
    version = one(built["base"], "RayCluster")["spec"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / "requirements.txt").read_text().splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = (need.specifier for need in map(Requirement, project["dependencies"]) if need.name == "ray")
    major, minor, _ = Version(version).release
    assert (version in allowed, f"{major}.{minor + 1}.0" in allowed) == (True, False)


def test_the_builder_is_sent_just_what_the_image_copies():
    lines = re.findall(r"^COPY (?!--from)(.*)", DOCKERFILE, re.M)
    copied = {path for line in lines for path in line.split()[:-1]}
    assert all((ROOT / path).exists() for path in copied)
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))


def test_the_core_is_built_on_the_base_of_the_image_by_a_rust_that_is_new_enough():
    bases = {stage: base for base, stage in re.findall(r"^FROM (\S+) AS (\S+)", DOCKERFILE, re.M)}
    assert bases["core"] == bases["common"]
    assert bases["cpu"] == bases["gpu"] == "common"
    needed = tomllib.loads((ROOT / "core" / "Cargo.toml").read_text())["package"]["rust-version"]
    assert Version(re.fullmatch(r"rust:([\d.]+)-slim", bases["toolchain"])[1]) >= Version(needed)


def test_the_manual_names_every_folder():
    assert [folder for folder in FOLDERS if f"k8s/{folder}`" not in MANUAL] == []
