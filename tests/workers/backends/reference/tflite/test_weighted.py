"""Convolutions and matrix products, against LiteRT."""

import itertools
import struct

import numpy as np
import pytest

from tests.support.draw import SAME, TYPE_CODES, VALID, Draw, PackedOp, both_results
from tests.support.engines import assert_close
from tests.support.single_op import SingleOp, Tensor, constant, random, result


def kinds(*names):
    """Each names the types of the activations, the weights and the bias."""
    return pytest.mark.parametrize(("dtype", "weights", "bias"), [name.split() for name in names])


COMMON = (
    "float32 float32 float32",
    "float32 int8 float32",
    "uint8 uint8 int32",
    "int8 int8 int32",
    "int16 int8 int64",
)
FOUR_BITS = ("int8 int4 int32", "int16 int4 int64")


def bias_option(dtype, bias):
    return {"quantized_bias_type": TYPE_CODES[bias]} if dtype == "int16" else {}


@kinds(
    *COMMON,
    *FOUR_BITS,
    "int16 int8 int32",
    "float32 int4 float32",
    "float32 uint8 float32",
)
def test_conv_2d(backend, draw, weights, bias):
    for groups, per_channel in itertools.product([1, 1, 3] * 4, [False, True]):
        if draw.dtype == "float32" != weights and groups > 1 and (weights == "uint8" or not per_channel):
            continue  # LiteRT has no such hybrid kernel
        depth = draw.size(1, 4)
        shape = (groups * draw.size(1, 4), draw.size(1, 4), draw.size(1, 3), depth)
        tensors = draw.weighted(draw.image(groups * depth), shape, 0, weights, bias, per_channel)
        options = draw.sliding(dilated=True) | bias_option(draw.dtype, bias)
        PackedOp("CONV_2D", *tensors, "Conv2DOptions", **options).check(backend)


@kinds(*COMMON, "int8 int4 int32")
def test_depthwise_conv_2d(backend, draw, weights, bias):
    for multiplier, per_channel in itertools.product([1, 2] * 5, [False, True]):
        channels = draw.size(1, 5)
        shape = (1, draw.size(1, 4), draw.size(1, 3), channels * multiplier)
        per_channel |= draw.dtype == "float32"  # LiteRT's hybrid kernel reads a scale for each channel
        tensors = draw.weighted(draw.image(channels), shape, 3, weights, bias, per_channel)
        options = draw.sliding(dilated=True) | {"depth_multiplier": multiplier}
        PackedOp("DEPTHWISE_CONV_2D", *tensors, "DepthwiseConv2DOptions", **options).check(backend)


def transposed_lengths(draw, image, window, options, axes):
    """Any of the sizes that the forward convolution would turn into the image's."""
    for length, taps, axis in zip(image.value.shape[1:-1], window, axes, strict=True):
        stride, span = options[f"stride_{axis}"], (taps - 1) * options.get(f"dilation_{axis}_factor", 1) + 1
        yield (length - 1) * stride + (1 if options["padding"] == SAME else span) + draw.size(0, stride - 1)


@kinds(*COMMON, "int16 int8 int32")
def test_transpose_conv(backend, draw, weights, bias):
    for has_bias, per_channel in itertools.product([True, False] * 5, [False, True]):
        shape = (draw.size(1, 4), draw.size(1, 5), draw.size(1, 4), draw.size(1, 4))
        per_channel |= draw.dtype == "float32"
        (image, *rest), output = draw.weighted(draw.image(shape[3]), shape, 0, weights, bias, per_channel)
        options = draw.sliding() | bias_option(draw.dtype, bias)
        lengths = transposed_lengths(draw, image, shape[1:3], options, "hw")
        size = constant([len(image.value), *lengths, shape[0]]).as_constant(draw.size(0, 1))
        operands = [size, rest[0], image, *rest[1 : 1 + has_bias]]
        SingleOp("TRANSPOSE_CONV", operands, output, "TransposeConvOptions", **options).check(backend)


@pytest.mark.parametrize("dtype", ["float32"])
def test_conv_3d_and_its_transpose(backend, draw):
    for has_bias in [True, False] * 6:
        window, depth, count = [draw.size(1, 3) for _ in "dhw"], draw.size(1, 3), draw.size(1, 4)
        volume, options = draw.data((2, 5, 6, 7, depth)), draw.sliding("dhw", dilated=True)
        bias = [draw.data(count)] * has_bias
        operands = [volume, draw.data((*window, depth, count)).as_constant(has_bias), *bias]
        SingleOp("CONV_3D", operands, result(), "Conv3DOptions", **options).check(backend)
        size = constant([2, *transposed_lengths(draw, volume, window, options, "dhw"), count])
        operands = [size, draw.data((*window, count, depth)).as_constant(has_bias), volume, *bias]
        SingleOp("CONV_3D_TRANSPOSE", operands, result(), "Conv3DOptions", **options).check(backend)


@pytest.mark.parametrize("dtype", ["float32"])
def test_mediapipe_transpose_conv(backend, draw, tmp_path):
    """Only XNNPACK has a kernel for it."""
    for _ in range(12):
        shape, options = (draw.size(1, 4), draw.size(3, 5), draw.size(3, 4), 3), draw.sliding()
        image = draw.image(3)
        size = (len(image.value), *transposed_lengths(draw, image, shape[1:3], options, "hw"), shape[0])
        op = SingleOp(
            "CUSTOM:Convolution2DTransposeBias",
            [image, draw.data(shape).as_constant(), draw.data(shape[0]).as_constant()],
            result(shape=size),
            custom_options=struct.pack(
                "<3i", options["padding"] + 1, options["stride_w"], options["stride_h"]
            ),
        )
        assert_close(*both_results(backend, op, tmp_path, reference_kernels=False), share_of_peak=1e-5)


@pytest.mark.parametrize("dtype", ["int8"])
def test_a_bias_is_added_as_stored_whatever_its_scale(backend, draw, rng):
    (data, weights, _), output = draw.weighted(draw.image(3), (4, 3, 3, 3), 0, "int8", "int32", False)
    operands = [data, weights, random(rng, 4, "int32", 0.7).as_constant()]
    SingleOp("CONV_2D", operands, output, "Conv2DOptions", **draw.sliding()).check(backend)


def test_sums_too_large_for_float32_stay_exact(backend, rng):
    data, weights = random(rng, (1, 1, 1, 4096), "int8", 1, -128), random(rng, (64, 1, 1, 4096), "int8", 1)
    data.value[:], weights.value[:] = data.value & 31 | 96, weights.value & 31 | 96
    sums = weights.value.reshape(64, -1).astype(np.int64) @ (data.value.reshape(-1).astype(np.int64) + 128)
    assert sums.min() > 2**26
    bias = Tensor((rng.integers(-99, 99, 64) - sums).astype(np.int32), weights.quantization, is_constant=True)
    operands, options = [data, weights.as_constant(), bias], {"padding": VALID, "stride_h": 1, "stride_w": 1}
    SingleOp("CONV_2D", operands, result("int8", 1), "Conv2DOptions", **options).check(backend)


@kinds(
    *COMMON,
    *FOUR_BITS,
    *("int16 int8 int32", "int16 int16 int64", "int8 int2 int32", "int16 int2 int64"),
    *("float32 int4 float32", "float32 int2 float32", "float32 uint8 float32"),
)
def test_fully_connected(backend, draw, weights, bias):
    for leading, has_bias, per_channel in itertools.product([(), (40,), (5, 9)] * 2, *[[True, False]] * 2):
        depth = draw.size(1, 40)
        data, shape = draw.data((*leading, depth)), (draw.size(1, 30), depth)
        operands, output = draw.weighted(data, shape, 0, weights, bias, per_channel)
        options = bias_option(draw.dtype, bias) | {
            "keep_num_dims": draw.size(0, 1),
            "asymmetric_quantize_inputs": draw.size(0, 1),
            "fused_activation_function": draw.size(0, 3),
        }
        operands = operands if has_bias else [*operands[:2], None]
        PackedOp("FULLY_CONNECTED", operands, output, "FullyConnectedOptions", **options).check(backend)


@pytest.mark.parametrize(("dtype", "output"), [("uint8", "int16"), ("int8", "int8")])
def test_fully_connected_with_a_zero_point_in_its_weights(backend, draw, output):
    operands = [draw.data((300, 20)), draw.data((300, 20), 0.01), constant(np.arange(300))]
    output = result(output, draw.scale(0.2))
    SingleOp("FULLY_CONNECTED", operands, output, "FullyConnectedOptions").check(backend)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_rows_of_zeros_or_of_one_sign_with_ties(backend, rng, asymmetric):
    rows = Tensor(rng.integers(1, 7, (3, 20)).astype(np.float32) * np.float32([[0], [1], [-1]]))
    operands = [rows, Draw(rng, "float32", False).weights((7, 20), "int8").as_constant(), None]
    options = {"asymmetric_quantize_inputs": asymmetric}
    SingleOp("FULLY_CONNECTED", operands, result(), "FullyConnectedOptions", **options).check(backend)


@pytest.mark.parametrize(
    ("dtype", "right"),
    [("float32", "float32"), ("float32", "int8"), ("int8", "int8"), ("int16", "int16"), ("int16", "int8")],
)
def test_batch_matmul(backend, draw, right):
    batches = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 1, 3), (1, 2, 3))]
    if draw.dtype == "float32" != right:
        batches.pop()  # LiteRT's hybrid kernel mixes up the scales of so many rows
    for (first, second), adj_x, adj_y in itertools.product(batches, *[[False, True]] * 2):
        rows, depth, columns = (draw.size(1, 20) for _ in range(3))
        left = draw.data((*first, *((depth, rows) if adj_x else (rows, depth))))
        shape = (*second, *((columns, depth) if adj_y else (depth, columns)))
        axis = len(shape) - 1 - adj_y if draw.dtype == "float32" and draw.size(0, 1) else None
        factor = draw.data(shape, 0.01) if right == draw.dtype else draw.weights(shape, right, axis)
        options = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": draw.size(0, 1)}
        operands = [left, factor.as_constant(draw.size(0, 1))]
        SingleOp("BATCH_MATMUL", operands, draw.result(0.1), "BatchMatMulOptions", **options).check(backend)


def test_hybrid_batch_matmul_with_many_batch_axes(backend, rng):
    left, right = random(rng, (2, 1, 3, 4, 30)), random(rng, (2, 3, 30, 5), "int8", 0.5)
    op = SingleOp("BATCH_MATMUL", [left, right], result())
    expected = [left.value @ right.value.astype(np.float32) / 2]
    assert_close(backend.compile(op.graph).run(op.feeds), expected, share_of_peak=0.024)


def test_batch_matmul_to_int32(backend, rng):
    operands = [random(rng, (2, 5, 2000), "int8", 0.1), random(rng, (2000, 3), "int8", 0.1)]
    SingleOp("BATCH_MATMUL", operands, result("int32", 0.01), "BatchMatMulOptions").check(backend)
