"""Rectifiers, and their smooth relatives."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.arithmetic.gelu import gelu_by_erf, gelu_by_tanh
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    ACTIVATION_BOUNDS,
    FLOAT,
    QUANTIZED,
    QUANTIZED_16,
    Quantized,
    all_quantized,
    clamp,
    is_float,
    ratio,
)
from dinfer_workers.backends.reference.tflite_kernels.common.tables import c_function, sampled, tabulated


@kernel("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", inputs=1)
def relu(site: Site) -> Kernel:
    bounds = ACTIVATION_BOUNDS[site.layer.op_type]
    integers = QUANTIZED_16 if site.layer.op_type in ("RELU", "RELU6") else QUANTIZED
    if is_float(site.input(0), site.output, among=FLOAT + integers):
        return clamp(bounds)
    source, result = all_quantized(site.input(0), site.output)
    return tabulated(source, Quantized.of(site.output, bounds), ratio(source.scale, result.scale).apply)


@kernel("LEAKY_RELU", inputs=1)
def leaky_relu(site: Site) -> Kernel:
    alpha = np.float32(site.options.get("alpha", 0.0))
    if is_float(site.input(0), site.output, among=FLOAT + QUANTIZED_16):
        return lambda data: _leak(data, alpha)
    source, result = all_quantized(site.input(0), site.output)
    above, below = ratio(source.scale, result.scale), ratio(source.scale * float(alpha), result.scale)
    return tabulated(source, result, lambda x: np.where(x >= 0, above.apply(x), below.apply(x)))


@kernel("PRELU", inputs=2)
def prelu(site: Site) -> Kernel:
    if is_float(*site.inputs, site.output, among=FLOAT + QUANTIZED):
        return _leak
    source, slope, result = all_quantized(*site.inputs, site.output)
    above, below = ratio(source.scale, result.scale), ratio(source.scale * slope.scale, result.scale)

    def run(data: Array, alpha: Array) -> Array:
        x = source.centred(data)
        return result.store(np.where(x >= 0, above.apply(x), below.apply(x * slope.centred(alpha))))

    return run


def _leak(data: Array, alpha: Array | np.float32) -> Array:
    """Several times faster than `np.where`, whose branches the processor cannot predict."""
    return np.asarray(np.maximum(data, 0) + np.minimum(data, 0) * alpha)


@kernel("ELU", inputs=1)
def elu(site: Site) -> Kernel:
    def real(x: Array, expm1: Kernel = np.expm1) -> Array:
        return np.asarray(np.maximum(x, 0) + expm1(np.minimum(x, 0)))

    if is_float(site.input(0), site.output, among=(*FLOAT, "int8")):
        return real
    return sampled(site, lambda x: real(x, c_function("expm1f")))


@kernel("GELU", inputs=1)
def gelu(site: Site) -> Kernel:
    approximate = site.options.get("approximate")
    if is_float(site.input(0), site.output, among=FLOAT + QUANTIZED_16):
        return gelu_by_tanh if approximate else gelu_by_erf
    if approximate:
        return sampled(site, lambda x: gelu_by_tanh(x, c_function("tanhf")))
    return sampled(site, lambda x: 0.5 * x * c_function("erfcf")(x * -math.sqrt(0.5)))


@kernel("HARD_SWISH", inputs=1)
def hard_swish(site: Site) -> Kernel:
    if is_float(site.input(0), site.output, among=FLOAT + QUANTIZED):
        return lambda x: x * np.clip(x + 3, 0, 6) / 6
    # LiteRT works in 16-bit fixed point, on inputs given seven more bits.
    source, result = all_quantized(site.input(0), site.output)
    to_result, to_gate = ratio(source.scale / 128, result.scale), ratio(source.scale / 128, 3 / 32768)
    require(to_result.exponent <= 0, "its result's scale is too small for that of its input")

    def of_integers(values: Array) -> Array:
        product = _gate(values << 7, to_gate) * fixed_point.multiply(
            values << 7, to_result.short_mantissa, 16
        )
        return fixed_point.shift_right(fixed_point.divide(product, 2**15), -to_result.exponent)

    return tabulated(source, result, of_integers)


def _gate(values: Array, third: Multiplier) -> Array:
    """From 0 at -3 to 1 at 3, with 15 fraction bits. The last doubling comes after the product."""
    bits = int(third.exponent)
    values = fixed_point.shift_left(values, min(max(bits - 1, 0), 16), 16)
    values = fixed_point.multiply(values, third.short_mantissa, 16)
    values = fixed_point.shift_left(values, 1, 16) if bits > 0 else fixed_point.shift_right(values, -bits)
    return np.asarray((values + 2**15) >> 1)
