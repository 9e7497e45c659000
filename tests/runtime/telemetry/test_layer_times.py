"""The workloads' hook for layer times."""

import time
from itertools import pairwise

import numpy as np
import onnx
import pytest

from dinfer.backend import InputError
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.files import read_model
from dinfer.testing import inject
from tests.support import corpus
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, onnx_model

CHAIN = "(float[N, 8] x) => (float[N, 8] y) { a = Sin(x) b = Add(a, x) y = Cos(b) }"


def time_layers(path, inputs, backend="onnxruntime", **options):
    workload, times = BackendChoice(backend, backend, options).create().compile(read_model(path)), []
    with workload.timed(inputs, times.append) as twin:
        start = time.monotonic_ns()
        outputs = twin.run(inputs)
        end = time.monotonic_ns()
    assert_close(dict(outputs), own_engine(path, inputs))
    assert all(first.end_ns <= second.start_ns for first, second in pairwise(times))
    assert all(layer.start_ns <= layer.end_ns <= end for layer in times)
    assert sum(layer.end_ns - layer.start_ns for layer in times) <= end - start
    count = len(times)
    workload.run(inputs)
    assert len(times) == count
    return times


@pytest.mark.parametrize("backend", ["reference", "mock", "onnxruntime"])
def test_each_layer_is_timed_once_and_in_order_even_through_the_proxy(tmp_path, backend):
    path = onnx_file(tmp_path, CHAIN)
    plain = time_layers(path, {"x": floats(2, 8)}, backend)
    with inject(backend):
        proxied = time_layers(path, {"x": floats(2, 8)}, backend)
    for times in (plain, proxied):
        assert [(layer.name, layer.op) for layer in times] == [("a", "Sin"), ("b", "Add"), ("y", "Cos")]


def test_the_mocks_layers_share_its_wait(tmp_path):
    times = time_layers(onnx_file(tmp_path, CHAIN), {"x": floats(2, 8)}, "mock", layer_ms=30)
    assert all(layer.end_ns - layer.start_ns > 10e6 for layer in times)


def test_onnxruntime_names_fused_nodes_after_the_models_layers(tmp_path):
    text = """(float[1, 16, 8, 8] x, float[4, 8] v) => (float[1, 16, 8, 8] y, float[4, 8] z) {
        [conv] c = Conv<pads = [1, 1, 1, 1]>(x, w) [relu] y = Relu(c)
        [product] p = MatMul(v, m) [bias] z = Add(p, b) }"""
    path = onnx_file(tmp_path, text, w=floats(16, 16, 3, 3), m=floats(8, 8), b=floats(8))
    times = time_layers(path, {"x": floats(1, 16, 8, 8), "v": floats(4, 8)})
    named = {layer.name: layer.op for layer in times if not layer.op.startswith("Reorder")}
    # Only processors with a blocked layout have the first.
    assert named in ({"conv + relu": "Conv", "product": "Gemm"}, {"conv": "FusedConv", "product": "Gemm"})


def test_onnxruntime_counts_a_body_within_its_layer(tmp_path):
    text = """(float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] p) { s = Sin(x) p = Cos(s) },
        else_branch = e () => (float[2] q) { q = Neg(x) }> }"""
    times = time_layers(onnx_file(tmp_path, text), {"x": floats(2), "c": np.array(True)})
    assert [layer.op for layer in times] == ["If"]


def test_onnxruntime_keeps_odd_names(tmp_path):
    model, names = onnx_model(CHAIN), ['say "hi"', "back\\slash {0}", "two\nlines é"]
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    onnx.save(model, tmp_path / "odd.onnx")
    assert [layer.name for layer in time_layers(tmp_path / "odd.onnx", {"x": floats(2, 8)})] == names


def test_a_bad_input_is_still_the_callers_fault_and_leaves_no_file(tmp_path, monkeypatch):
    workload = BackendChoice("ort", "onnxruntime").create().compile(read_model(onnx_file(tmp_path, CHAIN)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    inputs = {"x": floats(2, 3)}
    with pytest.raises(InputError), workload.timed(inputs, print) as twin:
        twin.run(inputs)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_onnxruntime_names_every_convolution_of_a_published_model():
    path = corpus.path("st_mobilenet_v2_035_f32.onnx")
    graph = read_model(path)
    inputs = corpus.random_inputs("st_mobilenet_v2_035_f32.onnx", [graph.tensors[n] for n in graph.inputs], 0)
    named = [name for layer in time_layers(path, inputs) for name in layer.name.split(" + ")]
    assert all(named.count(layer.name) == 1 for layer in graph.layers if layer.op == "onnx.Conv")
