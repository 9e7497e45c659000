"""Layers and requests that LiteRT, left to itself, crashes on or does not recover from."""

import numpy as np
import pytest

import dinfer
from dinfer.graph import Quantization, TensorInfo
from tests.support.models import floats, tflite_file, tflite_graph, tflite_layer
from tests.support.single_op import SingleOp, Tensor, constant, quantization, result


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
