"""Activations that are layers of their own."""

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import EXP_INTEGER_BITS, Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import (
    ACTIVATION_BOUNDS,
    FLOAT,
    QUANTIZED,
    Quantized,
    clamp,
    dtype_of,
)

_SUM_INTEGER_BITS = 12


@kernel("RELU", "RELU6", "RELU_N1_TO_1", inputs=1)
def relu(site: Site) -> Kernel:
    bounds = ACTIVATION_BOUNDS[site.layer.op_type]
    if dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED).kind == "f":
        return clamp(bounds)
    source, result = Quantized.of(site.input(0)), Quantized.of(site.output, bounds)
    multiplier = Multiplier.of(np.float32(source.scale) / np.float32(result.scale))
    return lambda data: result.rescale(source.centred(data), multiplier)


@kernel("SOFTMAX", inputs=1)
def softmax(site: Site) -> Kernel:
    beta = site.options.get("beta", 0.0)
    if dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED).kind != "f":
        return _quantized_softmax(Quantized.of(site.input(0)), Quantized.of(site.output), beta)

    def run(data: Array) -> Array:
        powers: Array = np.exp((data - data.max(axis=-1, keepdims=True)) * np.float32(beta))
        powers /= powers.sum(axis=-1, keepdims=True)
        return powers

    return run


def _quantized_softmax(source: Quantized, result: Quantized, beta: float) -> Kernel:
    is_probability = result.zero == result.low and abs(result.scale * 256 - 1) <= 1e-3
    require(is_probability, "its result is not quantized to [0, 1) in steps of 1/256")
    unit = 2 ** (31 - EXP_INTEGER_BITS)
    factor = min(beta * source.scale * unit, fixed_point.ONE)
    require(factor > 1, "its beta times its input's scale is too small")
    multiplier = Multiplier.of(factor)
    # Further than this below the maximum, a value cannot be represented and its power counts as 0.
    reach = (2**EXP_INTEGER_BITS - 1) * unit >> int(multiplier.exponent)

    def run(data: Array) -> Array:
        gaps = data.astype(np.int64) - data.max(axis=-1, keepdims=True)
        powers = np.where(gaps >= -reach, fixed_point.exp_of_negative(multiplier.apply(gaps)), 0)
        total = fixed_point.shift_right(powers, _SUM_INTEGER_BITS).sum(axis=-1, keepdims=True)
        inverse, bits = fixed_point.reciprocal(total, _SUM_INTEGER_BITS)
        return result.store(fixed_point.shift_right(fixed_point.multiply(powers, inverse), bits + 31 - 8))

    return run
