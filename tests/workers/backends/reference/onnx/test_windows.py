"""Convolution and pooling against onnxruntime."""

import itertools

import numpy as np
import pytest

from tests.workers.backends.reference.onnx.models import random_window, single

GROUPINGS = [(1, 3, 4), (3, 2, 6), (4, 1, 4), (2, 1, 6)]  # groups, the depth of each, filters
BYTE_PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])


@every_rank
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_conv(check_op, floats, rng, rank, dtype):
    for (groups, depth, count), has_bias, variables in itertools.product(GROUPINGS, [0, 1], [1, 3]):
        size = rng.integers(1, 4, rank).tolist()
        operands = [
            floats(2, groups * depth, *rng.integers(5, 9, rank)),
            floats(count, depth, *size),
            floats(count),
        ]
        operands = [operand.astype(dtype) for operand in operands[: 2 + has_bias]]
        check_op("Conv", operands, variables=variables, group=groups, **random_window(rng, size))


@every_rank
@pytest.mark.parametrize("opset", [10, 11])
def test_conv_transpose(check_op, floats, rng, rank, opset):
    for (groups, depth, count), has_bias in itertools.product(GROUPINGS * 3, [0, 1]):
        size, lengths = rng.integers(1, 4, rank).tolist(), rng.integers(4, 7, rank)
        window = random_window(rng, size)
        if rng.random() < 0.3 and window["auto_pad"] in ("NOTSET", "VALID"):
            window["output_padding"] = rng.integers(0, window["strides"]).tolist()
        elif rng.random() < 0.5 and "pads" in window:
            del window["pads"]
            full = (lengths - 1) * window["strides"] + (np.array(size) - 1) * window["dilations"] + 1
            window["output_shape"] = (full + rng.integers(1 - np.array(size), window["strides"])).tolist()
        operands = [
            floats(2, groups * depth, *lengths),
            floats(groups * depth, count // groups, *size),
            floats(count),
        ]
        check_op("ConvTranspose", operands[: 2 + has_bias], opset, group=groups, **window)


@every_rank
@pytest.mark.parametrize(("image_type", "weights_type"), BYTE_PAIRS)
def test_integer_convolutions(check_op, integers, scales, rng, rank, image_type, weights_type):
    for (groups, depth, count), per_channel, variables in itertools.product(GROUPINGS, [0, 1], [1, 4]):
        size = rng.integers(1, 4, rank).tolist()
        image = integers(image_type, 2, groups * depth, *rng.integers(5, 9, rank))
        weights, zero = integers(weights_type, count, depth, *size), integers(image_type)
        weights_zero = integers(weights_type) if weights_type == np.uint8 else np.int8(0)
        options = {"variables": variables, "group": groups, **random_window(rng, size)}
        check_op("ConvInteger", [image, weights, zero, weights_zero][: 2 + 2 * per_channel], **options)
        weights_scale, bias = scales(0.01, *[count] * per_channel), integers(np.int16, count).astype(np.int32)
        operands = [image, scales(0.1), zero, weights, weights_scale, weights_zero, scales(0.5), zero, bias]
        check_op("QLinearConv", operands[: 8 + per_channel], **options)


def test_integer_sums_beyond_float32_are_exact(run):
    image, weights = np.full((1, 4099, 1), 255, np.uint8), np.full((1, 4099, 1), 253, np.uint8)
    assert run(*single("ConvInteger", [image, weights]))[0].item() == 4099 * 255 * 253
    assert run(*single("MatMulInteger", [image[..., 0], weights[0]]))[0].item() == 4099 * 255 * 253


@every_rank
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint8])
def test_max_pool(check_op, floats, rng, rank, dtype):
    for ceil_mode, outputs, order in itertools.product([0, 1] * 2, [1, 2], [0, 1]):
        data, size = abs(floats(2, 3, *rng.integers(5, 9, rank)) * 20) + 1, rng.integers(2, 4, rank).tolist()
        options = {"kernel_shape": size, "storage_order": order, **random_window(rng, size)}
        check_op("MaxPool", [data.astype(dtype)], outputs=outputs, ceil_mode=ceil_mode, **options)


@every_rank
@pytest.mark.parametrize("opset", [11, 19, 22])
def test_average_and_lp_pool(check_op, floats, rng, rank, opset):
    for ceil_mode, counts_padding in itertools.product([0, 1] * 4, [0, 1]):
        data, size = floats(2, 3, *rng.integers(5, 9, rank)), rng.integers(2, 4, rank).tolist()
        options = {"kernel_shape": size, **random_window(rng, size, dilated=opset >= 19)}
        check_op(
            "AveragePool", [data], opset, ceil_mode=ceil_mode, count_include_pad=counts_padding, **options
        )
        if opset < 22:
            check_op(
                "LpPool",
                [data],
                opset,
                p=2 + counts_padding,
                **options,
                **({"ceil_mode": ceil_mode} if opset >= 18 else {}),
            )


@every_rank
@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(check_op, floats, rank, op):
    check_op(op, [floats(2, 3, *[4] * rank)])


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_max_roi_pool(check_op, floats, rng, scale):
    corners = np.sort(rng.uniform(-3, 22, (20, 2, 2)), 1).reshape(20, 4)
    regions = np.column_stack([rng.integers(0, 2, 20), corners]).astype(np.float32)
    check_op("MaxRoiPool", [floats(2, 3, 12, 14), regions], pooled_shape=[2, 3], spatial_scale=scale)


@every_rank
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_average_pools(check_op, integers, scales, rng, rank, dtype):
    for channels_last, counts_padding, ceil_mode in itertools.product([0, 1] * 3, [0, 1], [0, 1]):
        data, size = integers(dtype, 2, *rng.integers(5, 9, rank + 1)), rng.integers(2, 4, rank).tolist()
        operands = [data, scales(0.1), integers(dtype), scales(0.2), integers(dtype)]
        check_op("com.microsoft:QLinearGlobalAveragePool", operands, channels_last=channels_last)
        options = {
            "count_include_pad": counts_padding,
            "ceil_mode": ceil_mode,
            **random_window(rng, size, dilated=False),
        }
        check_op(
            "com.microsoft:QLinearAveragePool",
            operands,
            kernel_shape=size,
            channels_last=channels_last,
            **options,
        )
