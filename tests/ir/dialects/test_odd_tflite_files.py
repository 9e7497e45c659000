"""Files that converters should not write, but that LiteRT runs."""

import numpy as np
import pytest

import dinfer
from dinfer.ir.graph import Quantization, TensorInfo
from tests.support.engines import assert_close, own_engine
from tests.support.models import tflite_file, tflite_graph, tflite_layer

on_each_backend = pytest.mark.parametrize("backend", ["litert", "reference", "onnxruntime"])


def quantized(name, shape, scale, zero_point=0, dtype="uint8"):
    return TensorInfo(name, np.dtype(dtype), shape, Quantization((scale,), (zero_point,)))


def assert_as_on_litert(path, x, backend):
    with dinfer.load(path, backends=backend) as model:
        assert_close(model.run({"x": x}), own_engine(path, {"x": x}))


@on_each_backend
@pytest.mark.parametrize("weight_scale", [0.0, 0.125])
def test_weights_and_a_bias_with_the_scale_zero(tmp_path, weight_scale, backend):
    infos = [
        quantized("x", (1, 4), 0.125),
        quantized("w", (2, 4), weight_scale),
        quantized("b", (2,), 0.0, dtype="int32"),
        quantized("y", (1, 2), 1.0, 3),
    ]
    layer = tflite_layer("FULLY_CONNECTED", "x w b", "y", "FullyConnectedOptions")
    constants = {"w": np.full((2, 4), 8, np.uint8), "b": np.int32([0, 0])}
    graph = tflite_graph("x", "y", [layer], {info.name: info for info in infos}, **constants)
    assert_as_on_litert(tflite_file(tmp_path, graph), np.uint8([[8, 16, 24, 32]]), backend)


@on_each_backend
def test_plain_integers_with_the_scale_zero(tmp_path, backend):
    tensors = {"x": quantized("x", (2,), 0.0), "y": (2,)}
    graph = tflite_graph("x", "y", [tflite_layer("CAST", "x", "y")], tensors)
    assert_as_on_litert(tflite_file(tmp_path, graph), np.uint8([1, 200]), backend)


def test_a_term_with_the_scale_zero_is_refused_before_litert_aborts(tmp_path):
    tensors = {name: quantized(name, (2,), float(name != "w")) for name in "xwy"}
    graph = tflite_graph(
        "x", "y", [tflite_layer("ADD", "x w", "y", "AddOptions")], tensors, w=np.uint8([0, 0])
    )
    with pytest.raises(dinfer.Error, match="'w' has a scale that is not a positive number"):
        dinfer.load(tflite_file(tmp_path, graph))


@on_each_backend
@pytest.mark.parametrize(
    "layer",
    [
        tflite_layer("ADD", "x x", "y", "MulOptions", fused_activation_function=1),
        tflite_layer("RELU", "x", "y", "Conv2DOptions"),
    ],
    ids=lambda layer: layer.op_type,
)
def test_another_operators_options_are_ignored(tmp_path, layer, backend):
    graph = tflite_graph("x", "y", [layer], {"x": (2,), "y": (2,)})
    assert_as_on_litert(tflite_file(tmp_path, graph), np.float32([-1, 2]), backend)
