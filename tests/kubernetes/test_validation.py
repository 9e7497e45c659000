"""What a real API server says of the manifests."""

import copy

import pytest

from tests.kubernetes.api_server import api_server
from tests.kubernetes.manifests import FOLDERS, groups, one, pods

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
    cluster, ray_job, job = (one(objects, kind) for kind in ("RayCluster", "RayJob", "Job"))
    head, gateway, litert = (pods(objects)[name] for name in ("headgroup", "gateway", "litert"))
    groups(cluster)["litert"]["maxReplica"] = 3
    ray_job["spec"]["submitterConfig"]["backoffLimit"] = "many"
    job["spec"]["completionMode"] = "Sharded"
    del head.spec["containers"][1]["securityContext"]
    gateway.spec["volumes"].pop()
    litert.spec["securityContext"]["runAsUser"] = 0
    wrong = [cluster, ray_job, job, *(pod.manifest(namespace) for pod in (head, gateway, litert))]

    result = kubectl(*DRY_RUN, objects=wrong)
    assert (result.returncode, result.stdout) == (1, "")
    for complaint in (
        'unknown field "spec.workerGroupSpecs[1].maxReplica"',
        "backoffLimit in body must be of type integer",
        'Unsupported value: "Sharded"',
        'container "autoscaler" must set securityContext.allowPrivilegeEscalation=false',
        'Not found: "scripts"',
        "runAsUser=0",
    ):
        assert complaint in result.stderr
