"""One model, request or client that is slow or greedy costs the others nothing.

A run that is to be long hangs until its test lets it go, so that what is checked is an order and not a speed.
"""

import contextlib
import itertools
import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from threading import Event

import grpc
import numpy as np
import psutil
import pytest

import dinfer
from dinfer.client.messages import infer_request, output_arrays
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated.inference_pb2 import ServerLiveRequest
from dinfer.testing import RemoteFaults
from tests.support.frames import connect
from tests.support.load import steady_load
from tests.support.models import floats, onnx_model
from tests.support.processes import wait_until, wait_until_idle
from tests.support.repositories import counter, put
from tests.support.shared_server import workers_of
from tests.support.triton import fetch

MAX_QUEUE, LONG, MIB = 320, 555, 1 << 20
DOUBLE = onnx_model("(float[n] x) => (float[n] y) { y = Add(x, x) }").SerializeToString()
LARGEST = "(float[n] x) => (float[1] y) { y = ReduceMax(x) }"
SPREAD = f"(float[1] x) => (float[{2 * MIB}] y) {{ y = Expand(x, size) }}"


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    """All its models share two workers, but for `apart`, which has one of its own."""
    models = {
        **dict.fromkeys(["heavy", "small", "apart"], DOUBLE),
        "largest": onnx_model(LARGEST).SerializeToString(),
        "spread": onnx_model(SPREAD, size=[2 * MIB]).SerializeToString(),
    }
    files = {f"{name}/1/model.onnx": model for name, model in models.items()}
    files["apart/dinfer.yaml"] = "backends: mock\nreplicas: 1"
    files["sum/1/model.tflite"] = counter(tmp_path_factory.mktemp("sum"), 0)
    folder = put(tmp_path_factory.mktemp("repository"), files)
    settings = {"max_queue": MAX_QUEUE, "allow_fault_injection": True, "optimize": False}
    with dinfer.serve(folder, backends="onnxruntime,litert", replicas=2, threads=1, **settings) as running:
        yield running


@pytest.fixture
def client(server):
    with dinfer.Client(server.address) as opened:
        yield opened
        wait_until_idle(opened)


@pytest.fixture
def faults(server, client):
    with RemoteFaults(server.address) as remote:
        yield remote


@contextlib.contextmanager
def inference_service(server):
    """On a connection of its own, whose window does not grow."""
    options = *rpc.CLIENT_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)
    with grpc.insecure_channel(server.address, options) as channel:
        yield rpc.Stub(channel, rpc.INFERENCE_SERVICE)


@pytest.fixture
def service(server, client):
    with inference_service(server) as stub:
        yield stub


def request(model, value=1):
    return infer_request(model, {"x": np.float32([value])}, None, None, 0)


def ask(client, model, number=0, size=8, timeout=30):
    x = floats(size, seed=number)
    np.testing.assert_array_equal(client.infer(model, {"x": x}, timeout=timeout)["y"], 2 * x)


def runs(faults, model):
    return faults.calls.count(("execute", f"{model}/0"))


@pytest.mark.parametrize("trouble", ["slow", "workerless"])
def test_a_flooded_model_costs_another_no_request(client, service, faults, trouble):
    flooded = "heavy" if trouble == "slow" else "apart"
    faults.add("execute", model=flooded, hang=True)
    if trouble == "workerless":
        (worker,) = workers_of(client, flooded)
        os.kill(worker["pid"], signal.SIGKILL)
    flood = [service.ModelInfer.future(request(flooded), timeout=90) for _ in range(MAX_QUEUE + 1)]
    wait_until(lambda: any(call.done() for call in flood))
    with steady_load(lambda number: ask(client, "small", number), threads=8, flat_out=True) as load:
        load.goes_on(100)
    assert service.ModelInfer(request("small"), timeout=30).outputs  # as through a proxy's one connection
    assert service.ModelInfer.future(request(flooded), timeout=30).code().name == "RESOURCE_EXHAUSTED"
    wait_until(lambda: runs(faults, flooded), 60)
    faults.reset()
    codes = [call.code().name for call in flood]
    assert set(codes) == {"OK", "RESOURCE_EXHAUSTED"}
    assert codes.count("OK") >= MAX_QUEUE // 2


def test_a_small_model_does_not_wait_behind_the_long_runs_of_another(client, service, faults):
    assert {each["id"] for each in workers_of(client, "small")} == {
        each["id"] for each in workers_of(client, "heavy")
    }
    faults.add("execute", model="heavy", hang=True)
    long = [service.ModelInfer.future(request("heavy")) for _ in range(2)]
    wait_until(lambda: runs(faults, "heavy") == 2)
    for number in range(20):
        ask(client, "small", number)
    assert not any(call.done() for call in long)
    faults.reset()
    assert [output_arrays(call.result())["y"] for call in long] == [2, 2]


def test_one_long_run_among_short_ones_is_slow_and_not_dead(client, service, faults):
    def ask_short(number):
        ask(client, "heavy", number, timeout=10)
        answered.append(number)

    before, answered = client.status(), []
    faults.add("execute", model="heavy", delay=0.004)
    faults.add("execute", model="heavy", hang=True, input_holds=LONG)
    with steady_load(ask_short, threads=8) as load:
        long, start = service.ModelInfer.future(request("heavy", LONG), timeout=60), time.monotonic()
        while time.monotonic() < start + 3.5:  # well past the time at which a worker calls it slow
            load.goes_on()
    assert (long.done(), runs(faults, "heavy")) == (False, len(answered) + 1)
    faults.reset()
    assert output_arrays(long.result())["y"] == 2 * LONG
    # Were the long run taken for typical, the wait behind these would seem longer than their deadline.
    burst = [service.ModelInfer.future(request("heavy"), timeout=10) for _ in range(100)]
    assert {call.code().name for call in burst} == {"OK"}
    after = client.status()
    assert after["gateway"]["refused"] == before["gateway"]["refused"]
    assert {each["pid"] for each in after["workers"]} == {each["pid"] for each in before["workers"]}


@pytest.mark.parametrize("ending", ["read", "cancelled"])
def test_an_unread_stream_of_large_answers_is_held_back(client, service, faults, ending):
    def is_held_back():
        before = runs(faults, "spread")
        for number in range(20):
            ask(client, "small", number)
        return 0 < before == runs(faults, "spread") and client.status()["gateway"]["requests_in_flight"] <= 1

    count = 24 if ending == "read" else 300
    answers = service.ModelStreamInfer(iter([request("spread", n) for n in range(count)]), timeout=60)
    wait_until(is_held_back)
    assert runs(faults, "spread") * 8 * MIB <= 80 * MIB  # the connection's limit, and what the client took
    assert client.infer("spread", {"x": np.float32([1])}, timeout=30)["y"].nbytes == 8 * MIB
    if ending == "read":
        assert [output_arrays(each.infer_response)["y"][-1] for each in answers] == list(range(count))
    else:
        assert any(worker["live_handles"] for worker in client.status()["workers"])
        answers.cancel()
        wait_until_idle(client)  # the answers lay in the workers' shared memory
        assert runs(faults, "spread") <= 11


def test_a_stream_whose_requests_and_answers_grow_is_held_back_too(client, service, faults):
    for number in range(10):
        ask(client, "heavy", number)
    large = infer_request("heavy", {"x": floats(2 * MIB)}, None, None, 0)
    faults.add("execute", model="heavy", hang=True)
    answers = service.ModelStreamInfer(iter([large] * 30), timeout=60)
    wait_until(lambda: client.status()["gateway"]["requests_in_flight"] > 8)
    for number in range(50):
        ask(client, "small", number)
    assert client.status()["gateway"]["requests_in_flight"] == 9  # 64 MiB, and one that waits for room
    answers.cancel()


def check_others_go_on(server, jobs):
    """Inference and liveness are answered all through the jobs, and not only before and after them."""

    def timed(job):
        start = time.monotonic()
        job()
        return time.monotonic() - start

    with inference_service(server) as service, ThreadPoolExecutor(len(jobs)) as pool:
        probes = itertools.cycle(
            [
                lambda: service.ModelInfer(request("small"), timeout=30).outputs,
                lambda: service.ServerLive(ServerLiveRequest(), timeout=30).live,
                lambda: fetch(server.http_address, "GET", "/v2/health/live").status == 200,
            ]
        )
        assert next(probes)()
        answered, calls = [time.monotonic()], [pool.submit(timed, job) for job in jobs]
        while wait(calls, timeout=0.001).not_done:
            assert next(probes)()
            answered.append(time.monotonic())
        longest_pause = max(later - earlier for earlier, later in itertools.pairwise(answered))
        assert longest_pause < min(call.result() for call in calls) / 2


def test_json_requests_of_millions_of_values_hold_up_nobody(server):
    count = 8_000_000
    head = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [count], "data": []}]})
    body = head.encode().replace(b"[]", b"[" + b"0.125," * (count - 1) + b"7]")

    def post():
        response = fetch(server.http_address, "POST", "/v2/models/largest/infer", body)
        assert json.loads(response.body)["outputs"][0]["data"] == [7]

    check_others_go_on(server, [post] * 2)


def test_more_than_512_sequences_take_turns(service):
    count, steps = 600, []
    for turn, sequence in itertools.product(range(3), range(1, count + 1)):
        steps.append(step := request("sum", sequence))
        step.parameters["sequence_id"].int64_param = sequence
        step.parameters["sequence_start"].bool_param = turn == 0
        step.parameters["sequence_end"].bool_param = turn == 2
    sums = []
    for start in range(0, len(steps), 100):
        answers = service.ModelStreamInfer(iter(steps[start : start + 100]), timeout=60)
        sums += [output_arrays(each.infer_response)["y"].item() for each in answers]
    assert sums == [turn * sequence for turn in (1, 2, 3) for sequence in range(1, count + 1)]


def test_connections_never_take_the_descriptors_that_requests_need(server, client):
    gateway = psutil.Process(client.status()["gateway"]["pid"])
    limits, before = gateway.rlimit(resource.RLIMIT_NOFILE), gateway.num_fds()
    few = 2 * before + 40
    with contextlib.ExitStack() as stack:
        stack.callback(gateway.rlimit, resource.RLIMIT_NOFILE, limits)
        gateway.rlimit(resource.RLIMIT_NOFILE, (few, limits[1]))
        connections = [stack.enter_context(connect(server.address)) for _ in range(few)]
        assert connections[-1].recv(1) == b""
        for number in range(5):  # each needs shared memory of a new size
            ask(client, "small", number, size=150_000 << number)
    with inference_service(server) as newcomer:
        assert newcomer.ModelInfer(request("small"), timeout=30).outputs
    assert fetch(server.http_address, "GET", "/v2/health/ready").status == 200


def test_a_scrape_of_500_models_holds_up_nobody(server):
    """The gateway is only told of the copies, since to load them would take many seconds."""

    def scrape():
        assert fetch(server.http_address, "GET", "/metrics").body.count(b"\ndinfer_model_ready{") >= 500

    gateway = server._deployment.any_gateway()
    table, catalogue = gateway._sent
    offer, names = catalogue.offers[0], [f"copy{number}" for number in range(500)]
    routes = table.plans[offer.plan_id]
    copies = {name: replace(routes, wiring=replace(routes.wiring, name=name, plan_id=name)) for name in names}
    offers = [*catalogue.offers, *(replace(offer, plan_id=name) for name in names)]
    gateway.update(
        replace(table, plans={**table.plans, **copies}), replace(catalogue, offers=offers), Event()
    )
    try:
        check_others_go_on(server, [scrape])
    finally:
        gateway.update(table, catalogue, Event())
