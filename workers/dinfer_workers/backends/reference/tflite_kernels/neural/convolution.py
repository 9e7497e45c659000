"""Convolutions, and their transposes."""

import struct
from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.products import Filters, TransposedFilters
from dinfer_workers.backends.reference.arithmetic.windows import Sliding
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common import operands, weighted
from dinfer_workers.backends.reference.tflite_kernels.common.operands import FLOAT, Quantized, dtype_of
from dinfer_workers.backends.reference.tflite_kernels.common.weighted import Floats, Hybrid, Integers, Numbers

_COMMON_WEIGHTS = {"float32": ("float32", "int8"), "uint8": ("uint8",), "int8": ("int8",), "int16": ("int8",)}
_WEIGHTS = {
    "CONV_2D": _COMMON_WEIGHTS
    | {
        "float32": ("float32", "int8", "uint8", "int4"),
        "int8": ("int8", "int4"),
        "int16": ("int8", "int4"),
    },
    "DEPTHWISE_CONV_2D": _COMMON_WEIGHTS | {"int8": ("int8", "int4")},
    "TRANSPOSE_CONV": _COMMON_WEIGHTS,
}
_INT32 = 2
# MediaPipe stores a C struct: padding, then the strides across and down.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_SAME, _MEDIAPIPE_VALID = 1, 2


@kernel("CONV_2D", inputs=(2, 3))
def conv_2d(site: Site) -> Kernel:
    return _convolution(site, 2, _numbers(site, 0, 2, channel_axis=0), lambda weights: weights)


@kernel("DEPTHWISE_CONV_2D", inputs=(2, 3))
def depthwise_conv_2d(site: Site) -> Kernel:
    """One group per input channel. Like LiteRT, this takes the depth multiplier from the shapes."""
    shape = site.input(1).shape
    require(not shape or shape[0] == 1, "the first dimension of its weights is not 1")
    return _convolution(site, 2, _numbers(site, 0, 2, channel_axis=3), lambda weights: weights.swapaxes(0, 3))


@kernel("CONV_3D", inputs=(2, 3))
def conv_3d(site: Site) -> Kernel:
    dtype_of(site.input(0), site.input(1), site.output, among=FLOAT)
    numbers = Floats(site.optional_input(2), operands.fused_bounds(site))
    return _convolution(site, 3, numbers, lambda weights: np.moveaxis(weights, 4, 0))


def _convolution(site: Site, rank: int, numbers: Numbers, channels_first: Callable[[Array], Array]) -> Kernel:
    operands.require_rank(rank + 2, site.input(0), site.input(1))
    sliding = operands.sliding(site, rank)
    filters_of = site.prepare(1, lambda weights: Filters(numbers.weights(channels_first(weights))))

    def run(image: Array, weights: Array, bias: Array | None = None) -> Array:
        filters = filters_of(weights)
        return numbers.compute(image, filters.dtype, lambda data: filters.convolve(data, sliding), bias)

    return run


@kernel("TRANSPOSE_CONV", inputs=(3, 4))
def transpose_conv(site: Site) -> Kernel:
    return _transposed(site, 2, _numbers(site, 2, 3, channel_axis=0), lambda weights: weights)


@kernel("CONV_3D_TRANSPOSE", inputs=(3, 4))
def conv_3d_transpose(site: Site) -> Kernel:
    dtype_of(site.input(2), site.input(1), site.output, among=FLOAT)
    numbers = Floats(site.optional_input(3), operands.fused_bounds(site))
    return _transposed(site, 3, numbers, lambda weights: np.moveaxis(weights, 3, 0))


def _transposed(site: Site, rank: int, numbers: Numbers, channels_first: Callable[[Array], Array]) -> Kernel:
    dtype_of(site.input(0), among=("int32",))
    operands.require_rank(rank + 2, site.input(1), site.input(2))
    sliding = operands.sliding(site, rank)
    filters_of = site.prepare(1, lambda weights: TransposedFilters(numbers.weights(channels_first(weights))))

    def run(shape: Array, weights: Array, image: Array, bias: Array | None = None) -> Array:
        filters = filters_of(weights)
        batch, *lengths, channels = shape.tolist()
        if (batch, len(lengths), channels) != (len(image), rank, filters.count) or min(lengths) <= 0:
            raise ValueError(f"its result cannot have the shape {shape.tolist()}")
        return numbers.compute(
            image, filters.dtype, lambda data: filters.spread(data, sliding, lengths), bias
        )

    return run


@kernel("CUSTOM:Convolution2DTransposeBias", inputs=3)
def mediapipe_transpose_conv(site: Site) -> Kernel:
    dtype_of(*site.inputs, site.output, among=FLOAT)
    operands.require_rank(4, site.input(0), site.input(1), site.output)
    options = site.options.get("custom_options", b"")
    require(len(options) >= _MEDIAPIPE_OPTIONS.size, "its options hold no padding and strides")
    padding, across, down = _MEDIAPIPE_OPTIONS.unpack_from(options)
    require(padding in (_MEDIAPIPE_SAME, _MEDIAPIPE_VALID), "its padding is neither SAME nor VALID")
    require(min(across, down) > 0, "a stride is not positive")
    sliding = Sliding((down, across), (1, 1), "same" if padding == _MEDIAPIPE_SAME else "valid")
    # Several sizes suit one input, and XNNPACK takes the one that the file states.
    stated = (site.output.shape or (None,) * 4)[1:3]
    filters_of = site.prepare(1, TransposedFilters)

    def run(image: Array, weights: Array, bias: Array) -> Array:
        filters = filters_of(weights)
        lengths = [
            known
            if isinstance(known, int)
            else length * stride + (taps - stride) * (padding == _MEDIAPIPE_VALID)
            for known, length, stride, taps in zip(
                stated, image.shape[1:3], sliding.strides, filters.size, strict=True
            )
        ]
        return filters.spread(image, sliding, lengths) + bias.reshape(filters.count)

    return run


def _numbers(site: Site, data_index: int, bias_index: int, channel_axis: int) -> Numbers:
    data, weights, bias = site.input(data_index), site.input(1), site.optional_input(bias_index)
    bounds = operands.fused_bounds(site)
    dtype_of(data, site.output)
    dtype = weighted.require_weights(data, weights, _WEIGHTS[site.layer.op_type])
    if weights.dtype == np.float32:
        return Floats(bias, bounds)
    quantization = weighted.weight_quantization(weights, channel_axis)
    if dtype == "float32":
        is_symmetric = _is_ungrouped_conv_2d(site) and len(set(quantization.scales)) == 1
        return Hybrid(quantization, bias, bounds, asymmetric=not is_symmetric)
    weighted.require_integer_bias(data, bias)
    source, result = operands.all_quantized(data, site.output)
    if dtype == "uint8":
        weighted.require_bias_scale(source, quantization, bias, result)
    if bias and dtype == "int16" and site.layer.op_type == "DEPTHWISE_CONV_2D":
        dtype_of(bias, among=("int64",))
    is_narrow = bias.dtype == np.int32 if bias else site.options.get("quantized_bias_type") == _INT32
    rounding: weighted.Rounding = "twice" if dtype != "int16" or is_narrow else "once"
    return Integers(source, quantization, Quantized.of(site.output, bounds), rounding)


def _is_ungrouped_conv_2d(site: Site) -> bool:
    depths = {shape[-1] for info in (site.input(0), site.input(1)) if (shape := info.shape) and shape[-1]}
    return site.layer.op_type == "CONV_2D" and len(depths) <= 1
