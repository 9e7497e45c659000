"""The manifests' own commands, each pod's on a test host. Only durations differ from a cluster's."""

import contextlib
import json
import re
import shlex
from dataclasses import dataclass

import pytest
import yaml

from tests.kubernetes.kubelet import Container, Kubelet
from tests.kubernetes.kuberay import ray_start
from tests.kubernetes.manifests import JOBS, MANUAL, SOURCE, each, groups, one, pods
from tests.support.hosts import NO_PRESTART, isolated_hosts, ray_environment
from tests.support.models import onnx_file
from tests.support.processes import run

NODES = ["headgroup", "gateway", "gateway", "litert", "onnxruntime"]
BRIEF = {"WARMUP": "0", "DURATION": "1", "MAX_P99_MS": "30000"}


@dataclass
class Cluster:
    kubelet: Kubelet
    pods: dict
    hosts: dict
    """Those of each group, and the `client` one for Jobs."""
    probed_early: Container | None = None
    coordinator: Container | None = None
    smoke: Container | None = None

    def job(self, pod, command=None, **given):
        own = {variable["name"] for variable in pod.container["env"]}
        brief = {name: value for name, value in BRIEF.items() if name in own}
        return self.kubelet.start(pod, self.hosts["client"][0], command, **brief | given)

    def probe(self, host):
        pod = self.pods["gateway"]
        return self.kubelet.start(pod, host, pod.container["readinessProbe"]["exec"]["command"])


@pytest.fixture(scope="module")
def cluster(built, tmp_path_factory):
    """In a cluster's order: the pods, their probes, and then the RayJob and the smoke test together."""
    objects = built["base"] + [item for folder in JOBS for item in built[folder]]
    with contextlib.ExitStack() as stack, isolated_hosts(len(NODES) + 1) as all_hosts:
        folder, hosts = tmp_path_factory.mktemp("pods"), {}
        for group, host in zip([*NODES, "client"], all_hosts, strict=True):
            hosts.setdefault(group, []).append(host)
        kubelet = Kubelet(objects, folder, ray_environment(folder) | NO_PRESTART)
        stack.callback(kubelet.close)
        cluster, (head,) = Cluster(kubelet, pods(built["base"]), hosts), hosts["headgroup"]
        services = {service["metadata"]["name"]: hosts["gateway"] for service in each(objects, "Service")}
        # With no route out, Ray finds its address by its host's name.
        kubelet.publish(services | {host.name: [host] for host in all_hosts})
        onnx_file(kubelet.claim("dinfer-models"), "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")

        nodes = []
        for group, host in zip(NODES, all_hosts, strict=False):
            line = ray_start(groups(one(objects, "RayCluster"))[group], None if host is head else head.name)
            own = {"RAY_NODE_TYPE_NAME": group}
            nodes.append(kubelet.start(cluster.pods[group], host, ["bash", "-c", line], **own))
            nodes[0].wait_for("will now block")  # as the init container that KubeRay adds waits for the head
        for node in nodes:
            node.wait_for("will now block")
        cluster.probed_early = cluster.probe(hosts["gateway"][0])
        cluster.probed_early.wait(30)

        entrypoint = shlex.split(one(objects, "RayJob")["spec"]["entrypoint"])
        own = {"RAY_ADDRESS": f"{head.address}:6379"}
        cluster.coordinator = kubelet.start(cluster.pods["headgroup"], head, entrypoint, **own)
        cluster.smoke = cluster.job(pods(built["jobs/smoke"])["dinfer-smoke"])
        assert cluster.coordinator.wait_for('"models"|starts again') == '"models"', cluster.coordinator.log
        yield cluster


def test_the_smoke_test_waits_for_the_model_and_finds_it_on_its_backends_group(cluster):
    workers = re.findall(r"^(\S+):\d+ +(\w+) .* model: ", cluster.smoke.finish(), re.M)
    assert workers == [(cluster.hosts["onnxruntime"][0].address, "onnxruntime")] * 2


def test_a_gateways_pod_is_ready_if_it_serves_or_none_does(cluster):
    cluster.probed_early.finish()
    for host in cluster.hosts["gateway"]:
        cluster.probe(host).finish()
    assert "no ready gateway" in cluster.probe(cluster.hosts["litert"][0]).finish(1)


def test_every_gateway_takes_a_share_of_the_load_and_gives_metrics_for_the_token(cluster, built):
    cluster.smoke.finish()
    (scrape,) = yaml.safe_load((SOURCE / "prometheus.yaml").read_text())["scrape_configs"]
    port = scrape["dns_sd_configs"][0]["port"]
    script = """if True:
        import http.client, os, sys
        for address in sys.argv[1:]:
            for headers in {}, {"Authorization": "Bearer " + os.environ["DINFER_TOKEN"]}:
                connection = http.client.HTTPConnection(address, timeout=30)
                connection.request("GET", "/metrics", headers=headers)
                answer = connection.getresponse()
                print(answer.status, b'dinfer_requests_total{model="model"' in answer.read())
    """
    addresses = [f"{host.address}:{port}" for host in cluster.hosts["gateway"]]
    scraper = cluster.job(pods(built["jobs/smoke"])["dinfer-smoke"], ["python", "-c", script, *addresses])
    assert scraper.finish().splitlines() == ["401 False", "200 True"] * 2


def test_shards_merge_from_their_volume_and_from_their_logs(cluster, built):
    objects = built["jobs/load-merged"]
    spec, among = one(objects, "Job", "dinfer-load")["spec"], pods(objects)
    assert spec["parallelism"] == spec["completions"]
    merge = cluster.job(among["dinfer-merge"], WAIT="100")
    # The overlay adds one flag, so this runs the plain Job's command too.
    assert (
        among["dinfer-load"].container["args"][:-1]
        == pods(built["jobs/load"])["dinfer-load"].container["args"]
    )
    shards = [
        cluster.job(among["dinfer-load"], JOB_COMPLETION_INDEX=str(index))
        for index in range(spec["completions"])
    ]
    logs = "".join(shard.finish() for shard in shards)
    assert f"{len(shards)} shards" in merge.finish()
    assert "<html" in (cluster.kubelet.claim("dinfer-reports") / "report.html").read_text()

    (arguments,) = re.findall(r"\| dinfer (loadtest --merge - .*)", MANUAL)
    merged = run(*arguments.split(), "--json", input=logs, cwd=cluster.kubelet.claim("laptop"))
    assert merged.returncode == 0, merged.stderr
    reports = [json.loads(line) for line in logs.splitlines() if line.startswith("{")]
    assert json.loads(merged.stdout)["requests"] == sum(report["requests"] for report in reports) > 0


def test_the_soak_passes_within_its_limits_and_fails_beyond_them(cluster, built):
    pod = pods(built["jobs/soak"])["dinfer-soak"]
    within, beyond = cluster.job(pod), cluster.job(pod, MAX_P99_MS="0.001")
    assert "p99" in within.finish()
    assert "over the limit of 0.001 ms" in beyond.finish(1)


@pytest.mark.parametrize(("statuses", "last"), [("1 137 0 9", 0), ("1 2 9", 2)])
def test_the_supervisor_starts_a_command_again_unless_it_is_done_or_misused(tmp_path, statuses, last):
    (tmp_path / "left").write_text("\n".join(statuses.split()))
    command = "status=$(head -1 left); sed -i 1d left; exit $status"
    script = SOURCE / "base" / "supervise.sh"
    result = run(script, "sh", "-c", command, command="sh", cwd=tmp_path, env={"RESTART_SECONDS": "0"})
    assert (result.returncode, (tmp_path / "left").read_text()) == (last, "9")
