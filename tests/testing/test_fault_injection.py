"""Each fault at each stage, in process, against the table in docs/reference/failures.md."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dinfer
from dinfer.runtime import partition
from dinfer.testing import inject
from tests.support import corpus
from tests.support.models import floats, onnx_file
from tests.support.processes import wait_until

MODEL = "(float[2] x) => (float[2] y) { a = Add(x, w) n = Sin(a) y = Add(n, x) }"
INPUTS = {"x": floats(2)}
ANSWER = np.sin(floats(2) + floats(2, seed=1)) + floats(2)
RUN_STAGES = ["allocate", "memcopy", "execute"]


@pytest.fixture
def faults():
    with inject("mock") as injected:
        yield injected
    assert not any(backend.memory.live for backend in injected.backends)


@pytest.fixture
def load(tmp_path):
    """Partitions 0 and 2 are on the mock."""
    path = onnx_file(tmp_path, MODEL, w=floats(2, seed=1))
    return lambda **settings: dinfer.load(path, backends="mock,onnxruntime", keep_slivers=True, **settings)


def assert_right(model):
    np.testing.assert_allclose(model.run(INPUTS)["y"], ANSWER, rtol=1e-6)


def backends(model):
    return {partition.backend for partition in model.plan.partitions}


def test_with_no_rule_the_proxy_only_records(faults, load):
    model = load()
    stages = ["discovery", "support", "discovery", "compile", "compile"]  # of two instances
    assert [call.stage for call in faults.calls] == stages
    faults.reset()
    assert_right(model)
    assert faults.calls[:6] == [
        ("allocate", "model/0"),
        ("memcopy", "model/0:in"),
        ("execute", "model/0"),
        ("memcopy", "model/0:out"),
        ("release", "model/0"),
        ("release", "model/0"),
    ]


@pytest.mark.parametrize("stage", ["discovery", "support", "compile", *RUN_STAGES, "release"])
def test_a_transient_error_is_tried_again(faults, load, stage):
    faults.add(stage, error="transient", nth=1)
    model = load()
    assert_right(model)
    assert ("mock" in backends(model), model.degraded) == (True, {})


@pytest.mark.parametrize("error", ["persistent", "caller", "transient", ZeroDivisionError("oops")])
@pytest.mark.parametrize("stage", ["discovery", "support"])
def test_a_backend_that_cannot_be_asked_is_left_out(faults, load, stage, error, caplog):
    faults.add(stage, error=error)
    model = load()
    assert_right(model)
    assert backends(model) == {"onnxruntime"}
    assert "it could not" in model.plan.refusals["a"]["mock"]
    assert "Planning without 'mock'" in caplog.text
    with pytest.raises(dinfer.Error, match="The backend 'mock' could not"):
        load(fallback=False)


@pytest.mark.parametrize("error", ["persistent", RuntimeError("oops")])
@pytest.mark.parametrize("stage", ["compile", *RUN_STAGES])
def test_a_persistent_error_moves_only_that_partition_which_later_returns(
    faults, load, stage, error, caplog, monkeypatch
):
    monkeypatch.setattr(partition, "FIRST_RETRY_SECONDS", 0.3)
    faults.add(stage, error=error, nth=1)
    model = load()
    assert_right(model)
    assert [(index, each.backend) for index, each in model.degraded.items()] == [(0, "onnxruntime")]
    assert "Degraded: partition 0 of 'model' runs on onnxruntime, since mock failed" in caplog.text
    wait_until(lambda: assert_right(model) or not model.degraded)
    assert "Recovered" in caplog.text


def test_a_backend_that_stays_broken_is_tried_ever_less_often(faults, load, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(partition.time, "monotonic", lambda: now[0])
    faults.add("execute", error="persistent")
    model = load()
    for _ in range(100):
        assert_right(model)
        now[0] += 1
    assert faults.calls.count(("execute", "model/0")) == 6  # at 0, 2, 6, 14, 30 and 62 s


@pytest.mark.parametrize("stage", ["compile", "execute"])
def test_no_failure_keeps_the_inputs_until_garbage_is_collected(faults, load, stage, monkeypatch, request):
    """On a worker they are leases on another process's shared memory."""
    monkeypatch.setattr(partition, "FIRST_RETRY_SECONDS", 0)
    faults.add(stage, error="persistent")
    model = load()
    gc.disable()
    request.addfinalizer(gc.enable)
    for _ in range(2):
        given = weakref.ref(x := INPUTS["x"].copy())
        model.run({"x": x})
        del x
        assert given() is None


@pytest.mark.parametrize("stage", ["compile", *RUN_STAGES])
def test_with_no_fallback_a_persistent_error_is_an_error(faults, load, stage):
    faults.add(stage, error="persistent", message="x" * 100_000)
    with pytest.raises(dinfer.Error, match="xxx") as raised:
        load(fallback=False).run(INPUTS)
    assert (raised.value.code, len(str(raised.value)) < 2000) == ("INTERNAL", True)


@pytest.mark.parametrize(
    ("error", "code"), [("caller", "INVALID_ARGUMENT"), (MemoryError(), "RESOURCE_EXHAUSTED")]
)
@pytest.mark.parametrize("stage", RUN_STAGES)
def test_the_callers_fault_goes_back_at_once_and_harms_nobody(faults, load, stage, error, code):
    model = load()
    faults.add(stage, error=error, nth=1)
    with pytest.raises(dinfer.Error) as raised:
        model.run(INPUTS)
    assert (raised.value.code, [call.stage for call in faults.calls].count(stage)) == (code, 1)
    assert_right(model)
    assert not model.degraded


def test_a_request_that_the_fallback_refuses_too_degrades_nothing(faults, tmp_path):
    path = onnx_file(tmp_path, "(float[2] x, int64 i) => (float y) { y = Gather(x, i) }")
    model = dinfer.load(path, backends="mock,onnxruntime", options={"mock.ops": "all"})
    faults.add("execute", error="persistent", input_holds=7)
    with pytest.raises(dinfer.Error) as raised:
        model.run({**INPUTS, "i": 7})
    assert (raised.value.code, model.degraded) == ("INVALID_ARGUMENT", {})


def test_a_transient_error_that_lasts_is_given_up(faults, load):
    faults.add("execute", error="transient")
    with pytest.raises(dinfer.Error) as raised:
        load().run(INPUTS)
    assert (raised.value.code, faults.calls.count(("execute", "model/0"))) == ("UNAVAILABLE", 6)


def test_a_failed_release_is_only_logged(faults, load, caplog):
    faults.add("release", error="persistent")
    assert_right(load())
    assert "could not be released" in caplog.text


def test_a_seeded_rate_fails_the_same_calls_each_time(faults, load):
    model = load()

    def failures(seed):
        faults.reset()
        faults.add("execute", error="caller", rate=0.2, seed=seed)
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(model.run, INPUTS).exception() is not None for _ in range(100)]

    assert failures(1) == failures(1) != failures(2)
    assert 20 < sum(failures(1)) < 55  # two calls to a request


def test_a_stub_may_pass_through_to_the_real_call(faults, load):
    faults.add("support", stub=lambda real: {**real(), "a": "not today"})
    model = load()
    assert model.plan.refusals["a"] == {"mock": "not today"}
    assert_right(model)


def test_delay_hang_and_corruption(faults, load):
    model = load()
    faults.add("memcopy", delay=0.05, nth=1)
    start = time.perf_counter()
    assert_right(model)
    assert time.perf_counter() - start >= 0.05

    faults.reset()
    faults.add("execute", hang=True)
    hung = threading.Thread(target=assert_right, args=[model])
    hung.start()
    wait_until(lambda: ("execute", "model/0") in faults.calls)
    assert hung.is_alive()
    faults.reset()
    hung.join()

    faults.add("execute", corrupt=True, nth=2)
    assert np.isclose(model.run(INPUTS)["y"], ANSWER).tolist() == [False, True]


def test_a_faked_device_has_a_feature_level_and_a_memory(faults, load):
    faults.fake_device("old-npu", feature_level=12)
    assert load().plan.refusals["a"] == {"mock": "it needs level 21, and old-npu has 12"}
    faults.fake_device("small-npu", feature_level=21, memory_bytes=4)
    model = load()
    assert_right(model)
    assert {index: each.reason for index, each in model.degraded.items()} == {
        0: "mock failed: its weights take 8 bytes, and small-npu has 4"
    }


@pytest.mark.parametrize("error", ["transient", "persistent"])
def test_a_step_of_a_sequence_is_never_run_again_nor_answered_from_fresh_state(error):
    name = "tflm_mnist_lstm_f32.tflite"
    with inject("litert") as faults, dinfer.load(corpus.path(name)) as model:
        inputs = corpus.random_inputs(name, model.inputs)
        first = model.run(inputs, sequence=1)
        faults.reset()
        faults.add("execute", error=error, nth=1)
        for expected in ("injected", "its state is lost"):
            with pytest.raises(dinfer.Error, match=expected):
                model.run(inputs, sequence=1)
        assert [call.stage for call in faults.calls].count("execute") == 1
        model.end_sequence(1)
        np.testing.assert_equal(model.run(inputs, sequence=1), first)


def test_a_sequence_that_starts_on_a_fallback_keeps_its_state_there():
    name = "tflm_mnist_lstm_f32.tflite"
    with (
        dinfer.load(corpus.path(name)) as healthy,
        inject("litert") as faults,
        dinfer.load(corpus.path(name)) as model,
    ):
        faults.add("execute", error="persistent")
        for step in range(3):
            inputs = corpus.random_inputs(name, model.inputs, step)
            got, expected = (next(iter(m.run(inputs, sequence=1).values())) for m in (model, healthy))
            np.testing.assert_allclose(got, expected, atol=1e-4)
        assert model.degraded[0].backend == "reference"


@pytest.mark.parametrize(
    "rule",
    [{"stage": "run"}, {"error": "fatal"}, {"rate": 2}, {"every": 2}, {"stage": "compile", "corrupt": True}],
)
def test_a_wrong_rule_is_refused(faults, rule):
    with pytest.raises(dinfer.Error):
        faults.add(**{"stage": "execute", **rule})
