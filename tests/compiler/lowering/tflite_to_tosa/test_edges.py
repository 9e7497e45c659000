"""What drawn layers do not reach: extreme scales, long rows, odd weights, and refusals."""

from dataclasses import replace

import numpy as np
import pytest

from dinfer.errors import Error
from tests.support import tosa
from tests.support.draw import VALID, Draw, PackedOp
from tests.support.layer_generators import slice_by_lengths
from tests.support.single_op import SingleOp, Tensor, constant, quantization, random, result

HYBRID_SHARE = 0.024
PROBABILITIES = {"int8": result("int8", 2**-8, -128), "int16": result("int16", 2**-16, -32768)}
WINDOW = {"padding": VALID, "stride_h": 1, "stride_w": 1, "dilation_h_factor": 1, "dilation_w_factor": 1}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def softmax(data, stored):
    return SingleOp("SOFTMAX", [data], stored, "SoftmaxOptions", beta=1.0)


def test_quantized_layers_use_no_floats(rng):
    data, words = random(rng, (2, 9), "int8", 0.1, 3), random(rng, (2, 9), "int16", 0.001)
    for op in (
        softmax(data, PROBABILITIES["int8"]),
        softmax(words, result("int16", 2**-15)),
        SingleOp("LOG_SOFTMAX", [data], result("int8", 1 / 16, 127)),
        SingleOp("L2_NORMALIZATION", [data], result("int8", 1 / 128), "L2NormOptions"),
        SingleOp("TANH", [words], result("int16", 2**-15)),
        SingleOp("GELU", [data], data.alike(), "GeluOptions"),
    ):
        assert all(info.dtype.kind != "f" for info in tosa.lowered(op.graph).tensors.values())


@pytest.mark.parametrize("dtype", PROBABILITIES)
@pytest.mark.parametrize("scale", [1e-4, 0.06, 0.9, 40])
def test_softmax_of_bytes_at_any_scale(rng, dtype, scale):
    tosa.check_op(softmax(random(rng, (30, 17), "int8", scale), PROBABILITIES[dtype]))


@pytest.mark.parametrize("scale", [1e-3, 0.06, 0.0625, 0.124, 0.9])
def test_log_softmax_where_litert_gives_up_on_distant_values(rng, scale):
    data = random(rng, (60, 5), "int8", scale)
    tosa.check_op(SingleOp("LOG_SOFTMAX", [data], result("int8", 1 / 16, 127)))


def test_softmax_over_a_large_vocabulary(rng):
    data = random(rng, (2, 50_000), "int8", 0.15)
    data.value[:] = data.value // 2 - 40
    data.value[:, :3] = 127, 120, 110
    tosa.check_op(softmax(data, PROBABILITIES["int8"]))


def test_a_sum_of_exponentials_that_32_bits_cannot_hold():
    """LiteRT's wraps round, but every share is plainly less than half a step."""
    op = softmax(Tensor(np.zeros((1, 20_000), np.int8), quantization(0.1)), PROBABILITIES["int8"])
    assert (tosa.run(op.graph, op.feeds)[0] == -128).all()


@pytest.mark.parametrize("op", ["MUL", "QUANTIZE", "RELU", "FULLY_CONNECTED"])
def test_a_result_far_out_of_range_saturates(op):
    """A bare RESCALE would fail the run, and LiteRT's arithmetic wraps round."""
    data = Tensor(np.int8([[-128], [0], [127]]), quantization(1))
    factor = Tensor(np.int8([[127]]), quantization(1), is_constant=True)
    layer = SingleOp(op, [data, factor][: 1 + (op in ("MUL", "FULLY_CONNECTED"))], result("int8", 2**-24))
    assert tosa.run(layer.graph, layer.feeds)[0].ravel().tolist() == [0 if op == "RELU" else -128, 0, 127]


@pytest.mark.parametrize("op", ["ADD", "SUB", "MUL"])
def test_the_extremes_of_int16(op):
    ends = np.int16([-32768, -1, 32767])
    operands = [Tensor(ends[:, None], quantization(3e-4)), Tensor(ends, quantization(3e-4))]
    tosa.check_op(SingleOp(op, operands, result("int16", 4e-3)))


@pytest.mark.parametrize("op", ["EQUAL", "LESS"])
def test_comparing_values_with_large_scales(op):
    """LiteRT shifts by a negative count for these, so the real values judge."""
    left, right = np.arange(-128, 128, dtype=np.int8)[:, None], np.arange(-128, 128, dtype=np.int8)
    layer = SingleOp(op, [Tensor(left, quantization(300, 5)), Tensor(right, quantization(2))], result("bool"))
    expected = getattr(np, op.lower())((left.astype(int) - 5) * 300, right.astype(int) * 2)
    np.testing.assert_array_equal(tosa.run(layer.graph, layer.feeds)[0], expected)


@pytest.mark.parametrize("weights", ["int8", "uint8", "int4"])
@pytest.mark.parametrize("depth", [16, 400])
def test_float_data_with_integer_weights(rng, weights, depth):
    draw = Draw(rng, "float32", powers_of_two=False)
    (data, matrix, bias), stored = draw.weighted(draw.data((3, depth)), (24, depth), 0, weights, None, True)
    op = PackedOp("FULLY_CONNECTED", [data, matrix.as_constant(), bias], stored, "FullyConnectedOptions")
    tosa.check_op(op, share_of_peak=HYBRID_SHARE)


def test_a_hybrid_convolution_and_matrix_product(rng):
    draw = Draw(rng, "float32", powers_of_two=False)
    tensors = draw.weighted(draw.image(4), (5, 3, 3, 4), 0, "int8", None, per_channel=True)
    tosa.check_op(SingleOp("CONV_2D", *tensors, "Conv2DOptions", **WINDOW), share_of_peak=HYBRID_SHARE)
    operands = [draw.data((2, 3, 20)), draw.weights((20, 6), "int8").as_constant()]
    tosa.check_op(
        SingleOp("BATCH_MATMUL", operands, result(), "BatchMatMulOptions"), share_of_peak=HYBRID_SHARE
    )


def test_matrix_products_of_mixed_widths(rng):
    right = random(rng, (2, 7, 3), "int8", 0.01)
    for left, stored in (
        (random(rng, (2, 4, 7), "int8", 0.1), result("int32", 0.001)),
        (random(rng, (2, 4, 7), "int16", 1e-4), result("int16", 1e-3)),
    ):
        tosa.check_op(SingleOp("BATCH_MATMUL", [left, right], stored, "BatchMatMulOptions"))


def test_plain_uint8_is_padded_with_zero(rng):
    data = random(rng, (2, 3), "uint8")
    tosa.check_op(SingleOp("PAD", [data, constant([[1, 0], [0, 2]])], data.alike()))


@pytest.mark.parametrize("op", ["LOG", "RSQRT", "SQRT", "EXP", "LOGISTIC", "TANH", "ABS", "ELU"])
def test_floats_outside_the_usual_range(op):
    tosa.check_op(SingleOp(op, [Tensor(np.float32([-np.inf, -200, -1, 0, 1e-30, 200, np.inf]))], result()))


@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "bool"])
def test_casting_floats_that_do_not_fit(target):
    values = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 255.9, -0.9, 0])
    tosa.check_op(SingleOp("CAST", [Tensor(values)], result(target)))


@pytest.mark.parametrize(("size", "operator"), [((80, 128), "RESIZE"), ((2, 3), "GATHER")])
def test_nearest_pixels_are_gathered_beyond_the_limits_of_resize(rng, size, operator):
    data = random(rng, (1, 40, 64, 1))
    op = SingleOp("RESIZE_NEAREST_NEIGHBOR", [data, constant(size)], result(), "ResizeNearestNeighborOptions")
    assert operator in dict(tosa.operators(op.graph))
    tosa.check_op(op, share_of_peak=0)


@pytest.mark.parametrize("place", [[0, 3], [1, -1], [2, 0]])
def test_a_coordinate_out_of_range_fails_the_run(rng, place):
    op = SingleOp("GATHER_ND", [random(rng, (2, 3)), Tensor(np.int32([place]))], result())
    with pytest.raises(Error):
        tosa.run(op.graph, op.feeds)


def refused_layers():
    rng = np.random.default_rng(0)
    floats, data = random(rng, (1, 64, 4, 2)), random(rng, (2, 4), "int8", 0.1, 5)
    words, axis = random(rng, (2, 4), "int16", 1e-3), constant([0])
    off_centre = replace(words, quantization=quantization(1e-3, 9))
    many_words = random(rng, 70_000, "int16", 1e-3)
    return {
        "its shape is computed at run time": SingleOp("RESHAPE", [floats, Tensor(np.int32([-1]))], result()),
        "int64, which TOSA does not have": SingleOp("ARG_MAX", [floats, axis], result("int64")),
        "no rule lowers CUMSUM": SingleOp("CUMSUM", [floats, axis], result()),
        "by a reciprocal": SingleOp("FLOOR_DIV", [floats, floats], result()),
        "int16 with a zero point": SingleOp("ADD", [words, off_centre], words.alike()),
        "no table of TOSA's size": SingleOp("SQRT", [words], words.alike()),
        "too steep": SingleOp("LOG", [random(rng, 4, "int16", 0.1)], result("int16", 1e-4)),
        "could overflow 32 bits": SingleOp("SUM", [many_words, axis], words.alike()),
        "a product of int8": SingleOp("REDUCE_PROD", [data, axis], data.alike()),
        "has a zero point": SingleOp("NEG", [data], data.alike()),
        "steps of 1/256": softmax(data, data.alike()),
        "has no scale": SingleOp("MUL", [Tensor(data.value)] * 2, result("int8")),
        "not of one type": SingleOp("ADD", [data, random(rng, 4, "uint8", 0.1)], data.alike()),
        "takes no int16 weights": SingleOp("FULLY_CONNECTED", [words, words], words.alike()),
        "is not a clamp": SingleOp("ADD", [floats] * 2, result(), "AddOptions", fused_activation_function=4),
        "limits of TOSA's RESIZE": SingleOp("RESIZE_BILINEAR", [floats, constant([2, 2])], result()),
        "a side": SingleOp("RESIZE_NEAREST_NEIGHBOR", [floats, constant([2**30, 1])], result()),
        "no empty ones": SingleOp("SLICE", [data, constant([0, 0]), constant([0, 4])], data.alike()),
        "is not within": SingleOp("SLICE", [data, constant([1, 0]), constant([2, 4])], data.alike()),
    }


@pytest.mark.parametrize("reason", refused_layers())
def test_refusal(reason):
    assert reason in tosa.refusal(refused_layers()[reason].graph)


def test_a_slice_by_lengths_may_reach_the_back_from_a_negative_begin():
    tosa.check_op(slice_by_lengths(is_constant=True))
