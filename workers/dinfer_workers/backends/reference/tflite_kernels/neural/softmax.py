"""SOFTMAX and LOG_SOFTMAX, along the last axis."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import EXP_INTEGER_BITS, Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED,
    QUANTIZED_16,
    Quantized,
    all_quantized,
    dtype_of,
    is_float,
)
from dinfer_workers.backends.reference.tflite_kernels.common.tables import interpolate, segment_ends

_UNIT = 2 ** (31 - EXP_INTEGER_BITS)
_SUM_INTEGER_BITS = 12
# 16-bit gaps below the maximum are rescaled to cover this range, beyond which a power is next to nothing.
_WIDEST_GAP = 10


@kernel("SOFTMAX", inputs=1)
def softmax(site: Site) -> Kernel:
    beta = site.options.get("beta", 0.0)
    dtype = dtype_of(site.input(0), among=FLOAT + QUANTIZED_16)
    if dtype.name in QUANTIZED:
        dtype_of(site.output, among=(dtype.name, "int16"))
        return _softmax_of_bytes(Quantized.of(site.input(0)), Quantized.of(site.output), beta)
    if not is_float(site.input(0), site.output):
        source, result = all_quantized(site.input(0), site.output)
        return _softmax_of_words(source, result, beta)

    def run(data: Array) -> Array:
        powers: Array = np.exp((data - _maxima(data)) * np.float32(beta))
        powers /= powers.sum(axis=-1, keepdims=True)
        return powers

    return run


@kernel("LOG_SOFTMAX", inputs=1)
def log_softmax(site: Site) -> Kernel:
    if not is_float(site.input(0), site.output, among=FLOAT + QUANTIZED):
        return _log_softmax_of_bytes(*all_quantized(site.input(0), site.output))

    def run(data: Array) -> Array:
        gaps = data - _maxima(data)
        return np.asarray(gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True)))

    return run


def _maxima(data: Array) -> Array:
    lowest = -np.inf if data.dtype.kind == "f" else np.iinfo(data.dtype).min
    return np.asarray(data.max(axis=-1, keepdims=True, initial=lowest))


class _BytePowers:
    """The fixed-point exponential of each distance that an 8-bit value can lie below its row's maximum."""

    def __init__(self, scale: float) -> None:
        factor = min(scale * _UNIT, fixed_point.ONE)
        require(factor > 1, "its beta times its input's scale is too small")
        self.multiplier = Multiplier.of(factor)
        # Further than this below the maximum, a value cannot be represented and its power counts as 0.
        self.reach = (2**EXP_INTEGER_BITS - 1) * _UNIT >> int(self.multiplier.exponent)
        self.exponents = self.multiplier.apply(-np.arange(256))
        self._powers = np.where(np.arange(256) <= self.reach, fixed_point.exp_of_negative(self.exponents), 0)

    def of(self, data: Array) -> tuple[Array, Array, Array]:
        """The distances, their powers, and each row's sum of those."""
        distances = _maxima(data) - data.astype(np.int64)
        powers = self._powers[distances]
        totals = fixed_point.shift_right(powers, _SUM_INTEGER_BITS).sum(axis=-1, keepdims=True)
        return distances, powers, totals


def _softmax_of_bytes(source: Quantized, result: Quantized, beta: float) -> Kernel:
    width = 8 * result.dtype.itemsize
    is_probability = result.zero == result.low and abs(result.scale * 2**width - 1) <= 1e-3
    require(is_probability, f"its result is not quantized to [0, 1) in steps of 1/{2**width}")
    table = _BytePowers(beta * source.scale)

    def run(data: Array) -> Array:
        _, powers, totals = table.of(data)
        inverse, bits = fixed_point.reciprocal(totals, _SUM_INTEGER_BITS)
        return result.store(fixed_point.shift_right(fixed_point.multiply(powers, inverse), bits + 31 - width))

    return run


def _log_softmax_of_bytes(source: Quantized, result: Quantized) -> Kernel:
    is_logarithm = result.zero == result.high and result.scale == 1 / 16
    require(is_logarithm, "its result is not quantized to (-16, 0] in steps of 1/16")
    table = _BytePowers(source.scale)
    to_input = Multiplier.of(2.0 ** (31 - table.multiplier.exponent) / table.multiplier.mantissa)

    def run(data: Array) -> Array:
        distances, _, totals = table.of(data)
        logarithms = fixed_point.logarithm(totals, _SUM_INTEGER_BITS, EXP_INTEGER_BITS)
        steps = fixed_point.shift_right(table.exponents[distances] - logarithms, 31 - EXP_INTEGER_BITS - 4)
        too_far = np.minimum(table.reach + 1, -to_input.apply(logarithms - 2**31))
        return result.store(np.where(distances < too_far, steps, -255))

    return run


def _softmax_of_words(source: Quantized, result: Quantized, beta: float) -> Kernel:
    require(abs(result.scale * 2**15 - 1) <= 1e-3, "its result is not quantized in steps of 1/32768")
    multiplier = Multiplier.of(source.scale * beta / (_WIDEST_GAP / 65535))
    zero, one = np.float64(0), np.float64(1)
    exponentials = segment_ends(np.exp, -_WIDEST_GAP * one, zero, 2 * one)
    inverses = segment_ends(lambda fraction: 1 / (1 + fraction), zero, one, 2 * one)

    def run(data: Array) -> Array:
        gaps = multiplier.apply(data.astype(np.int64) - _maxima(data))
        powers = interpolate(exponentials, fixed_point.saturate(gaps + 32767, 16))
        totals = powers.sum(axis=-1, keepdims=True)
        # A total is 2**n times 1 and a fraction. The table takes that fraction, less a half.
        length = fixed_point.bit_length(totals)
        fraction = fixed_point.shift_right(totals << 31 - length, 14) - 2**16 - 2**15
        inverse = interpolate(inverses, fixed_point.saturate(fraction, 16))
        return result.store(fixed_point.shift_right(powers * inverse, length - 1))

    return run
