"""Workers and backends that fail, with real processes and real signals. Every answer is checked."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

import dinfer
from dinfer.ir.dialects.files import read_model
from dinfer.runtime.wire.tokens import user_token
from dinfer.runtime.wire.version import PROTOCOL_VERSION
from dinfer.runtime.wiring import wire_alone
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.testing import RemoteFaults
from tests.support import corpus
from tests.support.command import command
from tests.support.load import steady_load
from tests.support.models import floats, onnx_file
from tests.support.processes import DINFER, is_alive, running, wait_until, wait_until_idle

pytestmark = pytest.mark.usefixtures("ray_address")

# With three stages, `a` also skips from the first to the last.
CHAIN = "(float[n] x) => (float[n] y) { a = Add(x, x) b = Abs(a) y = Sub(b, a) }"
ON_MOCK = {"backends": "mock,onnxruntime", "options": {"mock.ops": "all", "mock.layer_ms": 5}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return onnx_file(tmp_path_factory.mktemp("model"), CHAIN)


@contextlib.contextmanager
def serving(model, **settings):
    with dinfer.serve(model, **settings) as server, dinfer.Client(server.address) as client:
        client.address, client.metrics_address = server.address, server.metrics_address
        yield client
        wait_until_idle(client)


def ask(client, number, timeout=30):
    x = floats((8, 20_000)[number % 2], seed=number)
    np.testing.assert_array_equal(
        client.infer("model", {"x": x}, timeout=timeout)["y"], np.abs(2 * x) - 2 * x
    )


def failure_of(call, *arguments, **options):
    with pytest.raises(dinfer.Error) as raised:
        call(*arguments, **options)
    return raised.value


def wait_until_whole(client, without=None):
    def whole():
        workers = client.status()["workers"]
        return all(worker["reachable"] and worker["pid"] != without for worker in workers) and workers

    return wait_until(whole, 60)


def test_no_request_fails_while_workers_are_killed_and_frozen(model):
    rng, victims = random.Random(0), []
    with serving(model, stages=3, replicas=2, **ON_MOCK) as client:
        with steady_load(lambda number: ask(client, number), threads=8) as load:
            for ending in [signal.SIGKILL, signal.SIGSTOP] * 2:
                victims.append(rng.choice(wait_until_whole(client)))
                victims[-1]["process"] = psutil.Process(victims[-1]["pid"])
                victims[-1]["process"].send_signal(ending)
                wait_until_whole(client, without=victims[-1]["pid"])
                load.goes_on(100)
        status = client.status()
        assert (status["replacements"], len(status["workers"])) == (4, 6)
        assert status["gateway"]["retries"] > 0
        assert all(
            sum(worker["handles_sent"].values()) for worker in status["workers"]
        )  # newcomers get traffic
        wait_until(lambda: not any(is_alive(victim["process"]) for victim in victims))
        wait_until(lambda: not any(Path(f"/dev/shm/dinfer-{victim['id']}").exists() for victim in victims))


def test_with_one_replica_requests_wait_for_the_replacement(model):
    with serving(model, stages=2, replicas=1) as client, steady_load(lambda number: ask(client, number)):
        pid = client.status()["workers"][1]["pid"]
        os.kill(pid, signal.SIGKILL)
        assert failure_of(ask, client, 0, timeout=0.05).code in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
        wait_until_whole(client, without=pid)


@pytest.fixture(scope="module")
def faulty(ray_address, model):
    settings = {"allow_fault_injection": True, "metrics_port": 0, "hang_timeout": 5, "max_queue": 64}
    with serving(model, stages=2, replicas=2, **ON_MOCK, **settings) as client:
        yield client


@pytest.fixture
def faults(faulty):
    """On every worker."""
    with RemoteFaults(faulty.address) as remote:
        yield remote
    wait_until_whole(faulty)
    wait_until_idle(faulty)


def faults_of_one(client, stage=0):
    return RemoteFaults(client.address, worker=client.status()["models"][0]["stages"][stage]["workers"][0])


def degraded(client):
    return [p for worker in client.status()["workers"] for p in worker["partitions"] if p["degraded"]]


@pytest.mark.parametrize("stage", ["allocate", "memcopy", "execute", "release"])
def test_transient_errors_on_one_replica_fail_no_request(faulty, faults, stage):
    faults_of_one(faulty, stage=1).add(stage, error="transient")
    with steady_load(lambda number: ask(faulty, number)):
        wait_until(lambda: stage in {call.stage for call in faults_of_one(faulty, stage=1).calls})
    assert not degraded(faulty)


def test_a_transient_error_everywhere_is_given_up_after_six_attempts(faulty, faults):
    faults.add("execute", error="transient")
    assert failure_of(ask, faulty, 0).code == "UNAVAILABLE"
    assert faults.calls.count(("execute", "model/0")) == 6


@pytest.mark.parametrize("stage", ["allocate", "memcopy", "execute"])
def test_the_callers_fault_is_not_retried_and_its_text_is_kept_short(faulty, faults, stage):
    faults.add(stage, error="caller", message="é" * 100_000)
    error = failure_of(ask, faulty, 1)
    assert (error.code, "ééé" in str(error), len(str(error)) < 2000) == ("INVALID_ARGUMENT", True, True)
    assert [call.stage for call in faults.calls].count(stage) == 1


@pytest.mark.parametrize("stage", ["allocate", "memcopy", "execute"])
def test_a_persistent_error_degrades_one_partition_visibly_and_for_a_while(faulty, faults, stage):
    with steady_load(lambda number: ask(faulty, number)):
        with faults_of_one(faulty, stage=1) as one:
            one.add(stage, error="persistent")
            (partition,) = wait_until(lambda: degraded(faulty))
            assert (partition["index"], partition["degraded"]["backend"]) == (1, "onnxruntime")
            assert (
                "runs on onnxruntime, since mock failed: an injected"
                in command(f"status -u {faulty.address}").out
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            lines = opener.open(f"http://{faulty.metrics_address}/metrics").read().decode().splitlines()
            values = [line.split()[-1] for line in lines if line.startswith("dinfer_partition_degraded{")]
            assert sorted(values) == ["0.0", "0.0", "0.0", "1.0"]
        wait_until(lambda: not degraded(faulty))


@pytest.mark.parametrize("stage", ["allocate", "memcopy", "execute", "release"])
def test_a_crash_at_any_stage_fails_no_request(faulty, faults, stage):
    before = faulty.status()["replacements"]
    with steady_load(lambda number: ask(faulty, number)):
        with contextlib.suppress(dinfer.Error):  # it may die before it answers
            faults_of_one(faulty).add(stage, crash=True, nth=3)
        wait_until(lambda: faulty.status()["replacements"] > before)


def test_a_hung_run_is_routed_round_and_then_its_worker_is_replaced(faulty, faults):
    before = faulty.status()["replacements"]
    faults_of_one(faulty).add("execute", hang=True, nth=5)
    with steady_load(lambda number: ask(faulty, number, timeout=4.5)):  # sooner than the hang timeout
        wait_until(lambda: faulty.status()["replacements"] > before)


def test_a_request_that_hangs_every_replica_keeps_others_waiting_only_briefly(model):
    with (
        serving(model, replicas=2, allow_fault_injection=True) as client,
        RemoteFaults(client.address) as faults,
    ):
        with steady_load(lambda number: ask(client, number)):
            faults.add("execute", hang=True, input_holds=555)
            failure_of(client.infer, "model", {"x": np.float32([555])}, timeout=6)
        assert client.status()["replacements"] >= 1  # long before the hang timeout


def test_an_engine_that_hangs_with_the_gil_is_routed_round_and_ended(model, tmp_path):
    script = tmp_path / "hanging_worker.py"
    script.write_text(
        "import ctypes, dinfer.cli.main, dinfer.testing as testing\n"
        "with testing.inject('mock') as faults:\n"
        "    faults.add('execute', nth=30, stub=lambda real: ctypes.PyDLL(None).sleep(100))\n"
        "    dinfer.cli.main.main()\n"
    )
    worker = "worker", "-c", "mock", "-O", "mock.ops=all", "--listen", "127.0.0.1:0", "--hang-timeout", 5
    with (
        running(script, *worker, command=sys.executable, stderr=subprocess.DEVNULL) as hanging,
        running(*worker) as healthy,
        serving(model, remote=[hanging.address, healthy.address]) as client,
        steady_load(lambda number: ask(client, number, timeout=6)),  # sooner than it ends itself
    ):
        assert hanging.wait(60) == 1


def test_a_model_that_a_restarted_worker_cannot_load_yet_is_tried_again(model, board, monkeypatch):
    load = WorkerClient.load

    def fail_once(*_arguments):
        monkeypatch.setattr(WorkerClient, "load", load)
        raise dinfer.backend.BackendError("The device is warming up.")

    with serving(model, remote=board.address) as client:
        monkeypatch.setattr(WorkerClient, "load", fail_once)
        board.kill()
        board.wait()
        with running("worker", "-c", "mock", "-O", "mock.ops=all", "--listen", board.address):
            wait_until(lambda: client.status()["models"][0]["problem"] == "The device is warming up.")
            wait_until(lambda: client.status()["models"][0]["ready"])
            ask(client, 1)


def test_a_worker_that_dies_during_the_first_load_is_replaced(model, monkeypatch):
    load = WorkerClient.load

    def kill_then_load(worker, *arguments):
        monkeypatch.setattr(WorkerClient, "load", load)
        os.kill(worker.info.pid, signal.SIGKILL)
        load(worker, *arguments)

    monkeypatch.setattr(WorkerClient, "load", kill_then_load)
    with serving(model, stages=2, replicas=1) as client:
        ask(client, 1)


def test_a_corrupted_output_is_not_detected(faulty, faults):
    faults.add("execute", corrupt=True)
    with pytest.raises(AssertionError, match="not equal"):
        ask(faulty, 0)


def test_a_request_that_crashes_its_engine_is_quarantined_and_the_rest_go_on(faulty, faults):
    faults.add("execute", crash=True, input_holds=666)
    with steady_load(lambda number: ask(faulty, number, timeout=60)):
        error = failure_of(faulty.infer, "model", {"x": np.float32([666])}, timeout=60)
        assert (error.code, "quarantined" in str(error)) == ("INVALID_ARGUMENT", True)
        pids = [worker["pid"] for worker in wait_until_whole(faulty)]
        assert "quarantined" in str(failure_of(faulty.infer, "model", {"x": np.float32([666])}))
    assert [worker["pid"] for worker in wait_until_whole(faulty)] == pids


def test_a_full_queue_refuses_at_once(faulty, faults):
    async def flood():
        async with dinfer.AsyncClient(faulty.address) as client:
            calls = [asyncio.create_task(client.infer("model", {"x": floats(8)})) for _ in range(100)]
            while sum(call.done() for call in calls) < 36:
                await asyncio.wait(
                    [call for call in calls if not call.done()], return_when=asyncio.FIRST_COMPLETED
                )
            faults.reset()
            return await asyncio.gather(*calls, return_exceptions=True)

    faults.add("execute", hang=True)
    assert [getattr(each, "code", "OK") for each in asyncio.run(flood())].count("RESOURCE_EXHAUSTED") == 36


def test_deadlines_near_the_median_latency_leave_nothing_behind(faulty, faults):
    def call(number):
        try:
            ask(faulty, number, timeout=rng.uniform(0.005, 0.08))
        except dinfer.Error as error:
            return error.code
        return "OK"

    rng = random.Random(0)
    with ThreadPoolExecutor(8) as pool:
        codes = set(pool.map(call, range(2000)))
    assert {"DEADLINE_EXCEEDED"} <= codes <= {"OK", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
    wait_until_idle(faulty)
    ask(faulty, 0)


def test_half_the_calls_cancelled_and_ids_reused(faulty, faults):
    answers = {}
    with triton.InferenceServerClient(faulty.address) as client:
        for number in range(60):
            inputs = [
                triton.InferInput("x", [20_000], "FP32").set_data_from_numpy(floats(20_000, seed=number))
            ]
            call = client.async_infer(
                "model",
                inputs,
                lambda result, error, n=number: answers.update({n: error or result}),
                request_id="same",
            )
            if number % 2:
                call.cancel()
        wait_until(lambda: len(answers) == 60)
    for number in range(0, 60, 2):
        x = floats(20_000, seed=number)
        np.testing.assert_array_equal(answers[number].as_numpy("y"), np.abs(2 * x) - 2 * x)


def test_a_model_that_always_crashes_is_quarantined_and_the_other_goes_on():
    name = "lyra_quantizer_f32.tflite"
    with dinfer.serve(corpus.path(name), name="m", replicas=1, allow_fault_injection=True) as server:
        graphs = {model: plan.graph for model, plan in server.plans.items()}
        good, bad = ([g.tensors[tensor] for tensor in g.inputs] for g in graphs.values())
        inputs = corpus.random_inputs(name, good)
        with dinfer.Client(server.address) as client, RemoteFaults(server.address) as faults:
            expected = client.infer("m", inputs)
            faults.add("execute", crash=True, model="m.encode")
            with steady_load(
                lambda _: np.testing.assert_equal(client.infer("m", inputs, timeout=60), expected), 2
            ):
                errors = [
                    failure_of(client.infer, "m.encode", corpus.random_inputs(name, bad, n), timeout=60)
                    for n in range(3)
                ]
            assert "'m.encode' is quarantined" in str(errors[-1])
            assert [model["ready"] for model in client.status()["models"]] == [True, False]
            wait_until_idle(client)


@pytest.fixture
def board():
    arguments = (
        "worker",
        "-c",
        "mock",
        "-O",
        "mock.ops=all",
        "--listen",
        "127.0.0.1:0",
        "--allow-fault-injection",
    )
    with (
        running(*arguments) as worker,
        contextlib.closing(RemoteFaults(worker.address, standalone=True)) as remote,
    ):
        worker.faults = remote
        yield worker


def test_faults_in_a_remote_worker_while_planning_and_loading(board, model, tmp_path):
    def plan():
        return command(f"plan {model} --remote {board.address} --tune-seconds 0")

    for stage in ("discovery", "support"):
        board.faults.add(stage, error="transient", nth=1)
        assert "Refused" not in plan().out
        board.faults.add(stage, error="persistent")
        assert f"an injected persistent error at {stage}" in plan().out
        board.faults.reset()

    board.faults.fake_device("npu", feature_level=7)
    assert "npu has 7" in plan().out
    board.faults.reset()

    board.faults.add("compile", error="persistent")
    with serving(model, remote=board.address) as client:
        ask(client, 1)
        assert degraded(client)[0]["degraded"]["backend"] == "onnxruntime"
    assert "could not compile" in str(failure_of(dinfer.serve, model, remote=board.address, fallback=False))
    board.faults.reset()

    picky = onnx_file(tmp_path, CHAIN.replace("b = Abs(a)", "uncompilable = Abs(a) b = Relu(uncompilable)"))
    with serving(picky, remote=board.address, replicas=1, keep_slivers=True) as client:
        ask(client, 1)
        assert [len(worker["partitions"]) for worker in client.status()["workers"]] == [2, 1]


@pytest.mark.parametrize(("offset", "older"), [(-1, "the worker"), (1, "the coordinator")])
def test_a_worker_of_another_protocol_version_is_refused(board, model, offset, older):
    board.faults.fake_older_worker(PROTOCOL_VERSION + offset)
    refused = command(f"plan {model} --remote {board.address}")
    assert refused.status == 1
    assert (
        f"The worker at {board.address} speaks protocol version {PROTOCOL_VERSION + offset}, and the "
        f"coordinator version {PROTOCOL_VERSION}; upgrade dinfer on {older}."
    ) in refused.err


def test_a_worker_loads_nothing_for_a_coordinator_of_another_protocol_version(board, model):
    with contextlib.closing(WorkerClient(board.address, user_token(), standalone=True)) as worker:
        board.faults.fake_older_worker(PROTOCOL_VERSION + 1)
        with pytest.raises(dinfer.Error, match="upgrade dinfer on the coordinator"):
            worker.load(wire_alone(read_model(model), "model")[1], threads=1)
        assert not worker.describe().partitions


def test_a_standalone_worker_is_taken_up_again_after_a_freeze_a_drain_and_a_restart(model):
    worker = "worker", "-c", "mock", "-O", "mock.ops=Abs", "--listen"
    with (
        running(*worker, "127.0.0.1:0", env={"DINFER_SHARED_MEMORY": ""}) as first,
        running(*worker, "127.0.0.1:0") as second,
        serving(model, remote=[first.address, second.address], replicas=1, keep_slivers=True) as client,
    ):
        with steady_load(lambda number: ask(client, number)) as load:
            first.send_signal(signal.SIGSTOP)
            try:
                load.goes_on(100)
                wait_until(lambda: not all(each["reachable"] for each in client.status()["workers"]))
            finally:
                first.send_signal(signal.SIGCONT)
            wait_until_whole(client)
            first.terminate()
            assert first.wait(60) == 0
        with running(*worker, first.address), steady_load(lambda number: ask(client, number)):
            wait_until_whole(client, without=first.pid)
            second.kill()


def test_faults_are_off_unless_allowed_and_are_never_code(model, board):
    with (
        running("worker", "-c", "mock", "--listen", "127.0.0.1:0") as worker,
        serving(model, replicas=1) as client,
    ):
        for remote in (RemoteFaults(worker.address, standalone=True), RemoteFaults(client.address)):
            assert failure_of(remote.add, "execute", crash=True).code == "PERMISSION_DENIED"
            remote.close()
    assert "only data" in str(failure_of(board.faults.add, "execute", stub=lambda real: real()))


def test_sigterm_lets_requests_under_way_finish(model, ray_address):
    arguments = (
        "serve",
        model,
        "-c",
        "mock",
        "-O",
        "mock.ops=all",
        "-O",
        "mock.layer_ms=100",
        "--grpc-port",
        0,
    )
    with (
        running(*arguments, "--ray", ray_address) as server,
        dinfer.Client(server.address) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        calls = [pool.submit(ask, client, number) for number in range(8)]
        wait_until(
            lambda: client.status()["gateway"]["requests_in_flight"] + sum(c.done() for c in calls) == 8
        )
        server.terminate()
        assert [call.result() for call in calls] == [None] * 8
        assert server.wait(60) == 0


def test_full_shared_memory_falls_back_to_streams(model, tmp_path):
    small = f'mount -t tmpfs -o size=1m none "{tmp_path}" && exec "$@"'
    prefix = ["--mount", "sh", "-c", small, "sh"]
    if subprocess.run(["unshare", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small tmpfs: that needs root")
    arguments = *prefix, DINFER, "serve", model, "--stages", 2, "--replicas", 1, "--grpc-port", 0
    with (
        running(*arguments, command="unshare", env={"DINFER_SHARED_MEMORY": str(tmp_path)}) as server,
        dinfer.Client(server.address) as client,
    ):
        ask(client, 1)
        x = floats(1 << 20)
        np.testing.assert_array_equal(client.infer("model", {"x": x})["y"], np.abs(2 * x) - 2 * x)
        sent = client.status()["workers"][0]["handles_sent"]
        assert (sent["shared_memory"] > 0, sent["stream"] > 0) == (True, True)
        wait_until_idle(client)
