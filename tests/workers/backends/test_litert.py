"""Layers and requests that LiteRT, left to itself, crashes on or does not recover from."""

from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.ir.graph import Quantization, TensorInfo
from tests.support.engines import assert_close
from tests.support.models import floats, tflite_file, tflite_graph, tflite_layer
from tests.support.single_op import SingleOp, Tensor, constant, quantization, random, result
from tests.workers.backends.reference.tflite.test_detection import detector

ALL_ENGINES = "litert,onnxruntime,openvino,reference"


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


def ones(dtype, scale=None):
    return Tensor(np.ones((2, 2), dtype), quantization(scale))


@pytest.mark.parametrize(
    ("op", "operands", "output", "expected"),
    [
        *(
            (op, [ones("int16")], result("int16"), "only if it is quantized")
            for op in ("LOG", "RSQRT", "SQRT")
        ),
        ("SUB", [ones("int16")] * 2, result("int16"), "not all quantized"),
        ("SQUARED_DIFFERENCE", [ones("int8")] * 2, result("int8"), "only if it is quantized"),
        ("SQUARED_DIFFERENCE", [ones("int8", 0.5)] * 2, result("int8"), "only if it is quantized"),
        ("SOFTMAX", [ones("uint8")], result("uint8", 2**-8), "only if it is quantized"),
        ("BATCH_MATMUL", [ones("int8", 0.5)] * 2, result("int16", 0.5), "int32 values into its int16 result"),
    ],
)
def test_types_that_crash_litert_are_refused(tmp_path, op, operands, output, expected):
    with pytest.raises(dinfer.Error, match=expected):
        dinfer.load(tflite_file(tmp_path, SingleOp(op, operands, output).graph), backends="litert")


def test_a_sum_of_plain_int16_stays_on_litert(tmp_path):
    op = SingleOp("ADD", [ones("int16")] * 2, result("int16", shape=(2, 2)), "AddOptions")
    with dinfer.load(tflite_file(tmp_path, op.graph), backends="litert") as model:
        assert model.run(op.feeds)["out0"].tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("bias", [[], [None]])
def test_a_product_from_uint8_to_int16_with_no_bias_falls_back(tmp_path, bias):
    operands = [ones("uint8", 0.5), ones("uint8", 0.5).as_constant(), *bias]
    op = SingleOp("FULLY_CONNECTED", operands, result("int16", 0.125, shape=(2, 2)), "FullyConnectedOptions")
    with dinfer.load(tflite_file(tmp_path, op.graph)) as model:
        assert model.plan.partitions[0].backend == "reference"
        assert model.run(op.feeds)["out0"].tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("op", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
@pytest.mark.parametrize("missing", [0, *range(2, 9), *range(12, 16), 18, 19])
def test_an_lstm_that_lacks_a_weight_a_bias_or_a_state_is_invalid(tmp_path, op, missing):
    matrix, bias = constant(np.eye(2), "float32"), constant([1, 1], "float32")
    operands = [ones("float32"), *[matrix] * 8, *[None] * 3, *[bias] * 4, None, None]
    operands += [ones("float32").as_variable()] * 2
    operands[missing] = None
    with pytest.raises(dinfer.Error, match="lacks a required input"):
        dinfer.load(tflite_file(tmp_path, SingleOp(op, operands, result()).graph))


@pytest.mark.parametrize("missing", [13, 30, 38, 40, 44])
def test_a_bidirectional_lstm_that_lacks_an_operand_is_invalid(tmp_path, missing):
    operands = [None if place == missing else ones("float32") for place in range(48)]
    graph = SingleOp("BIDIRECTIONAL_SEQUENCE_LSTM", operands, [result()] * 2).graph
    with pytest.raises(dinfer.Error, match="lacks a required input"):
        dinfer.load(tflite_file(tmp_path, graph))


def on_default_backends(folder, op):
    with dinfer.load(tflite_file(folder, op.graph)) as model:
        return model.run(op.feeds)["out0"]


@pytest.mark.parametrize(
    ("op", "dtype", "scales", "expected"),
    [
        ("NOT_EQUAL", "int16", (None, None), [True, False, True]),
        ("LESS", "int8", (0.5, 3), [True, True, False]),
        ("EQUAL", "uint8", (1, 1), [False, True, False]),
    ],
)
def test_comparisons_that_litert_gets_wrong_fall_back(tmp_path, op, dtype, scales, expected):
    rows = np.array([[1, 33, 20], [2, 33, 1]], dtype)
    operands = [Tensor(row, quantization(scale)) for row, scale in zip(rows, scales, strict=True)]
    assert on_default_backends(tmp_path, SingleOp(op, operands, result("bool", shape=3))).tolist() == expected


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "float64", "int16", "uint16"])
def test_a_diagonal_of_any_width(tmp_path, dtype):
    op = SingleOp("MATRIX_DIAG", [Tensor(np.ones(2, dtype))], result(dtype, shape=(2, 2)))
    assert on_default_backends(tmp_path, op).tolist() == [[1, 0], [0, 1]]


def test_a_hybrid_bidirectional_rnn_with_time_first_falls_back(tmp_path):
    eye = Tensor(np.eye(2, dtype=np.int8), quantization(1), is_constant=True)
    direction = [eye, eye, constant([0, 0], "float32"), ones("float32").as_variable()]
    op = SingleOp(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [Tensor(np.ones((3, 2, 2), np.float32)), *direction, *direction, None, None, None],
        result(shape=(3, 2, 4)),
        "BidirectionalSequenceRNNOptions",
        time_major=True,
        merge_outputs=True,
    )
    running_sums = [[[1, 1, 3, 3]] * 2, [[2, 2, 2, 2]] * 2, [[3, 3, 1, 1]] * 2]
    np.testing.assert_allclose(on_default_backends(tmp_path, op), running_sums, rtol=1e-6)


def test_a_bidirectional_lstm_that_merges_a_batch_treats_its_rows_alike(tmp_path):
    matrix, bias = constant(np.eye(2), "float32"), constant([1, 1], "float32")
    direction = [*[matrix] * 8, *[None] * 3, *[bias] * 4, None, None]
    states = [ones("float32").as_variable()] * 4
    op = SingleOp(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [Tensor(np.ones((2, 3, 2), np.float32)), *direction, *direction, *states, *[None] * 9],
        result(shape=(2, 3, 4)),
        "BidirectionalSequenceLSTMOptions",
        time_major=False,
        merge_outputs=True,
    )
    first, second = on_default_backends(tmp_path, op)
    np.testing.assert_allclose(first, second, rtol=1e-6)
    np.testing.assert_allclose(first[:, :2], first[::-1, 2:], rtol=1e-6)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize(
    "types", [("int8", "int8"), ("int16", "int8"), ("int16", "int16"), ("float32", "int8")]
)
def test_a_matrix_product_with_a_scale_for_each_channel(tmp_path, types, adj_y, is_constant):
    dtype, scale = types[0], None if types[0] == "float32" else 0.5
    weights = np.array([[1, -2], [3, 4]], types[1])
    stored = Tensor(weights.T.copy() if adj_y else weights, quantization([0.5, 0.25], axis=int(not adj_y)))
    operands = [Tensor(np.array([[-127, 21]], dtype), quantization(scale)), stored.as_constant(is_constant)]
    op = SingleOp(
        "BATCH_MATMUL", operands, result(dtype, scale, shape=(1, 2)), "BatchMatMulOptions", adj_y=adj_y
    )
    np.testing.assert_allclose(on_default_backends(tmp_path, op), [[-32, 84.5]], atol=0.5)


def by_channel(shape, axis, zero=0, dtype="int8"):
    return Tensor(np.ones(shape, dtype), quantization([0.5, 0.25], zero, axis))


def convolution(op, weights, dtype="int8"):
    image, table = (1, 2, 2, 2), "Conv2DOptions" if op == "CONV_2D" else "DepthwiseConv2DOptions"
    bias = Tensor(np.zeros(2, "int64" if dtype == "int16" else "int32"), quantization(0.25), is_constant=True)
    operands = [Tensor(np.ones(image, dtype), quantization(0.5)), weights, bias]
    return SingleOp(op, operands, result(dtype, 0.5, shape=image), table, padding=0, stride_w=1, stride_h=1)


INT8, INT16, CHANNELS = ones("int8", 0.5), ones("int16", 0.5), by_channel((2, 2), 1)
UNFOLLOWED = {
    "activation": SingleOp("RELU", [CHANNELS], INT8),
    "result": SingleOp("ADD", [INT8, INT8], CHANNELS, "AddOptions"),
    "comparison": SingleOp("LESS", [INT8, CHANNELS], ones("bool")),
    "requantized": SingleOp("QUANTIZE", [CHANNELS], INT8),
    "gathered channels": SingleOp("GATHER", [CHANNELS, constant([1, 1])], CHANNELS, "GatherOptions", axis=1),
    "left factor": SingleOp("BATCH_MATMUL", [CHANNELS, INT8], INT8, "BatchMatMulOptions"),
    "summed axis": SingleOp("BATCH_MATMUL", [INT8, by_channel((2, 2), 0)], INT8, "BatchMatMulOptions"),
    "input channels": convolution("CONV_2D", by_channel((2, 1, 1, 2), 3)),
}
MISREAD = {
    "weights' zero point": convolution(
        "DEPTHWISE_CONV_2D", by_channel((1, 1, 1, 2), 3, zero=5).as_constant()
    ),
    "int16 weights": convolution("CONV_2D", by_channel((2, 1, 1, 2), 0, dtype="int16"), "int16"),
    "int16 slopes": SingleOp("PRELU", [INT16, INT16], INT16),
    "int16 parts": SingleOp("CONCATENATION", [INT16], ones("int16", 0.25), "ConcatenationOptions"),
    "int16 order": SingleOp("LESS", [INT16, ones("int16", 0.25)], ones("bool")),
}


@pytest.mark.parametrize("case", UNFOLLOWED | MISREAD)
def test_quantization_that_no_kernel_follows_is_an_error(tmp_path, case):
    backends, expected = (None, "LiteRT") if case in MISREAD else (ALL_ENGINES, "a scale for each index")
    with pytest.raises(dinfer.Error, match=f"(?s)Failed to assign.*{expected}"):
        dinfer.load(tflite_file(tmp_path, (UNFOLLOWED | MISREAD)[case].graph), backends=backends)


def test_weights_with_a_scale_for_each_channel_may_be_transposed(tmp_path):
    weights = replace(CHANNELS, value=np.int8([[1, 2], [3, 4]]))
    op = SingleOp("TRANSPOSE", [weights, constant([1, 0])], by_channel((2, 2), 0))
    assert on_default_backends(tmp_path, op).tolist() == [[1, 3], [2, 4]]


def test_a_hybrid_depthwise_convolution_with_one_scale(tmp_path):
    weights = Tensor(np.full((1, 1, 1, 8), 4, np.int8), quantization(0.5), is_constant=True)
    operands = [Tensor(np.ones((1, 2, 2, 8), np.float32)), weights, constant([0] * 8, "float32")]
    options = {"padding": 0, "stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
    op = SingleOp(
        "DEPTHWISE_CONV_2D", operands, result(shape=(1, 2, 2, 8)), "DepthwiseConv2DOptions", **options
    )
    np.testing.assert_allclose(on_default_backends(tmp_path, op), np.full((1, 2, 2, 8), 2), rtol=1e-6)


@pytest.mark.parametrize("op", ["RNN", "FULLY_CONNECTED"])
def test_a_hybrid_weight_of_minus_128(tmp_path, op):
    """Those of the RNN are too large for a support query to carry."""
    data, weights = (
        -np.ones((2, 2048), np.float32),
        Tensor(np.full((4, 2048), -128, np.int8), quantization(2**-7)),
    )
    operands = [Tensor(data), weights, None]
    if op == "RNN":
        recurrent = Tensor(np.zeros((4, 4), np.int8), quantization(1), is_constant=True)
        state = random(np.random.default_rng(0), (2, 4)).as_variable()
        operands[1:] = [weights.as_constant(), recurrent, constant([0] * 4, "float32"), state]
    table, options = (
        "RNNOptions" if op == "RNN" else "FullyConnectedOptions",
        {"fused_activation_function": 0},
    )
    layer = SingleOp(op, operands, result(shape=(2, 4)), table, **options)
    np.testing.assert_allclose(on_default_backends(tmp_path, layer), np.full((2, 4), 2048), rtol=1e-6)


def test_a_quantized_quotient_that_is_next_to_nothing(tmp_path):
    operands = [Tensor(np.uint8(row), quantization(0.03)) for row in ([0, 1, 2, 100], [99, 99, 99, 2])]
    op = SingleOp("DIV", operands, result("uint8", 5, shape=4), "DivOptions")
    assert on_default_backends(tmp_path, op).tolist() == [0, 0, 0, 10]


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("is_read_on", [False, True])
def test_a_detectors_unused_places_hold_nothing_of_the_last_request(tmp_path, classes, is_read_on):
    options = {"max_detections": 50, "nms_score_threshold": 0.98, "max_classes_per_detection": classes}
    op = detector(np.random.default_rng(0), **options)
    shapes = {
        "out0": (1, 50 * classes, 4),
        "out1": (1, 50 * classes),
        "out2": (1, 50 * classes),
        "out3": (1,),
    }
    infos = {n: TensorInfo(n, np.dtype("float32"), s) for n, s in (shapes | {"y": shapes["out2"]}).items()}
    graph = replace(
        op.graph, tensors=op.graph.tensors | infos, outputs=("out0", "y" if is_read_on else "out2")
    )
    path = tflite_file(
        tmp_path, graph.with_layers([*graph.layers, tflite_layer("ABS", "out2", "y")][: 1 + is_read_on])
    )
    with dinfer.load(path) as model, dinfer.load(path, backends="reference") as judge:
        assert model.plan.partitions[0].backend == ("reference" if is_read_on else "litert")
        model.run(op.feeds | {"in1": op.feeds["in1"] + 1})
        assert_close(model.run(op.feeds), list(judge.run(op.feeds).values()))
