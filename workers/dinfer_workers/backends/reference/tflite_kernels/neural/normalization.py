"""Normalization along the last axis."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import inverse_square_root
from dinfer_workers.backends.reference.arithmetic.pooling import window_sums
from dinfer_workers.backends.reference.arithmetic.windows import Sliding
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED,
    all_quantized,
    dtype_of,
    is_float,
    require_rank,
)

_SMALLEST_NORM = 1e-6


@kernel("L2_NORMALIZATION", inputs=1)
def l2_normalization(site: Site) -> Kernel:
    require(not site.options.get("fused_activation_function"), "a fused activation is not implemented")
    if is_float(site.input(0), site.output, among=FLOAT + QUANTIZED):
        return lambda data: data / np.maximum(np.sqrt(_sums_of_squares(data)), _SMALLEST_NORM)
    source, result = all_quantized(site.input(0), site.output)
    is_unit = result.scale == 1 / 128 and result.zero == result.low + 128
    require(is_unit, "its result is not quantized to [-1, 1) in steps of 1/128")

    def run(data: Array) -> Array:
        values = source.centred(data)
        inverse = inverse_square_root(_sums_of_squares(values))
        # The two types take the result's seven fraction bits at different points, and so round differently.
        if source.dtype == np.uint8:
            return result.rescale(values << 7, inverse)
        return result.rescale(values, inverse.shifted(7))

    return run


def _sums_of_squares(data: Array) -> Array:
    return np.asarray(np.square(data).sum(axis=-1, keepdims=True))


@kernel("LOCAL_RESPONSE_NORMALIZATION", inputs=1)
def local_response_normalization(site: Site) -> Kernel:
    """As in LiteRT's default kernel, since its reference kernel drops the last neighbour."""
    dtype_of(site.input(0), site.output, among=FLOAT)
    require_rank(4, site.input(0))
    radius, bias, alpha, beta = (site.options.get(name, 0) for name in ("radius", "bias", "alpha", "beta"))
    require(radius >= 0, "its radius is negative")

    def run(image: Array) -> Array:
        reach = min(radius, image.shape[-1])
        squares = np.square(image).reshape(-1, image.shape[-1], 1)
        sums = window_sums(squares, (2 * reach + 1,), Sliding((1,), (1,), "same")).reshape(image.shape)
        return np.asarray(image * (bias + alpha * sums) ** -beta)

    return run
