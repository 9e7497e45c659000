"""Dynamic batching. A worker is held up, so that what waits behind it is known."""

import contextlib
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

import dinfer
from dinfer.ir.dialects.hub import download
from dinfer.testing import RemoteFaults
from tests.support.engines import assert_close, onnxruntime_session
from tests.support.models import MINILM, floats, minilm, minilm_inputs
from tests.support.processes import wait_until, wait_until_idle
from tests.support.shared_server import workers_of
from tests.support.triton import add_model

TABLE = floats(10, 2)
ROWS = """(float[n, m] x, int64[n] i) => (float[n, m] y, float[n, 2] z) {
    y = Neg(x) z = Gather(table, i) }"""
UNARY = "(float[n, 4] x) => (float[?, ?] y) {{ {} }}"
ACROSS = "works across the rows of a batch"
DEPENDENT = {
    "softmax": (UNARY.format("y = Softmax<axis = 0>(x)"), f"layer 'y' (Softmax) {ACROSS}"),
    "floored": (
        UNARY.format("m = ReduceMax(x) f = Sub(m, far) y = Max(x, f)"),
        f"layer 'm' (ReduceMax) {ACROSS}",
    ),
    "scalar_limit": (
        UNARY.format("m = ReduceMean<keepdims = 0>(x, one) t = Transpose(x) c = Clip(t, m) y = Transpose(c)"),
        "a batch of 2 fails",
    ),
    "fixed": ("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }", "no free first dimension"),
}
CONSTANTS = {"one": np.int64([1]), "far": np.float32(1e4)}
# Unless x is as long as w, its rows are cut up.
REGROUPED = """(float[n, m] x, float[n, m] w) => (float[?, ?] y) {
    m = Shape<start = 1>(w) s = Concat<axis = 0>(rest, m) r = Reshape(x, s)
    c = CumSum(r, last) own = Shape(x) y = Reshape(c, own) }"""
FLATTENED = "(float[n, ?, ?] x) => (float[?, 6] y) { y = Reshape(x, six) }"
FLATTENED_CONFIG = """max_batch_size: 8 dynamic_batching {}
    input { name: "x" data_type: TYPE_FP32 dims: [2, 3] } output { name: "y" data_type: TYPE_FP32 dims: 6 }"""
OFFSET = "(float[n, 4] x, float[n, 4] offset) => (float[n, 4] y) { y = Add(x, offset) }"
OFFSET_CONFIG = """input { name: "x" data_type: TYPE_FP32 dims: [-1, 4] }
    input { name: "offset" data_type: TYPE_FP32 dims: [-1, 4] optional: true }"""


@pytest.fixture(scope="module")
def server(shared):
    folder, eights = shared.folder, {"dinfer.yaml": "max_batch: 8"}
    for name, scheduling in {
        "rows": "default_queue_policy { allow_timeout_override: true }",
        "delayed": "max_queue_delay_microseconds: 100000000 preferred_batch_size: 3",
        "brief": "max_queue_delay_microseconds: 20000",
        "impatient": "default_queue_policy { default_timeout_microseconds: 50000 }",
    }.items():
        add_model(folder, name, ROWS, f"max_batch_size: 5 dynamic_batching {{ {scheduling} }}", table=TABLE)
    add_model(folder, "wide", "(float[n, m] x) => (float[n, m] y) { y = Neg(x) }", "max_batch_size: 64")
    add_model(folder, "regrouped", REGROUPED, files=eights, rest=np.int64([-1]), last=np.int64(1))
    add_model(folder, "flattened", FLATTENED, FLATTENED_CONFIG, six=np.int64([-1, 6]))
    add_model(folder, "offset", OFFSET, OFFSET_CONFIG, files=eights, offset=floats(10, 4))
    for name, (text, _) in DEPENDENT.items():
        constants = {key: value for key, value in CONSTANTS.items() if key in text}
        add_model(folder, name, text, files=eights, **constants)
    return shared.load()


class Caller:
    """It sends each request at once, and knows what the answer must be."""

    def __init__(self, server, stub, client):
        self.server, self.stub, self.client = server, stub, client
        self._seeds = iter(range(1_000_000))

    def send(self, rows=1, width=3, index=None, outputs=("y", "z"), typed=False, model="rows", **parameters):
        seed, deadline = next(self._seeds), parameters.pop("deadline", 60)
        x, i = floats(rows, width, seed=seed), np.full(rows, seed % 10 if index is None else index)
        request = service_pb2.ModelInferRequest(
            model_name=model,
            id="same",
            outputs=[{"name": name} for name in outputs],
            parameters={key: {"int64_param": value} for key, value in parameters.items()},
            raw_input_contents=[] if typed else [x.tobytes(), i.tobytes()],
        )
        contents = [{"fp32_contents": x.flat}, {"int64_contents": i}] if typed else [None, None]
        request.inputs.add(name="x", datatype="FP32", shape=x.shape, contents=contents[0])
        request.inputs.add(name="i", datatype="INT64", shape=(rows, 1), contents=contents[1])
        call = self.stub.ModelInfer.future(request, timeout=deadline)
        call.expected = lambda: {name: -x if name == "y" else TABLE[i] for name in outputs}
        return call

    def queue(self, **request):
        """Sends one, and waits until the gateway has it."""
        before = self.in_flight()
        call = self.send(**request)
        wait_until(lambda: self.in_flight() > before)
        return call

    def in_flight(self):
        return self.client.status()["gateway"]["requests_in_flight"]

    @contextlib.contextmanager
    def held_up(self, model="rows"):
        with RemoteFaults(self.server.address) as faults:
            faults.add("execute", hang=True)
            first = self.send(model=model)
            wait_until(lambda: any(call.stage == "execute" for call in faults.calls))
            yield
        check(first)

    @contextlib.contextmanager
    def expecting_runs(self, sizes, model="rows"):
        def runs():
            request = service_pb2.ModelStatisticsRequest(name=model)
            batches = self.stub.ModelStatistics(request).model_stats[0].batch_stats
            return Counter({batch.batch_size: batch.compute_infer.count for batch in batches})

        before = runs()
        yield
        assert runs() - before == Counter(sizes)


def check(*calls):
    for call in calls:
        result, expected = triton.InferResult(call.result()), call.expected()
        assert [output.name for output in call.result().outputs] == sorted(expected)
        for name, array in expected.items():
            np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


@pytest.fixture
def caller(server):
    with grpc.insecure_channel(server.address) as channel, dinfer.Client(server.address) as client:
        yield Caller(server, service_pb2_grpc.GRPCInferenceServiceStub(channel), client)
        wait_until_idle(client)


def test_what_waits_is_joined_by_shape_and_each_gets_its_own_rows_and_outputs(caller):
    with caller.expecting_runs([1, 5, 3, 1]):
        with caller.held_up():
            calls = [
                caller.queue(rows=2, outputs=["z"]),
                caller.queue(width=7, typed=True),
                caller.queue(outputs=["y"], typed=True),
                caller.queue(rows=2, width=7, outputs=["z", "y"]),
                caller.queue(rows=2),
                caller.queue(),
            ]
        check(*calls)


def test_an_oversized_request_is_split(caller):
    with caller.expecting_runs([5, 5, 2, 5, 5, 5, 5, 1]):
        for rows in (10, 2, 10, 11):
            check(caller.send(rows))


def test_empty_tensors_are_not_split(caller):
    check(caller.send(rows=0))
    with caller.expecting_runs([1], "wide"):
        assert caller.client.infer("wide", {"x": floats(1 << 24, 0)}, timeout=30)["y"].shape == (1 << 24, 0)


def test_one_bad_index_fails_alone(caller):
    with caller.held_up():
        calls = [caller.queue(index=index) for index in (1, 2, 99, 3)]
    bad = calls.pop(2).exception()
    assert (bad.code().name, "idx=99" in bad.details()) == ("INVALID_ARGUMENT", True)
    check(*calls)


def test_a_higher_priority_goes_first(caller):
    """Unlike shapes run one at a time. Each takes a while, or one answer could overtake another."""
    order = []
    with RemoteFaults(caller.server.address) as faults:
        faults.add("execute", delay=2, nth=1)
        faults.add("execute", delay=0.15)
        first = caller.queue()
        for level in (0, 3, 1, 2):
            caller.queue(width=level + 1, priority=level).add_done_callback(
                lambda call: order.append(call.result().outputs[0].shape[1] - 1)
            )
        wait_until(lambda: len(order) == 4)
    check(first)
    assert order == [1, 2, 3, 0]


def test_a_request_that_times_out_or_is_cancelled_leaves_the_queue(caller):
    with caller.expecting_runs([1, 2]):
        with caller.held_up():
            kept, cancelled = [caller.queue(), caller.queue()], caller.queue()
            cancelled.cancel()
            assert "timeout of 0.02 s expired" in caller.send(timeout=20_000).exception().details()
            assert caller.send(deadline=0.02).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            wait_until(lambda: caller.in_flight() == 3)
        check(*kept)


def test_the_queues_timeout_spares_a_long_run(caller):
    with caller.held_up("impatient"):
        late = caller.send(model="impatient").exception()
        assert (late.code().name, "queue's timeout" in late.details()) == ("DEADLINE_EXCEEDED", True)


def test_a_delay_ends_by_itself_or_at_a_preferred_size(caller):
    check(caller.send(model="brief"))
    with caller.expecting_runs([3], "delayed"):
        check(caller.queue(model="delayed"), caller.queue(model="delayed"), caller.send(model="delayed"))


def test_a_burst_that_batches_can_answer_in_time_is_admitted(server, caller):
    """One by one, they would take 4 s."""
    with RemoteFaults(server.address) as faults:
        faults.add("execute", delay=0.04)
        for _ in range(16):  # from which it learns how long a request takes
            caller.client.infer("wide", {"x": floats(1, 1)})
        request = service_pb2.ModelInferRequest(model_name="wide", raw_input_contents=[bytes(4)])
        request.inputs.add(name="x", datatype="FP32", shape=[1, 1])
        calls = [caller.stub.ModelInfer.future(request, timeout=4) for _ in range(100)]
        assert {call.code().name for call in calls} == {"OK"}


def test_deadlines_near_the_latency_and_cancellations_leave_nothing_behind(server, caller):
    def call(number):
        sent = caller.send(
            rows=rng.choice([1, 1, 2, 7]), deadline=rng.uniform(0.002, 0.06) if number % 2 else 60
        )
        if number % 4 == 2:
            sent.cancel()
        elif sent.code() == grpc.StatusCode.OK or number % 4 == 0:
            check(sent)
        return sent.code().name

    rng = random.Random(0)
    with RemoteFaults(server.address) as faults, ThreadPoolExecutor(16) as pool:
        faults.add("execute", delay=0.002)
        codes = set(pool.map(call, range(2000)))
    assert {"OK", "CANCELLED", "DEADLINE_EXCEEDED"} == codes - {"RESOURCE_EXHAUSTED"}


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_depend_on_each_other_are_never_joined_or_split(caller, name):
    model = next(model for model in caller.client.status()["models"] if model["name"] == name)
    (note,) = model["notes"]
    assert (model["max_batch"], note.startswith("Batching is off, since ")) == (0, True)
    assert DEPENDENT[name][1] in note
    if name == "softmax":
        x = floats(20, 4)
        assert_close(caller.client.infer(name, {"x": x}), [np.exp(x) / np.exp(x).sum(axis=0)])


def test_a_request_that_the_proof_does_not_cover_is_not_split(caller):
    x = floats(10, 3)
    for length, runs in ((3, [8, 2]), (5, [10])):
        with caller.expecting_runs(runs, "regrouped"):
            answer = caller.client.infer("regrouped", {"x": x, "w": floats(10, length)})
        assert_close(answer, [x.reshape(-1, length).cumsum(axis=1).reshape(x.shape)])


def test_the_proof_may_rest_on_the_sizes_in_a_configuration(caller):
    x = floats(10, 2, 3)
    with caller.expecting_runs([8, 2], "flattened"):
        assert_close(caller.client.infer("flattened", {"x": x}), [x.reshape(10, 6)])


def test_a_default_that_is_not_the_requests_own_is_not_split(caller):
    x = floats(10, 4, seed=1)
    with caller.expecting_runs([10], "offset"):
        assert_close(caller.client.infer("offset", {"x": x}), [x + floats(10, 4)])


def test_a_batch_whose_worker_is_killed_fails_no_request(caller):
    with caller.held_up():
        calls = [caller.queue() for _ in range(3)]
        (worker,) = workers_of(caller.client, "rows")
        psutil.Process(worker["pid"]).kill()
    check(*calls)


def test_minilm_is_batched_unless_it_is_dynamically_quantized(ray_address, tmp_path):
    (tmp_path / "plain.onnx").symlink_to(minilm())
    (tmp_path / "quantized.onnx").symlink_to(download(MINILM.replace("model.", "model_quantized.")))
    rows = minilm_inputs(6, 12)
    rows["attention_mask"][::2, 7:] = 0
    requests = [{name: array[row : row + 1] for name, array in rows.items()} for row in range(6)]
    with (
        dinfer.serve(tmp_path, replicas=1, max_batch=6, batch_delay=100) as server,
        dinfer.Client(server.address) as client,
        ThreadPoolExecutor(6) as pool,
    ):
        plain, quantized = client.status()["models"]
        assert (plain["max_batch"], quantized["max_batch"]) == (6, 0)
        assert f"(DynamicQuantizeLinear) {ACROSS}" in quantized["notes"][0]
        judge = onnxruntime_session(minilm())
        for inputs, answer in zip(
            requests, pool.map(lambda r: client.infer("plain", r), requests), strict=True
        ):
            assert_close(answer, judge.run(None, inputs))
