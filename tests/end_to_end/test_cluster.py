"""Three hosts joined by a real `ray start`, and a fourth outside the cluster.

The first is the head, and the only one with the model files. The third has no dinfer, and the second
no OpenVINO.
"""

import json
import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme

import dinfer
from dinfer import timers
from dinfer.testing import RemoteFaults
from tests.support.certificates import issue
from tests.support.command import command
from tests.support.decoders import export
from tests.support.engines import assert_close, own_engine
from tests.support.hosts import RAY, isolated_hosts
from tests.support.load import steady_load
from tests.support.models import floats, minilm, minilm_inputs, onnx_file, onnx_model
from tests.support.pipelines import add_ensemble, add_python_model, ensemble, step
from tests.support.processes import DINFER, wait_until
from tests.support.repositories import npy, put
from tests.support.shared_server import workers_of
from tests.support.texts import OLD_ROUTE, Judge, at_once, official_client
from tests.support.triton import add_model, fetch, listed

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, a) }"
TOKEN = "open-sesame"
PACKAGES = Path(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def hosts():
    with isolated_hosts(4) as hosts:
        hosts[1].hide(PACKAGES / "openvino")
        for path in PACKAGES.glob("*dinfer*"):
            hosts[2].hide(path)
        hosts[2].env["PYTHONPATH"] = ""
        assert hosts[2].run(DINFER, "--version", check=False).returncode
        # Or Ray gives up a host that is cut off for half a minute, as on a busy machine it may be.
        hosts[0].env["RAY_health_check_failure_threshold"] = "100"
        hosts.ray = hosts.form_ray(hosts[:3])
        for host in (hosts[0], hosts[3]):
            host.env |= {"DINFER_TOKEN": TOKEN, "DINFER_CONTROL_TOKEN": "only-for-workers"}
        yield hosts


def serving(hosts, model, *options):
    return hosts[0].running("serve", hosts[0].put(model), "--ray", hosts.ray, "--host", "0.0.0.0", *options)


def connect(hosts, address):
    return dinfer.Client(hosts.forward(address.replace("0.0.0.0", hosts[0].address)), token=TOKEN)


def asking(client, size=4):
    def ask(number):
        x = floats(size, seed=number)
        np.testing.assert_array_equal(client.infer("model", {"x": x}, timeout=60)["y"], -2 * x)

    return ask


def places(client):
    """The hosts of each stage's replicas that answer."""
    status = client.status()
    hosts = {worker["id"]: worker["host"] for worker in status["workers"] if worker["reachable"]}
    return [
        sorted(hosts[w] for w in stage["workers"] if w in hosts) for stage in status["models"][0]["stages"]
    ]


def test_minilm_goes_from_host_to_host_and_not_through_the_gateway(hosts):
    inputs = minilm_inputs(8, 128)
    boundary_bytes = 8 * 128 * 384 * 4
    with serving(hosts, minilm(), "--stages", 3) as server, connect(hosts, server.ready["address"]) as client:
        assert server.ready["http_address"] == "0.0.0.0:8000"
        assert sorted(places(client)) == [["h1"], ["h2"], ["h3"]]
        before = Counter({host.name: host.bytes_received() for host in hosts})
        outputs = client.infer("model", inputs)
        received = Counter({host.name: host.bytes_received() for host in hosts}) - before
        assert_close(outputs["last_hidden_state"], own_engine(minilm(), inputs)[0])
        (_, (second,), (last,)) = places(client)
        due = Counter([second, last] + ([] if last == "h1" else ["h1"]))  # the gateway gets only the answer
        for name in ("h1", "h2", "h3"):
            assert due[name] <= received[name] / boundary_bytes < due[name] + 0.7, (received, due)
        assert not any(
            worker["handles_sent"]["stream"] == 0
            for worker in client.status()["workers"]
            if worker["host"] != "h1"
        )


def test_an_ensemble_has_a_step_on_each_host_and_its_tensors_go_straight_between_them(hosts, tmp_path):
    tensors = listed("input", "x", -1) + listed("output", "y", -1)
    add_python_model(tmp_path, "widen", tensors, "y = x.repeat(1000)")
    add_model(tmp_path, "network", CHAIN)
    add_python_model(tmp_path, "narrow", tensors, "y = x.reshape(-1, 1000).min(axis=1)")
    steps = step("widen", "x", "y=a"), step("network", "x=a", "y=b"), step("narrow", "x=b", "y")
    add_ensemble(tmp_path, "model", ensemble(tensors, *steps))
    homes = {"widen": hosts[2], "network": hosts[1], "narrow": hosts[0]}
    for name, host in homes.items():
        resource = f"{'onnxruntime' if name == 'network' else 'python'}.node:{host.address}"
        (tmp_path / name / "dinfer.yaml").write_text(json.dumps({"resources": {resource: 0.01}}))

    with serving(hosts, tmp_path) as server, connect(hosts, server.ready["address"]) as client:
        for name, host in homes.items():
            assert [worker["host"] for worker in workers_of(client, name)] == [host.name]
        with steady_load(lambda number: asking(client, (1, 100)[number % 2])(number)):
            pass
        before = Counter({host.name: host.bytes_received() for host in hosts})
        asking(client, 2000)(0)
        received = Counter({host.name: host.bytes_received() for host in hosts}) - before
        assert [round(received[name] / 8e6) for name in ("h1", "h2", "h3")] == [1, 1, 0], received
        assert all(workers_of(client, name)[0]["handles_sent"]["kept"] for name in ("widen", "network"))


@OLD_ROUTE
def test_a_language_model_that_fits_no_host_generates_across_three(hosts, tmp_path):
    folder, memory = export(tmp_path / "model", "optimum", inner=4096, context=64), 16 << 20
    assert (folder / "model.onnx").stat().st_size > memory
    judge, prompts = Judge(folder), ["The sea", "A stone is in the sea.", "There"]
    options = "--generate", "--name", "model", "--max-streams", 4, "--worker-memory", memory
    with serving(hosts, folder, *options) as server, connect(hosts, server.ready["address"]) as client:
        assert sorted(places(client)) == [["h1"], ["h2"], ["h3"]]
        with official_client(hosts.forward(f"{hosts[0].address}:8000"), TOKEN) as official:
            texts = at_once(official, [{"model": "model", "prompt": each, "count": 30} for each in prompts])
    assert texts == [judge.text(each, 30) for each in prompts]


def test_no_request_fails_while_a_host_is_cut_off_and_it_is_used_again_when_it_is_back(hosts, tmp_path):
    options = "--stages", 2, "--replicas", 2, "--gateways", 2
    with serving(hosts, onnx_file(tmp_path, CHAIN), *options) as server:
        first, second = server.ready["gateways"]
        (victim,) = (host for host in hosts[1:] if second.startswith(f"{host.address}:"))
        with connect(hosts, first) as client, steady_load(asking(client, 50_000), threads=3) as load:
            assert all(len(set(stage)) == 2 for stage in places(client))
            assert any(victim.name in stage for stage in places(client))
            with hosts.cutting_off(victim):
                wait_until(lambda: all(len(s) == 2 and victim.name not in s for s in places(client)), 90)
                wait_until(lambda: "has taken over" in server.log().partition("Lost the gateway")[2], 60)
                load.goes_on()
            wait_until(lambda: any(victim.name in stage for stage in places(client)), 90)
            wait_until(lambda: len(client.status()["workers"]) == 4)
        (other,) = (host for host in hosts[1:3] if host is not victim)
        with connect(hosts, f"{other.address}:8001") as client:
            asking(client)(0)


def test_a_frozen_gateway_holds_up_nobody_and_a_short_isolation_replaces_nothing(hosts, shorten):
    shorten(timers.WATCH, 0.2)
    add_model(folder := hosts.shared / "watched", "model", CHAIN)
    options = "--replicas", 2, "--gateways", 2, "--watch", "--ray", hosts.ray, "--host", "0.0.0.0"
    with hosts[0].running("serve", folder, *options) as server:
        first, second = server.ready["gateways"]
        (host,) = (host for host in hosts[1:] if second.startswith(f"{host.address}:"))
        with connect(hosts, first) as client, connect(hosts, second) as other:
            with hosts.cutting_off(hosts[0]):
                wait_until(lambda: "does not answer, and nor does any other node" in server.log())
            wait_until(lambda: len(places(client)[0]) == len(places(other)[0]) == 2)
            wait_until(lambda: "answers again" in server.log())
            assert "Lost" not in server.log()

            host.run("sh", "-c", 'kill -STOP "$1"', "sh", other.status()["gateway"]["pid"])
            with steady_load(asking(client), threads=2):
                for worker in client.status()["workers"]:
                    next(each for each in hosts if each.name == worker["host"]).kill(worker["pid"])
                add_model(folder, "model", CHAIN, version=2)
                wait_until(lambda: [each["version"] for each in client.status()["models"]] == ["2"], 60)
            wait_until(lambda: re.search("The gateway at .* has taken over", server.log()), 60)
            assert server.log().count("Lost the") == 3
        with connect(hosts, second) as other:
            asking(other)(0)


def test_each_kind_of_bad_version_is_held_back_and_no_request_fails(hosts, monkeypatch):
    def version(layers, **constants):
        model = onnx_model(f"(float[n] x) => (float[n] y) {{ {layers} }}", **constants)
        return {"2/model.onnx": model.SerializeToString()}

    raising = version("g = Gather(x, far) y = Add(x, g)", far=np.int64(999))
    wrong, only_nan = version("y = Abs(x)"), version("m = Neg(x) y = Sqrt(m)")
    zeros = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 zero_data: true } }'
    warm_up = {"config.pbtxt": f'model_warmup {{ name: "zeros" batch_size: 1 {zeros} }}'}
    warm_up["config.pbtxt"] += listed("input", "x", -1) + listed("output", "y", -1)
    check = {"dinfer.yaml": "checks: [{inputs: x.txt, outputs: y.npy}]", "x.txt": "1 2"}
    check["y.npy"] = npy(np.float32([-2, -4]))
    first_made_up = np.float32(np.random.default_rng(0).random())
    kinds = {
        "truncated": {"2/model.onnx": wrong["2/model.onnx"][:-9]},
        "It fails its model_warmup 'zeros'": raising | warm_up,
        "It fails check 1 (x.txt): The output 'y' differs": wrong | check,
        "It fails on made-up inputs, which version 1 answers": raising,
        "Workers crashed each time": wrong,
        "Its output 'y' is nothing but NaN": only_nan,
    }
    add_model(folder := hosts.shared / "releases", "model", CHAIN)
    line = "serve", folder, "--ray", hosts.ray, "--host", "0.0.0.0", "--replicas", 2
    line += "--allow-model-control", "--allow-fault-injection"
    for variable in ("DINFER_TOKEN", "DINFER_CONTROL_TOKEN"):
        monkeypatch.setenv(variable, hosts[0].env[variable])
    address, http = (hosts.forward(f"{hosts[0].address}:{port}") for port in (8001, 8000))

    def assert_it_is_shown(reason, server):
        bearer = {"Authorization": f"Bearer {TOKEN}"}
        index = json.loads(fetch(http, "POST", "/v2/repository/index", headers=bearer).body)
        found = {each["version"]: each for each in index if each["name"] == "model"}
        assert (found["1"]["state"], reason in found["2"]["reason"]) == ("READY", True)
        assert reason in " ".join(command(f"status -u {address}").out.split())
        assert reason in server.log()
        metrics = fetch(http, "GET", "/metrics", headers=bearer).body.decode()
        assert re.findall("^dinfer_model_load_failed(.*)", metrics, re.M) == [
            '{model="model",version="2"} 1.0'
        ]

    with (
        hosts[0].running(*line) as server,
        dinfer.Client(address) as client,
        steady_load(asking(client)) as load,
    ):
        assert len(set(places(client)[0])) == 2
        for reason, files in kinds.items():
            put(folder / "model", files)
            with RemoteFaults(address) as faults:
                if "crashed" in reason:  # at a value that only the made-up inputs have
                    faults.add("execute", crash=True, input_holds=first_made_up)
                with pytest.raises(dinfer.Error, match=re.escape(reason)):
                    client.load("model")
            assert_it_is_shown(reason, server)
            load.goes_on(8)
            for name in files:
                (folder / "model" / name).unlink()


def test_no_request_fails_when_a_gateway_and_a_worker_get_sigterm_or_their_node_drains(hosts, tmp_path):
    flags = "--replicas", 3, "--gateways", 2, "--resource", "gateway.front=1"
    with serving(hosts, onnx_file(tmp_path, CHAIN), *flags) as server:
        first, second = server.ready["gateways"]
        (host,) = (host for host in hosts[1:] if second.startswith(f"{host.address}:"))
        both = "ipv4:" + ",".join(map(hosts.forward, (first, second)))
        options = [("grpc.lb_policy_name", "round_robin"), ("grpc.max_reconnect_backoff_ms", 500)]
        options.append(("grpc.default_authority", "dinfer"))  # a list of addresses is not a valid one

        def ask(number):
            x = floats(1000, seed=number)
            inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            answer = stock.infer(
                "model", inputs, headers={"authorization": f"Bearer {TOKEN}"}, client_timeout=60
            )
            np.testing.assert_array_equal(answer.as_numpy("y"), -2 * x)

        def pids():
            with connect(hosts, second) as other:
                status = other.status()
            return [
                status["gateway"]["pid"],
                *(w["pid"] for w in status["workers"] if w["host"] == host.name),
            ]

        def has_replaced(count):
            return server.log().count("has taken over") == server.log().count("Moved a worker") == count

        with (
            triton.InferenceServerClient(both, channel_args=options) as stock,
            steady_load(ask) as load,
        ):
            host.run("sh", "-c", 'kill -TERM "$@"', "sh", *(old := pids()))
            wait_until(lambda: pids() and has_replaced(1), 60)  # which fails if its port ever closes
            wait_until(lambda: len(new := pids()) == 2 and not set(new) & set(old))
            with connect(hosts, second) as other:
                wait_until(lambda: other.status()["models"][0]["succeeded"] > 10)

            script = f"import ray; ray.init('{hosts.ray}'); print(ray.get_runtime_context().get_node_id())"
            node = host.run(sys.executable, "-c", script).stdout.split()[-1]
            reason = "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=maintenance"
            hosts[0].run(RAY, "drain-node", f"--address={hosts.ray}", f"--node-id={node}", *reason)
            try:
                wait_until(lambda: has_replaced(2), 60)
                wait_until(
                    lambda: "raylet" not in host.run("sh", "-c", "cat /proc/*/comm", check=False).stdout, 30
                )
            finally:
                host.start_ray(f"--address={hosts.ray}")
            load.goes_on()
        assert "Lost" not in server.log()


def test_a_node_that_cannot_run_a_backend_is_named_and_left_out(hosts, tmp_path):
    with (
        serving(hosts, onnx_file(tmp_path, CHAIN), "-c", "openvino", "--replicas", 2) as server,
        connect(hosts, server.ready["address"]) as client,
    ):
        assert places(client) == [["h1", "h3"]]
        asking(client)(0)
        warning = server.log().index(f"The node '{hosts[1].address}' cannot run 'openvino': ")
        assert warning < server.log().index("Starting 1 worker")


def test_a_standalone_worker_takes_its_partition_and_is_taken_up_after_a_restart(hosts, tmp_path):
    issue(hosts.shared / "tls", trustme.CA(), "dinfer-worker")
    secure, address = ("--worker-tls", hosts.shared / "tls"), f"{hosts[3].address}:8100"
    board = "worker", "-c", "npu=mock", "-O", "npu.ops=Add", "--listen", address, *secure
    options = "--remote", address, "--keep-slivers", "--detach", "--deployment", "mixed", *secure
    with hosts[3].running(*board) as worker, serving(hosts, onnx_file(tmp_path, CHAIN), *options) as command:
        assert command.wait(30) == 0
        with connect(hosts, command.ready["address"]) as client:
            assert places(client)[1] == ["h4"]
            asking(client, 1 << 20)(0)
            worker.inner.kill()
            worker.wait()
            with hosts[3].running(*board):
                asking(client, 1 << 20)(1)
                stopped = hosts[0].run(DINFER, "stop", "--ray", hosts.ray, "--json")
                assert json.loads(stopped.stdout) == {"deployment": "mixed"}
                with pytest.raises(dinfer.Error):
                    client.status(timeout=2)
