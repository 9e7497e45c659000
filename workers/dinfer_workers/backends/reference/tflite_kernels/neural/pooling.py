"""Pooling."""

import numpy as np

from dinfer.ir.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic.pooling import window_counts, window_maxima, window_sums
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common import operands
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED_16,
    Quantized,
    dtype_of,
    is_float,
)


@kernel("MAX_POOL_2D", inputs=1)
def max_pool_2d(site: Site) -> Kernel:
    sliding, activate = operands.sliding(site), _activation(site)
    size = _window(site)
    return lambda image: activate(window_maxima(image, size, sliding))


@kernel("AVERAGE_POOL_2D", inputs=1)
def average_pool_2d(site: Site) -> Kernel:
    average, activate = _average(site), _activation(site)
    return lambda image: activate(average(image))


@kernel("L2_POOL_2D", inputs=1)
def l2_pool_2d(site: Site) -> Kernel:
    dtype_of(site.input(0), among=FLOAT)
    average, activate = _average(site), _activation(site)
    return lambda image: activate(np.sqrt(average(np.square(image))))


def _average(site: Site) -> Kernel:
    sliding, size = operands.sliding(site), _window(site)

    def of_floats(image: Array) -> Array:
        return window_sums(image, size, sliding) / window_counts(image, size, sliding)

    def of_integers(image: Array) -> Array:
        image = image.astype(np.int32)
        sums, counts = window_sums(image, size, sliding), window_counts(image, size, sliding)
        means: Array = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return means

    return of_floats if is_float(site.output) else of_integers


def _window(site: Site) -> Shape:
    operands.require_rank(4, site.input(0))
    return site.option("filter_height"), site.option("filter_width")


def _activation(site: Site) -> Kernel:
    """LiteRT pools stored values and never rescales them, even where the result has another scale."""
    bounds = operands.fused_bounds(site)
    if is_float(site.input(0), site.output, among=FLOAT + QUANTIZED_16) or bounds == operands.UNBOUNDED:
        return operands.clamp(bounds)
    result = Quantized.of(site.output, bounds)
    return operands.clamp((result.low, result.high))
