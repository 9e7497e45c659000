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
    CLUSTERS,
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

DOCKERFILE = (ROOT / "workers" / "Dockerfile").read_text()


def values(words, flag):
    return [words[place + 1] for place, word in enumerate(words) if word == flag]


def with_cluster(built, folder):
    return built[folder] + [item for item in built["base"] if item not in built[folder] and folder != "gpu"]


def serve_command(objects):
    (line,) = pods(objects)["headgroup"].container["args"]
    return line


@pytest.mark.parametrize("folder", CLUSTERS)
def test_rays_autoscaler_can_supply_all_that_the_server_asks_for(built, folder):
    cluster = one(built[folder], "RayCluster")
    for group in cluster["spec"]["workerGroupSpecs"]:
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]

    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()

    def room(resource, size):
        return sum(kind["resources"].get(resource, 0) * kind[size] for kind in kinds)

    words = shlex.split(serve_command(built[folder]))
    asked = dict(re.fullmatch(r"(\w+)\.(\w+)=1", text).groups() for text in values(words, "--resource"))
    assert room(asked.pop("gateway"), "min_workers") == int(*values(words, "--gateways"))
    assert set(asked) == set(values(words, "--compute")[0].split(",")) <= set(installed())
    for resource in asked.values():
        assert room(resource, "min_workers") >= int(values(words, "--replicas")[0].split(":")[0])
    assert not any(kind["resources"]["CPU"] for kind in kinds if "gateway" in kind["resources"])
    assert room("GPU", "max_workers") == room("cuda", "max_workers")


def test_the_gpu_overlay_adds_only_cuda_to_the_command_that_is_run_for_real(built):
    base, gpu = (serve_command(built[folder]) for folder in ("base", "gpu"))
    assert gpu.replace("--compute cuda,", "--compute ").replace(" --resource cuda.cuda=1", "") == base


@pytest.mark.parametrize("folder", CLUSTERS)
def test_every_actor_runs_at_full_priority_and_its_node_waits_long_for_a_head(built, folder):
    for name, pod in pods(each(built[folder], "RayCluster")).items():
        variables = {variable["name"]: variable.get("value") for variable in pod.container["env"]}
        assert variables["RAY_worker_niceness"] == "0"
        assert name == "headgroup" or int(variables["RAY_gcs_rpc_server_reconnect_timeout_s"]) >= 3600


def test_two_releases_have_no_object_in_common_and_the_green_one_uses_its_own(built):
    blue, green = ({(item["kind"], item["metadata"]["name"]) for item in built[f]} for f in ("blue", "green"))
    assert all(item in built["base"] for item in built["blue"])
    assert green == {(kind, f"{name}-green") for kind, name in blue}
    volumes = str([pod.spec["volumes"] for pod in pods(built["green"]).values()])
    assert [name for _, name in blue if repr(name) in volumes] == []


@pytest.mark.parametrize("folder", CLUSTERS)
def test_each_group_but_the_head_has_a_budget_that_it_can_spare_a_pod_under(built, folder):
    among, all_groups = pods(built[folder]), groups(one(built[folder], "RayCluster"))
    spare = {}
    for budget in each(built[folder], "PodDisruptionBudget"):
        (pod,) = selected(budget["spec"]["selector"]["matchLabels"], among)
        spare[pod.name] = all_groups[pod.name]["minReplicas"] > budget["spec"]["minAvailable"]
    assert spare == {name: True for name in all_groups if name != "headgroup"}


@pytest.mark.parametrize("folder", ["base", "gpu"])
def test_services_lead_to_their_pods_ports(built, folder):
    for service in each(built[folder], "Service"):
        (pod,) = selected(service["spec"]["selector"], pods(built[folder]))
        assert pod.name == ("dinfer-redis" if service["metadata"]["name"] == "dinfer-redis" else "gateway")
        ports = {port["name"]: port["containerPort"] for port in pod.container["ports"]}
        # A headless Service translates no port.
        assert all(ports[port["targetPort"]] == port["port"] for port in service["spec"]["ports"])


@pytest.mark.parametrize("folder", ["gpu", "green"])
def test_the_policies_let_in_only_who_must_come(built, folder):
    policies = [policy["spec"] for policy in each(built["gpu"], "NetworkPolicy")]
    among = pods([item for name in ("base", folder, *JOBS) for item in built[name]])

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
    ray = groups(one(built[folder], "RayCluster"))
    jobs = {job["metadata"]["name"] for name in JOBS for job in each(built[name], "Job")}
    assert opened == {
        *((source, target, None) for source in ray for target in ray),
        *((job, "gateway", port) for job in jobs for port in (8000, 8001)),
        ("headgroup", "dinfer-redis", 6379),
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
    assert len({secret["token"], secret["control-token"], secret["redis-password"]}) == 3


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
            assert pod.name == "dinfer-redis" or home in [
                mount["mountPath"] for mount in container["volumeMounts"]
            ]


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
