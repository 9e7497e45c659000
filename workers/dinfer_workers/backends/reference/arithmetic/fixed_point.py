"""32-bit fixed point, rounded as gemmlowp rounds it. Values are held in int64, where products fit."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dinfer.graph import Array

ONE = 2**31 - 1
"""The nearest to 1 that a number with no integer bits comes."""
EXP_INTEGER_BITS = 5


def round_half_away(values: ArrayLike) -> Array:
    """C's `round`. Adding a half first would round some values just under a tie upwards."""
    whole = np.trunc(values)
    rounded: Array = whole + np.trunc(2 * np.subtract(values, whole))
    return rounded


def multiply(left: Array, right: Array | int) -> Array:
    """The product over 2**31, with ties rounded upwards."""
    product: Array = np.multiply(left, right, dtype=np.int64)
    product += 1 << 30
    product >>= 31
    return product


def shift_right(values: Array, bits: Array | int) -> Array:
    """Division by 2**bits, with ties rounded away from zero."""
    shifted: Array = values + ((1 << bits) >> 1)
    shifted -= (values < 0) & (bits > 0)
    shifted >>= bits
    return shifted


def shift_left(values: Array, bits: int) -> Array:
    saturated: Array = np.clip(values << bits, -ONE - 1, ONE)
    return saturated


@dataclass(frozen=True, slots=True)
class Multiplier:
    """A real factor, or one per channel, as mantissa / 2**31 * 2**exponent."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> "Multiplier":
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carry = mantissa >> 31
        exponent = exponent + carry
        large_enough = exponent >= -31
        return cls((mantissa >> carry) * large_enough, exponent * large_enough)

    def apply(self, values: Array) -> Array:
        """Rounds twice: after the mantissa, and after the exponent."""
        if self.exponent.max() > 0:
            values = np.left_shift(values, np.maximum(self.exponent, 0), dtype=np.int64).astype(np.int32)
        return shift_right(multiply(values, self.mantissa), np.maximum(-self.exponent, 0))


def _constant(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def exp_of_negative(values: Array) -> Array:
    """From values of at most 0 with EXP_INTEGER_BITS integer bits, to results with none."""
    fraction_bits = 31 - EXP_INTEGER_BITS
    quarter = 1 << fraction_bits - 2
    last_quarter = (values & quarter - 1) - quarter
    # A Taylor series about -1/8 covers [-1/4, 0). Each bit of the remainder is then one constant factor.
    x = shift_left(last_quarter, EXP_INTEGER_BITS) + _constant(1 / 8)
    x2 = multiply(x, x)
    x3, x4 = multiply(x2, x), multiply(x2, x2)
    series = x + shift_right(multiply(shift_right(x4, 2) + x3, _constant(1 / 3)) + x2, 1)
    centre = _constant(math.exp(-1 / 8))
    result = centre + multiply(series, centre)
    remainder = last_quarter - values
    for power in range(-2, EXP_INTEGER_BITS):
        scaled = multiply(result, _constant(math.exp(-(2.0**power))))
        result = np.where(remainder & 1 << fraction_bits + power, scaled, result)
    return np.where(values == 0, ONE, result)


def reciprocal(values: Array, integer_bits: int) -> tuple[Array, Array]:
    """For positive values: r with no integer bits, and n, such that 1 / value = r / 2**n."""
    length = np.frexp(values)[1].astype(np.int64)
    fraction = (values << 32 - length) - 2**31
    half = (fraction + ONE + 1) >> 1
    # Three Newton-Raphson steps towards 1 / half, with two integer bits.
    estimate = _constant(48 / 17, 2) + multiply(half, _constant(-32 / 17, 2))
    for _ in range(3):
        error = _constant(1, 2) - multiply(half, estimate)
        estimate = estimate + shift_left(multiply(estimate, error), 2)
    return shift_left(estimate, 1), integer_bits - (32 - length)
