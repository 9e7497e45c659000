"""The manifests' own commands, each pod's on a test host. Only durations differ from a cluster's."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection

import numpy as np
import pytest
import yaml

import dinfer
from tests.kubernetes.kubelet import Container, Kubelet
from tests.kubernetes.kuberay import HEAD_SERVICE, ray_pod
from tests.kubernetes.manifests import JOBS, MANUAL, SOURCE, one, pods
from tests.support.hosts import NO_PRESTART, Hosts, isolated_hosts, ray_environment, redis_server
from tests.support.load import steady_load
from tests.support.models import floats, onnx_file
from tests.support.processes import run, wait_until

NODES = ["headgroup", "gateway", "gateway", "litert", "onnxruntime"]
BRIEF = {"WARMUP": "0", "DURATION": "1", "MAX_P99_MS": "30000"}


@dataclass
class Cluster:
    kubelet: Kubelet
    objects: list
    network: Hosts
    hosts: dict
    """Those of each group, a `spare` one, and the `client` one for Jobs and Redis."""
    head: Container | None = None
    smoke: Container | None = None

    def job(self, pod, command=None, **given):
        own = {variable["name"] for variable in pod.container["env"]}
        brief = {name: value for name, value in BRIEF.items() if name in own}
        return self.kubelet.start(pod, self.hosts["client"][0], command, **brief | given)

    def start(self, group, host):
        pod = ray_pod(one(self.objects, "RayCluster"), group)
        return self.kubelet.start(pod, host, RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="1")

    def start_head(self, host):
        """With no route out, Ray finds its address by its host's name."""
        names = dict.fromkeys(("dinfer", "dinfer-gateways"), self.hosts["gateway"])
        names |= {"dinfer-redis": self.hosts["client"], HEAD_SERVICE: [host]}
        self.kubelet.publish(names | {each.name: [each] for each in self.network})
        self.head = self.start("headgroup", host)
        self.head.wait_for("will now block")  # as the init container that KubeRay adds waits for the head

    def client(self):
        address = self.network.forward(f"{self.hosts['gateway'][0].address}:8001")
        return dinfer.Client(address, token=self.kubelet.secret("dinfer-tokens", "token"))


@pytest.fixture(scope="module")
def cluster(built, tmp_path_factory):
    """In a cluster's order: Redis, the head with the coordinator, the other pods and the smoke test."""
    redis_server()
    objects = built["base"] + [item for folder in JOBS for item in built[folder]]
    with contextlib.ExitStack() as stack, isolated_hosts(len(NODES) + 2) as network:
        folder, hosts = tmp_path_factory.mktemp("pods"), {}
        for group, host in zip([*NODES, "spare", "client"], network, strict=True):
            hosts.setdefault(group, []).append(host)
        kubelet = Kubelet(objects, folder, ray_environment(folder) | NO_PRESTART)
        stack.callback(kubelet.close)
        cluster = Cluster(kubelet, objects, network, hosts)
        onnx_file(kubelet.claim("dinfer-models"), "(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")

        kubelet.publish({})
        kubelet.start(pods(objects)["dinfer-redis"], hosts["client"][0]).wait_for("Ready to accept")
        cluster.start_head(network[0])
        for pair in (1, 2), (3, 4):  # a raylet ends if its agent is slow to start
            for node in [cluster.start(NODES[place], network[place]) for place in pair]:
                node.wait_for("will now block")
        cluster.smoke = cluster.job(pods(objects)["dinfer-smoke"])
        cluster.head.wait_for('"models"')
        yield cluster


def test_the_smoke_test_waits_for_the_model_and_finds_it_on_its_backends_group(cluster):
    workers = re.findall(r"^(\S+):\d+ +(\w+) .* model: ", cluster.smoke.finish(), re.M)
    assert workers == [(cluster.hosts["onnxruntime"][0].address, "onnxruntime")] * 2


def test_a_gateways_pod_is_ready_if_it_serves(cluster):
    container = pods(cluster.objects)["gateway"].container
    probe, ports = container["readinessProbe"]["httpGet"], {p["name"]: p for p in container["ports"]}
    port = ports[probe["port"]]["containerPort"]
    for host in cluster.hosts["gateway"]:
        address = cluster.network.forward(f"{host.address}:{port}")
        wait_until(partial(_succeeds, address, probe["path"]), 90)


def _succeeds(address, path):
    """A gateway starts late if its pod joined after the server had started."""
    with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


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


def test_the_heads_pod_is_deleted_and_a_new_one_at_another_address_adopts_everything(cluster):
    (engine,) = cluster.hosts["onnxruntime"]

    def ask(number):
        x = floats(1, 4, seed=number)
        np.testing.assert_array_equal(client.infer("model", {"x": x}, timeout=30)["y"], np.maximum(x, 0))

    def serving():
        workers = client.status()["workers"]
        return {each["pid"] for each in workers if each["reachable"] and each["host"] == engine.name}

    with cluster.client() as client, steady_load(ask, threads=2):
        before, restarts = serving(), cluster.head.log.count("starts again")
        cluster.head.terminate_command()
        # The coordinator outlives its Ray for a moment, and must not take that for `dinfer stop`.
        wait_until(lambda: cluster.head.log.count("starts again") > restarts, 60)
        cluster.hosts["headgroup"][0].end()
        cluster.start_head(*cluster.hosts["spare"])
        cluster.head.wait_for('"models"')
        assert "2 gateways of the deployment 'dinfer'" in cluster.head.log
        assert serving() == before

        engine.kill(lost := min(before))
        wait_until(lambda: len(now := serving()) == 2 and lost not in now, 90)
        for pid in serving():
            nice = engine.run("cat", f"/proc/{pid}/stat").stdout.rpartition(")")[2].split()[16]
            assert int(nice) == os.nice(0)


@pytest.mark.parametrize(("statuses", "last"), [("1 137 0 9", 0), ("1 2 9", 2)])
def test_the_supervisor_starts_a_command_again_unless_it_is_done_or_misused(tmp_path, statuses, last):
    (tmp_path / "left").write_text("\n".join(statuses.split()))
    command = "status=$(head -1 left); sed -i 1d left; exit $status"
    script = SOURCE / "base" / "supervise.sh"
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").touch()
    variables = {"RESTART_SECONDS": "0", "TMPDIR": str(tmp_path)}
    result = run(script, "sh", "-c", command, command="sh", cwd=tmp_path, env=variables)
    assert (result.returncode, (tmp_path / "left").read_text()) == (last, "9")
