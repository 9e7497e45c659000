"""What a real API server says of the manifests."""

import copy
import re
import shlex

import pytest
import yaml

from tests.kubernetes.api_server import api_server
from tests.kubernetes.manifests import FOLDERS, MANUAL, each, groups, one, pods, selected

DRY_RUN = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name")


@pytest.fixture(scope="module")
def kubectl(built, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api")) as kubectl:
        assert not kubectl("create", objects=[one(built["base"], "Namespace")]).returncode
        yield kubectl


@pytest.fixture(scope="module")
def namespace(built):
    return one(built["base"], "Namespace")["metadata"]["name"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_object_and_pod_is_accepted(built, kubectl, namespace, folder):
    """The server does not look inside a RayCluster's templates, so each is offered as a Pod too."""
    objects = [item for item in built[folder] if item["kind"] != "Namespace"]
    assert {item["metadata"]["namespace"] for item in objects} == {namespace}
    objects += [pod.manifest(namespace) for pod in pods(objects).values()]
    result = kubectl(*DRY_RUN, objects=objects)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(objects)


def test_mistakes_are_refused(built, kubectl, namespace):
    objects = copy.deepcopy(built["base"] + built["jobs/load"])
    cluster, job = one(objects, "RayCluster"), one(objects, "Job")
    head, gateway, litert = (pods(objects)[name] for name in ("headgroup", "gateway", "litert"))
    groups(cluster)["litert"]["maxReplica"] = 3
    job["spec"]["completionMode"] = "Sharded"
    del head.spec["containers"][1]["securityContext"]
    gateway.spec["volumes"].pop()
    litert.spec["securityContext"]["runAsUser"] = 0
    wrong = [cluster, job, *(pod.manifest(namespace) for pod in (head, gateway, litert))]

    result = kubectl(*DRY_RUN, objects=wrong)
    assert (result.returncode, result.stdout) == (1, "")
    for complaint in (
        'unknown field "spec.workerGroupSpecs[1].maxReplica"',
        'Unsupported value: "Sharded"',
        'container "autoscaler" must set securityContext.allowPrivilegeEscalation=false',
        'Not found: "tls"',
        "runAsUser=0",
    ):
        assert complaint in result.stderr


def test_the_manuals_rollout_gives_clients_to_one_release_at_a_time(built, tmp_path):
    """It has an API server of its own, since it leaves objects there."""
    lines = re.findall(
        r"^kubectl (.*?(?:apply|patch|delete) [^#\n]*)", MANUAL.partition("## Rolling out")[2], re.M
    )
    lines = [line for line in lines if "jobs/" not in line]
    with api_server(tmp_path) as kubectl:

        def receiving():
            listing = kubectl("get", "--namespace=dinfer", "rayclusters,services", "--output=yaml").stdout
            live = yaml.safe_load(listing)["items"]
            return {
                pod.labels["ray.io/cluster"]
                for name in ("dinfer", "dinfer-gateways")
                for cluster in each(live, "RayCluster")
                for pod in selected(one(live, "Service", name)["spec"]["selector"], pods([cluster]))
            }, len(each(live, "RayCluster"))

        seen = []
        for line in ("apply -k k8s/base", *lines, "apply -k k8s/base"):
            verb, _, folder = line.strip().partition(" -k k8s/")
            words = [*shlex.split(verb), *(["--wait=false"] if verb == "delete" else [])]
            result = kubectl(*words, objects=built[folder] if folder else None)
            assert result.returncode == 0, result.stderr
            seen.append(receiving())
    blue, green = {"dinfer"}, {"dinfer-green"}
    assert seen == [(blue, 1), (blue, 1), (blue, 2), (green, 2), (green, 1), (green, 2)]
