"""Layers that multiply their input by weights, then add a bias and apply an activation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.arithmetic.products import Filters, exact_float_type
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel, operands
from dinfer_workers.backends.reference.tflite_kernels.operands import FLOAT, QUANTIZED, Quantized, dtype_of

# Accumulators are rescaled in blocks of about this many, which stay in the processor's cache.
_BLOCK = 1 << 15


@kernel("CONV_2D", inputs=(2, 3))
def conv_2d(site: Site) -> Kernel:
    return _convolution(site, 0, lambda weights: weights)


@kernel("DEPTHWISE_CONV_2D", inputs=(2, 3))
def depthwise_conv_2d(site: Site) -> Kernel:
    """One group per input channel. Like LiteRT, this takes the depth multiplier from the shapes."""
    shape = site.input(1).shape
    require(not shape or shape[0] == 1, "the first dimension of its weights is not 1")
    return _convolution(site, 3, lambda weights: weights.swapaxes(0, 3))


def _convolution(site: Site, channel_axis: int, channels_first: Callable[[Array], Array]) -> Kernel:
    operands.require_rank(4, site.input(0), site.input(1))
    numbers = _numbers(site, channel_axis)
    sliding = operands.sliding(site)
    filters_of = site.prepare(1, lambda weights: Filters(numbers.weights(channels_first(weights))))

    def run(image: Array, weights: Array, bias: Array | None = None) -> Array:
        filters = filters_of(weights)
        return numbers.finish(filters.convolve(numbers.data(image, filters.dtype), sliding), bias)

    return run


@kernel("FULLY_CONNECTED", inputs=(2, 3))
def fully_connected(site: Site) -> Kernel:
    require(not site.options.get("weights_format"), "shuffled weights are not implemented")
    operands.require_rank(2, site.input(1))
    numbers = _numbers(site, 0, rescale_in_float=True)
    matrix_of = site.prepare(1, lambda weights: numbers.weights(weights).T)
    keep_dims = site.options.get("keep_num_dims")

    def run(data: Array, weights: Array, bias: Array | None = None) -> Array:
        matrix = matrix_of(weights)
        depth, units = matrix.shape
        result = numbers.finish(numbers.data(data, matrix.dtype).reshape(-1, depth) @ matrix, bias)
        return result.reshape(*data.shape[:-1], units) if keep_dims else result

    return run


class _Floats:
    """The arithmetic around the product, for each kind of number. Weights have their output channel first."""

    def __init__(self, site: Site) -> None:
        self._activate = operands.clamp(operands.fused_bounds(site))

    def weights(self, weights: Array) -> Array:
        return weights

    def data(self, data: Array, dtype: np.dtype[Any]) -> Array:
        return data

    def finish(self, sums: Array, bias: Array | None) -> Array:
        if bias is not None:
            sums += bias.reshape(sums.shape[-1])
        return self._activate(sums)


class _Integers:
    """LiteRT adds a bias to the sums as it is stored, whatever scale the file gives it."""

    def __init__(self, site: Site, channel_axis: int, rescale_in_float: bool) -> None:
        self._source = Quantized.of(site.input(0))
        self._result = Quantized.of(site.output, operands.fused_bounds(site))
        quantization = site.input(1).quantization
        if quantization is None:
            raise Refusal("its weights are not quantized")
        self._weight_zero = quantization.zero_points[0]
        if self._source.dtype == np.uint8:
            require(quantization.axis is None, "uint8 weights with a scale per channel are not implemented")
            product = np.array(quantization.scales, np.float32) * np.float32(self._source.scale)
        else:
            require(
                quantization.axis in (None, channel_axis), "its weights' scales are not per output channel"
            )
            require(not any(quantization.zero_points), "its int8 weights have a zero point")
            product = np.array(quantization.scales) * self._source.scale
        factors = product.astype(np.float64) / self._result.scale
        self._scale: Callable[[Array], Array] = (
            (lambda sums: round_half_away(sums * factors))
            if rescale_in_float
            else Multiplier.of(factors).apply
        )

    def weights(self, weights: Array) -> Array:
        centred = weights.astype(np.int16) - self._weight_zero
        source = self._source
        return centred.astype(
            exact_float_type(centred, max(source.high - source.zero, source.zero - source.low))
        )

    def data(self, data: Array, dtype: np.dtype[Any]) -> Array:
        return self._source.centred(data, dtype)

    def finish(self, sums: Array, bias: Array | None) -> Array:
        channels = sums.shape[-1]
        rows = sums.reshape(math.prod(sums.shape[:-1]), channels)
        result = np.empty(rows.shape, self._result.dtype)
        step = _BLOCK // channels + 1
        for start in range(0, len(rows), step):
            block = rows[start : start + step].astype(np.int64)
            if bias is not None:
                block += bias.reshape(channels)
            result[start : start + step] = self._result.store(self._scale(block))
        return result.reshape(sums.shape)


def _numbers(site: Site, channel_axis: int, rescale_in_float: bool = False) -> _Floats | _Integers:
    dtype = dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED)
    weights = dtype_of(site.input(1))
    require(weights == dtype, f"{weights} weights with {dtype} activations are not implemented")
    if bias := site.optional_input(2):
        dtype_of(bias, among=FLOAT if dtype.kind == "f" else ("int32",))
    return _Floats(site) if dtype.kind == "f" else _Integers(site, channel_axis, rescale_in_float)
