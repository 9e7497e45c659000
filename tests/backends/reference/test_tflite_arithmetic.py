"""Kernels that compute, against LiteRT. Power-of-two scales make ties, which tell roundings apart."""

import itertools

import numpy as np
import pytest

from tests.support.single_op import SingleOp, Tensor, constant, random, result

SAME, VALID = 0, 1
ACTIVATIONS = [0, 1, 2, 3]
QUANTIZED = ["int8", "uint8"]
NUMBERS = ["float32", *QUANTIZED]


class Draw:
    """Random quantization for tensors of one type."""

    def __init__(self, rng, dtype, powers_of_two):
        self.rng, self.dtype, self.powers_of_two = rng, dtype, powers_of_two

    def scale(self, about, count=None):
        exponent = np.log2(about) + self.rng.uniform(-1, 1, count)
        return 2 ** (np.round(exponent) if self.powers_of_two else exponent)

    def zero(self):
        return self.rng.integers(-60, 60) + (128 if self.dtype == "uint8" else 0)

    def data(self, shape, about=0.03):
        return random(self.rng, shape, self.dtype, self.scale(about), self.zero())

    def result(self, about=0.05):
        return result(self.dtype, self.scale(about), self.zero())

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weighted(self, data, shape, axis, case):
        """Operands and a result for a layer with weights, varied by the number `case`."""
        channels = shape[axis]
        if self.dtype == "float32":
            weights, bias = random(self.rng, shape), random(self.rng, channels)
            return [data, weights.as_constant(case % 3 > 0), bias.as_constant()], result()
        per_channel = self.dtype == "int8" and case % 2 and channels > 1
        scale = self.scale(0.01, channels if per_channel else None)
        zero = self.zero() if self.dtype == "uint8" else 0
        weights = random(self.rng, shape, self.dtype, scale, zero, axis if per_channel else None)
        product = data.quantization.scales[0] * scale
        bias = random(self.rng, channels, "int32", product, 0, 0 if per_channel else None)
        spread = np.mean(product) * np.sqrt(np.prod(shape) / channels) * self.rng.choice([8, 100])
        return [data, weights.as_constant(case % 3 > 0), bias.as_constant()], self.result(spread)


@pytest.fixture(params=[False, True], ids=["any scale", "powers of two"])
def draw(request, rng, dtype):
    return Draw(rng, dtype, request.param)


def sliding(draw, case):
    return {
        "padding": draw.size(SAME, VALID),
        "stride_h": draw.size(1, 3),
        "stride_w": draw.size(1, 3),
        "fused_activation_function": ACTIVATIONS[case // 2 % 4],
    }


def dilated(draw, case):
    return sliding(draw, case) | {"dilation_h_factor": draw.size(1, 2), "dilation_w_factor": draw.size(1, 3)}


def image(draw, channels):
    return draw.data((draw.size(1, 2), draw.size(7, 12), draw.size(7, 12), channels))


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("groups", [1, 3])
def test_conv_2d(backend, draw, groups):
    for case in range(24):
        depth = draw.size(1, 4)
        shape = (groups * draw.size(1, 4), draw.size(1, 4), draw.size(1, 3), depth)
        tensors = draw.weighted(image(draw, groups * depth), shape, 0, case)
        SingleOp("CONV_2D", *tensors, "Conv2DOptions", **dilated(draw, case)).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_conv_2d(backend, draw, multiplier):
    for case in range(24):
        channels = draw.size(1, 5)
        shape = (1, draw.size(1, 4), draw.size(1, 3), channels * multiplier)
        tensors = draw.weighted(image(draw, channels), shape, 3, case)
        options = dilated(draw, case) | {"depth_multiplier": multiplier}
        SingleOp("DEPTHWISE_CONV_2D", *tensors, "DepthwiseConv2DOptions", **options).check(backend)


@pytest.mark.parametrize("dtype", ["int8"])
def test_a_bias_is_added_as_stored_whatever_its_scale(backend, draw, rng):
    (data, weights, _), output = draw.weighted(image(draw, 3), (4, 3, 3, 3), 0, 2)
    operands = [data, weights, random(rng, 4, "int32", 0.7).as_constant()]
    SingleOp("CONV_2D", operands, output, "Conv2DOptions", **dilated(draw, 0)).check(backend)


def test_sums_too_large_for_float32_stay_exact(backend, rng):
    data, weights = random(rng, (1, 1, 1, 4096), "int8", 1, -128), random(rng, (64, 1, 1, 4096), "int8", 1)
    data.value[:], weights.value[:] = data.value & 31 | 96, weights.value & 31 | 96
    sums = weights.value.reshape(64, -1).astype(np.int64) @ (data.value.reshape(-1).astype(np.int64) + 128)
    assert sums.min() > 2**26
    bias = Tensor((rng.integers(-99, 99, 64) - sums).astype(np.int32), weights.quantization, is_constant=True)
    operands, options = [data, weights.as_constant(), bias], {"padding": VALID, "stride_h": 1, "stride_w": 1}
    SingleOp("CONV_2D", operands, result("int8", 1), "Conv2DOptions", **options).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("keep", [False, True])
def test_fully_connected(backend, draw, keep):
    for case, (leading, has_bias) in enumerate(itertools.product([(), (40,), (5, 9)] * 4, [True, False])):
        depth = draw.size(1, 12)
        operands, output = draw.weighted(
            draw.data((*leading, depth)), (draw.size(1, 30), depth), 0, case // 2
        )
        options = {"keep_num_dims": keep, "fused_activation_function": draw.size(0, 3)}
        operands = operands if has_bias else [*operands[:2], None]
        SingleOp("FULLY_CONNECTED", operands, output, "FullyConnectedOptions", **options).check(backend)


SHAPE_PAIRS = [
    ((), ()),
    ((300,), ()),
    ((40, 1), (1, 50)),
    ((2, 9, 8, 7), (2, 9, 8, 7)),
    ((7,), (2, 9, 8, 7)),
    ((2, 1, 3, 1, 5), (4, 1, 6, 5)),
    ((0, 3), (1, 3)),
]


@pytest.mark.parametrize("dtype", [*NUMBERS, "int32", "int64"])
@pytest.mark.parametrize("op", ["ADD", "SUB", "MUL"])
def test_binary_arithmetic(backend, draw, op):
    for shapes, activation in itertools.product(SHAPE_PAIRS, ACTIVATIONS):
        tensors = [*map(draw.data, shapes), draw.result()]
        if draw.dtype not in QUANTIZED:
            tensors = [Tensor(tensor.value) for tensor in tensors]
        options = {"fused_activation_function": activation}
        SingleOp(op, tensors[:2], tensors[2], f"{op.title()}Options", **options).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("op", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_relu(backend, draw, op):
    for shape, about in itertools.product([(), (1000,), (2, 3, 4, 5, 6)], [0.005, 0.03, 0.2]):
        SingleOp(op, [draw.data(shape)], draw.result(about)).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_softmax(backend, draw):
    output = result(draw.dtype, 1 / 256, -128 if draw.dtype == "int8" else 0)
    shapes = [(1,), (500, 2), (60, 12), (2, 3, 4, 40), (3, 400)]
    for shape, about, beta in itertools.product(shapes, [0.004, 0.05, 0.3, 40], [1.0, 0.4]):
        SingleOp("SOFTMAX", [draw.data(shape, about)], output, "SoftmaxOptions", beta=beta).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("op", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pooling(backend, draw, op):
    for case in range(32):
        data = image(draw, draw.size(1, 4))
        options = sliding(draw, case) | {"filter_height": draw.size(1, 7), "filter_width": draw.size(1, 7)}
        SingleOp(op, [data], data.alike(), "Pool2DOptions", **options).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("keep", [False, True])
def test_mean(backend, draw, keep):
    cases = [
        ((2, 7, 7, 60), [1, 2]),
        ((2, 2, 4, 90), [2, 1]),
        ((200, 2), -1),
        ((30, 5, 6), [1, -2]),
        ((3, 4, 5), [0, 1, 2]),
        ((3, 40), []),
        ((2, 3, 2, 3, 9), [0, 3]),
    ]
    for (shape, axes), rescaled in itertools.product(cases, [False, True, True]):
        data = draw.data(shape)
        output = draw.result(0.02) if rescaled else data.alike()
        SingleOp("MEAN", [data, constant(axes)], output, "ReducerOptions", keep_dims=keep).check(backend)


@pytest.mark.parametrize("dtype", [*QUANTIZED, "int16"])
def test_quantize_and_dequantize(backend, draw, rng):
    per_channel = [((40, 5, 6), 1), ((3, 50), 0)] if draw.dtype in QUANTIZED else []
    for shape, axis in [((), None), ((900,), None), *per_channel]:
        scale = draw.scale(0.02, None if axis is None else shape[axis])
        stored = random(rng, shape, draw.dtype, scale, 0 if draw.dtype == "int16" else draw.zero(), axis)
        halves = Tensor(np.asarray(rng.integers(-900, 900, shape) * np.min(scale) / 2, np.float32))
        SingleOp("QUANTIZE", [halves], stored).check(backend)
        SingleOp("DEQUANTIZE", [stored], result()).check(backend)


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("other", [*QUANTIZED, "int16"])
def test_requantize(backend, draw, rng, other):
    for about in [0.002, 0.03, 0.03, 0.03, 0.2]:
        zero = {"int8": -7, "uint8": 120, "int16": 0}[other]
        SingleOp("QUANTIZE", [draw.data(900)], result(other, draw.scale(about), zero)).check(backend)
        if draw.dtype == "int8":
            wide = random(rng, 900, other, draw.scale(about / 50), zero)
            SingleOp("QUANTIZE", [wide], draw.result()).check(backend)


def test_dequantize_half_floats(backend, rng):
    SingleOp("DEQUANTIZE", [random(rng, (3, 4), "float16").as_constant()], result()).check(backend)


@pytest.mark.parametrize(("corners", "centers"), [(False, False), (True, False), (False, True)])
def test_resize_bilinear(backend, rng, corners, centers):
    options = {"align_corners": corners, "half_pixel_centers": centers}
    for old, new in itertools.product([(1, 1), (5, 8), (12, 3)], [(1, 1), (10, 16), (7, 2), (5, 31)]):
        operands = [random(rng, (2, *old, 3)), constant(new).as_constant(new[0] > 5)]
        SingleOp("RESIZE_BILINEAR", operands, result(), "ResizeBilinearOptions", **options).check(backend)
