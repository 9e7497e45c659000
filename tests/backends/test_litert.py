"""Layers and requests that LiteRT, left to itself, crashes on or does not recover from."""

import numpy as np
import pytest

import dinfer
from dinfer.graph import Quantization, TensorInfo
from tests.support.models import floats, tflite_file, tflite_graph, tflite_layer


def int8(name, scale):
    return TensorInfo(name, np.dtype("int8"), (2,), Quantization((scale,), (0,)) if scale else None)


@pytest.mark.parametrize("op", ["ADD", "SUB"])
@pytest.mark.parametrize(("scale", "expected"), [(None, "not all quantized"), (1e-9, "scale is too small")])
def test_a_sum_that_litert_cannot_scale_is_refused(tmp_path, op, scale, expected):
    layers = [tflite_layer(op, "x x", "y", f"{op.title()}Options")]
    path = tflite_file(tmp_path, tflite_graph("x", "y", layers, {"x": int8("x", 1.0), "y": int8("y", scale)}))
    with pytest.raises(dinfer.Error, match=expected):
        dinfer.load(path, backends="litert")


def test_a_depthwise_convolution_with_no_bias_falls_back(tmp_path):
    options = {"stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
    layers = [tflite_layer("DEPTHWISE_CONV_2D", "x w", "y", "DepthwiseConv2DOptions", **options)]
    graph = tflite_graph("x", "y", layers, dict.fromkeys("xy", (1, 2, 2, 3)), w=floats(1, 1, 1, 3))
    with dinfer.load(tflite_file(tmp_path, graph)) as model:
        assert model.plan.partitions[0].backend == "reference"
        np.testing.assert_allclose(model.run({"x": floats(1, 2, 2, 3)})["y"], floats(1, 2, 2, 3) * floats(3))


@pytest.mark.parametrize(
    ("op", "inputs"), [("STRIDED_SLICE", "x c c"), ("TRANSPOSE", "x"), ("SELECT", "x x")]
)
def test_a_layer_with_too_few_operands_is_invalid(tmp_path, op, inputs):
    graph = tflite_graph("x", "y", [tflite_layer(op, inputs, "y")], {"x": (2,), "y": (2,)}, c=np.int32([1]))
    with pytest.raises(dinfer.Error, match="lacks a required input"):
        dinfer.load(tflite_file(tmp_path, graph))


def test_a_failed_request_does_not_spoil_the_next(tmp_path):
    layers = [
        tflite_layer("ADD", "x z", "s", "AddOptions"),
        tflite_layer("GATHER", "s i", "y", "GatherOptions"),
    ]
    tensors = dict.fromkeys("xzsy", (None,)) | {"i": TensorInfo("i", np.dtype("int32"), (None,))}
    with dinfer.load(
        tflite_file(tmp_path, tflite_graph("x z i", "y", layers, tensors)), backends="litert"
    ) as model:
        good = {"x": [1, 2, 3], "z": [10, 20, 30], "i": [2]}
        for wrong in ({"z": [1, 2]}, {"i": [3]}):
            with pytest.raises(dinfer.Error) as raised:
                model.run(good | wrong)
            assert raised.value.code == "INVALID_ARGUMENT"
            assert model.run(good)["y"].tolist() == [33]
        assert model.run(good | {"i": []})["y"].shape == (0,)


def test_a_comparison_of_plain_bytes_falls_back(tmp_path):
    tensors = {"x": int8("x", None), "y": TensorInfo("y", np.dtype(bool), (2,))}
    graph = tflite_graph("x", "y", [tflite_layer("LESS", "x c", "y")], tensors, c=np.int8([3, 3]))
    with dinfer.load(tflite_file(tmp_path, graph)) as model:
        assert model.run({"x": [2, 3]})["y"].tolist() == [True, False]
