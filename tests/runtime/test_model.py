"""`dinfer.load`, as its user sees it."""

import contextlib
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dinfer
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.files import read_model
from tests.support import corpus
from tests.support.engines import assert_close
from tests.support.models import floats, onnx_file
from tests.support.processes import run, wait_until

TWO_OUTPUTS = (
    "(float[n, 3] x, int32[1] i) => (float[n, 3] a, float[n, 1] b) { a = Neg(x) b = Gather<axis = 1>(a, i) }"
)
GOOD = {"x": floats(2, 3), "i": np.int32([1])}


@pytest.fixture(params=[1, 2], ids="{} stages".format)
def model(request, tmp_path):
    with dinfer.load(onnx_file(tmp_path, TWO_OUTPUTS), stages=request.param) as loaded:
        yield loaded


def test_inputs_and_outputs_are_described_in_the_files_order(model):
    described = [
        (info.name, info.dtype, info.shape, info.quantization) for info in model.inputs + model.outputs
    ]
    assert described == [
        ("x", np.float32, ("n", 3), None),
        ("i", np.int32, (1,), None),
        ("a", np.float32, ("n", 3), None),
        ("b", np.float32, ("n", 1), None),
    ]


def test_quantization_is_described():
    expected = corpus.entry("mlperf_vww_int8.tflite")["inputs"][0]
    with dinfer.load(corpus.path("mlperf_vww_int8.tflite")) as model:
        found = model.inputs[0].quantization
    assert (found.scales, found.zero_points) == ((expected["scale"],), (expected["zero_point"],))


def test_chosen_outputs_lists_and_strided_arrays(model):
    assert model.run({"x": [[1, 2, 3]], "i": [2]}, outputs=["b"]) == {"b": [[-3]]}
    assert_close(model.run({**GOOD, "x": floats(3, 2).T}, ["a"]), [-floats(3, 2).T])


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (GOOD["x"], "a dictionary by name"),
        ({"x": GOOD["x"]}, r"lacks the input 'i' \(int32 \[1\]\)"),
        ({**GOOD, "photo.npy": 1}, "no input 'photo.npy'; it takes 'x', 'i'"),
        ({**GOOD, "x": np.zeros((2, 3))}, "'x' is float64; expected float32"),
        ({**GOOD, "x": floats(2, 4)}, r"shape \[2, 4\]; expected \[n, 3\]"),
        ({**GOOD, "i": [1.5]}, "'i' is float64; expected int32"),
        ({**GOOD, "i": [2**40]}, "out of bounds for int32"),
        ({**GOOD, "i": [7]}, "out of data bounds"),
    ],
)
def test_a_wrong_input_says_what_was_expected_and_harms_nothing(model, inputs, expected):
    with pytest.raises(dinfer.Error, match=expected) as raised:
        model.run(inputs)
    assert raised.value.code == "INVALID_ARGUMENT"
    assert_close(model.run(GOOD, ["a"]), [-GOOD["x"]])


def test_many_threads_each_get_their_own_answer():
    name = "mlperf_resnet8_int8.tflite"
    with dinfer.load(corpus.path(name), stages=3, threads=1) as model, ThreadPoolExecutor(8) as pool:
        requests = [corpus.random_inputs(name, model.inputs, seed) for seed in range(64)]
        requests = [{k: v.repeat(1 + n % 3, axis=0) for k, v in r.items()} for n, r in enumerate(requests)]
        for answer, inputs in zip(list(pool.map(model.run, requests)), requests, strict=True):
            assert_close(answer, list(model.run(inputs).values()))


def test_outputs_that_no_layer_computes(tmp_path):
    path = onnx_file(
        tmp_path, "(float[2] x, float unused) => (float[2] x, float[2] w) {}", w=floats(2, seed=1)
    )
    with dinfer.load(path) as model:
        for _ in range(2):
            results = model.run({"x": floats(2), "unused": 0})
            assert_close(results, [floats(2), floats(2, seed=1)])
            results["w"][:] = 0


def test_a_model_outlives_its_file(tmp_path):
    path = onnx_file(tmp_path, "(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    models = [dinfer.load(path, backends=backend) for backend in ("onnxruntime", "reference")]
    path.write_bytes(b"")
    for model in models:
        assert_close(model.run({"x": floats(1, 64)}), [floats(1, 64) @ floats(64, 64)])


def test_a_closed_model_says_so(model):
    model.close()
    with pytest.raises(dinfer.Error, match="closed"):
        model.run(GOOD)


BRANCHES = "(float[2] x) => (float[2] y) { a = Neg(x) b = Abs(x) y = Add(a, b) }"


def run_threads():
    """They are the core's, so `threading` does not know of them."""
    found = set()
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            if name.read_text().strip() == "dinfer-run":
                found.add(name.parent.name)
    return found


def test_independent_branches_run_at_once_and_leave_no_thread(tmp_path, monkeypatch):
    threads = run_threads()
    options = {"one.ops": "Neg", "two.ops": "Abs", "mock.layer_ms": 10_000}
    model = dinfer.load(
        onnx_file(tmp_path, BRANCHES),
        backends="one=mock,two=mock,reference",
        options=options,
        keep_slivers=True,
    )
    with monkeypatch.context() as patch:
        meeting = threading.Barrier(2, timeout=20)  # in place of the mocks' sleep
        clock = SimpleNamespace(**vars(time) | {"sleep": lambda _seconds: meeting.wait()})
        patch.setattr("dinfer_workers.backends.mock.backend.time", clock)
        assert model.run({"x": [-1, 2]})["y"].tolist() == [2, 0]
    assert run_threads() - threads
    del model
    gc.collect()
    wait_until(lambda: run_threads() <= threads)


def test_the_mock_lasts_its_time_a_layer_one_run_at_a_time(tmp_path):
    path = onnx_file(tmp_path, BRANCHES)
    with dinfer.load(path, backends="mock", options={"mock.ops": "all", "mock.layer_ms": 10}) as model:
        start = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(model.run, [{"x": [1, 2]}] * 4))
        assert time.perf_counter() - start >= 4 * 3 * 0.010


def test_the_mock_takes_add_and_2d_convolution_by_default(tmp_path):
    path = onnx_file(
        tmp_path,
        """(float[1, 1, 4, 4] x, float[1, 1, 4] line) => (float[1, 1, 4, 4] y, float[1, 1, 4] z) {
            c = Conv(x, w) r = Relu(c) y = Add(r, x) z = Conv(line, v) }""",
        w=floats(1, 1, 1, 1),
        v=floats(1, 1, 1),
    )
    assert set(BackendChoice("mock", "mock").create().support(read_model(path))) == {"r", "z"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"backends": ["onxruntime"]}, "did you mean 'onnxruntime'"),
        ({"backends": []}, "Each backend needs a name"),
        ({"backends": "mock,mock"}, "a name of its own"),
        ({"backends": "mock", "options": {"mock.layers_ms": 1}}, "did you mean 'layer_ms'"),
        ({"backends": "mock", "options": {"mock.layer_ms": "soon"}}, "takes a float"),
        ({"options": {"mock.layer_ms": 1}}, "for one of 'onnxruntime', 'reference'"),
        ({"options": {"reference.fast": 1}}, "no option 'fast'"),
        ({"stages": 0}, "1 or more"),
        ({"shapes": {"z": [1]}}, "the inputs are 'x'"),
        ({"shapes": {"x": "2"}}, "whole numbers"),
        ({"shapes": {"x": [3]}}, "does not fit"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, expected):
    with pytest.raises(dinfer.Error, match=expected):
        dinfer.load(onnx_file(tmp_path, BRANCHES), **settings)


def test_loading_needs_no_ray_and_no_grpc_and_onnxruntime_reports_nothing(tmp_path):
    script = (
        "import os, sys, dinfer; del os.environ['ORT_DISABLE_TELEMETRY']; dinfer.load(sys.argv[1]);"
        "print({'ray', 'grpc'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert run("-c", script, onnx_file(tmp_path, BRANCHES), command=sys.executable).stdout == "set() 1\n"
