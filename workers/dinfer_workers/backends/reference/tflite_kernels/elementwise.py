"""Arithmetic on two operands, which broadcast."""

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import (
    FLOAT,
    INDEX,
    QUANTIZED,
    Quantized,
    clamp,
    dtype_of,
    fused_bounds,
)

# The extra precision with which 8-bit terms are brought to a common scale.
_HEADROOM_BITS = 20


@kernel("ADD", "SUB", inputs=2)
def add_or_subtract(site: Site) -> Kernel:
    combine: np.ufunc = np.add if site.layer.op_type == "ADD" else np.subtract
    if not _is_quantized(site):
        return _plain(site, combine)
    first, second = map(Quantized.of, site.inputs)
    result = Quantized.of(site.output, fused_bounds(site))
    common = 2 * max(first.scale, second.scale)
    factor = common / (2**_HEADROOM_BITS * result.scale)
    require(factor < 1, "its result's scale is too small for those of its operands")
    to_result = Multiplier.of(factor)
    from_first, from_second = Multiplier.of(first.scale / common), Multiplier.of(second.scale / common)

    def run(left: Array, right: Array) -> Array:
        left = from_first.apply(first.centred(left) << _HEADROOM_BITS)
        right = from_second.apply(second.centred(right) << _HEADROOM_BITS)
        return result.rescale(combine(left, right), to_result)

    return run


@kernel("MUL", inputs=2)
def multiply(site: Site) -> Kernel:
    if not _is_quantized(site):
        return _plain(site, np.multiply)
    first, second = map(Quantized.of, site.inputs)
    result = Quantized.of(site.output, fused_bounds(site))
    multiplier = Multiplier.of(np.float32(first.scale) * np.float32(second.scale) / np.float32(result.scale))
    return lambda left, right: result.rescale(first.centred(left) * second.centred(right), multiplier)


def _is_quantized(site: Site) -> bool:
    return dtype_of(*site.inputs, site.output, among=FLOAT + INDEX + QUANTIZED).name in QUANTIZED


def _plain(site: Site, combine: np.ufunc) -> Kernel:
    activate = clamp(fused_bounds(site))
    return lambda left, right: activate(combine(left, right))
