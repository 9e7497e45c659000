"""Pooling and reductions."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.arithmetic.pooling import window_counts, window_maxima, window_sums
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel, operands
from dinfer_workers.backends.reference.tflite_kernels.operands import FLOAT, QUANTIZED, Quantized, dtype_of


@kernel("MAX_POOL_2D", inputs=1)
def max_pool_2d(site: Site) -> Kernel:
    sliding, activate = operands.sliding(site), _activation(site)
    size = _window(site)
    return lambda image: activate(window_maxima(image, size, sliding))


@kernel("AVERAGE_POOL_2D", inputs=1)
def average_pool_2d(site: Site) -> Kernel:
    sliding, activate = operands.sliding(site), _activation(site)
    size = _window(site)

    def of_floats(image: Array) -> Array:
        return window_sums(image, size, sliding) / window_counts(image, size, sliding)

    def of_integers(image: Array) -> Array:
        image = image.astype(np.int32)
        sums, counts = window_sums(image, size, sliding), window_counts(image, size, sliding)
        means: Array = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return means

    average = of_floats if dtype_of(site.output).kind == "f" else of_integers
    return lambda image: activate(average(image))


def _window(site: Site) -> Shape:
    operands.require_rank(4, site.input(0))
    return site.option("filter_height"), site.option("filter_width")


def _activation(site: Site) -> Kernel:
    """LiteRT pools stored values and never rescales them, even where the result has another scale."""
    bounds = operands.fused_bounds(site)
    if dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED).kind == "f":
        return operands.clamp(bounds)
    result = Quantized.of(site.output, bounds)
    return operands.clamp((result.low, result.high))


@kernel("MEAN", inputs=2)
def mean(site: Site) -> Kernel:
    dtype_of(site.input(1), among=("int32",))
    keep = bool(site.options.get("keep_dims"))
    if dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED).kind == "f":
        return lambda data, axes: np.divide(*_sum_and_count(data, axes, keep))
    source, result = Quantized.of(site.input(0)), Quantized.of(site.output)
    ratio = Multiplier.of(source.scale / result.scale)

    def run(data: Array, axes: Array) -> Array:
        sums, count = _sum_and_count(source.centred(data), axes, keep)
        # The division is folded into the multiplier, which keeps as many bits as it can.
        count = max(count, 1)
        shift = min(count.bit_length() - 1, 32, 31 + int(ratio.exponent))
        return result.rescale(sums, Multiplier((ratio.mantissa << shift) // count, ratio.exponent - shift))

    return run


def _sum_and_count(data: Array, axes: Array, keep: bool) -> tuple[Array, int]:
    """An axis may be named twice, and a scalar has any axis."""
    distinct = {normalize_axis_index(axis, data.ndim) for axis in axes.reshape(-1).tolist() if data.ndim}
    return data.sum(tuple(distinct), keepdims=keep), math.prod(data.shape[axis] for axis in distinct)
