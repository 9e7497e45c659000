"""Rules on generated shapes and options, against LiteRT's reference kernels."""

import numpy as np
import pytest

from tests.support import tosa
from tests.support.draw import NUMBERS, QUANTIZED_16, Draw
from tests.support.single_op import SingleOp, constant, random, result


def draws(dtype, count=12):
    return (Draw(np.random.default_rng(seed), dtype, powers_of_two=seed % 2) for seed in range(count))


@pytest.mark.parametrize("op", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_pooling(op, dtype):
    for draw in draws(dtype):
        x, window = draw.image(3), {"filter_height": draw.size(1, 4), "filter_width": draw.size(1, 4)}
        tosa.check_op(SingleOp(op, [x], x.alike(), "Pool2DOptions", **window, **draw.sliding()))


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_leaky_relu(dtype):
    for draw in draws(dtype, 6):
        alpha = draw.rng.choice([-0.5, 0, 0.01, 0.3, 1, 2.5])
        tosa.check_op(
            SingleOp("LEAKY_RELU", [draw.every_value()], draw.result(), "LeakyReluOptions", alpha=alpha)
        )


@pytest.mark.parametrize("target", QUANTIZED_16)
@pytest.mark.parametrize("dtype", NUMBERS)
def test_quantize(dtype, target):
    for draw, other in zip(draws(dtype, 4), draws(target, 4), strict=True):
        if (dtype, target) != ("int16", "uint8"):  # LiteRT has no such kernel
            tosa.check_op(SingleOp("QUANTIZE", [draw.every_value()], other.result()))


@pytest.mark.parametrize("dtype", ["float16", *QUANTIZED_16])
def test_dequantize(dtype):
    for place, draw in enumerate(draws(dtype, 4)):
        tosa.check_op(SingleOp("DEQUANTIZE", [draw.data((3, 5)).as_constant(place > 1)], result()))


@pytest.mark.parametrize("dtype", [*NUMBERS, "int32"])
def test_pad(dtype):
    for draw in draws(dtype, 6):
        x = draw.data(draw.rng.integers(1, 4, draw.size(1, 4)))
        margins = constant(draw.rng.integers(0, 3, (x.value.ndim, 2)))
        tosa.check_op(SingleOp("PAD", [x, margins], x.alike()), steps=0)
        value = random(draw.rng, (), dtype).value
        filling = type(x)(value, x.quantization, is_constant=bool(draw.size(0, 1)))
        tosa.check_op(SingleOp("PADV2", [x, margins, filling], x.alike()), steps=0)


@pytest.mark.parametrize("dtype", [*NUMBERS, "int32"])
def test_split(dtype):
    for draw in draws(dtype, 4):
        x, axis = draw.data((6, 12, 6)), constant(draw.size(-3, 2))
        parts = [x.alike()] * 3
        tosa.check_op(SingleOp("SPLIT", [axis, x], parts, "SplitOptions", num_splits=3), steps=0)
        sizes = constant(draw.rng.permutation([1, 2, -1]))
        tosa.check_op(SingleOp("SPLIT_V", [x, sizes, axis], parts, "SplitVOptions", num_splits=3), steps=0)
