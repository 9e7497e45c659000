"""Fixed point, rounded as gemmlowp rounds it. Values are held in int64, where products fit.

A number has `width` bits, 32 or 16: a sign, some integer bits, and the rest for its fraction.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dinfer.ir.graph import Array

ONE = 2**31 - 1
"""The nearest to 1 that a number with no integer bits comes."""
EXP_INTEGER_BITS = 5


def round_half_away(values: ArrayLike) -> Array:
    """C's `round`. Adding a half first would round some values just under a tie upwards."""
    whole = np.trunc(values)
    rounded: Array = whole + np.trunc(2 * np.subtract(values, whole))
    return rounded


def multiply(left: Array, right: Array | int, width: int = 32) -> Array:
    """The product over 2**(width - 1), with ties rounded upwards."""
    product: Array = np.multiply(left, right, dtype=np.int64)
    product += 1 << width - 2
    product >>= width - 1
    return product


def shift_right(values: Array, bits: Array | int) -> Array:
    """Division by 2**bits, with ties rounded away from zero."""
    shifted: Array = values + ((1 << bits) >> 1)
    shifted -= (values < 0) & (bits > 0)
    shifted >>= bits
    return shifted


def divide(dividends: Array, divisors: Array | int) -> Array:
    """C's division of integers, which rounds towards zero."""
    quotients: Array = (dividends - np.fmod(dividends, divisors)) // divisors
    return quotients


def shift_left(values: Array, bits: Array | int, width: int = 32) -> Array:
    return saturate(values << bits, width)


def saturate(values: Array, width: int = 32) -> Array:
    saturated: Array = np.minimum(np.maximum(values, -_one(width) - 1), _one(width))
    return saturated


@dataclass(frozen=True, slots=True)
class Multiplier:
    """A real factor, or one per channel, as mantissa / 2**31 * 2**exponent."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> "Multiplier":
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        mantissa = round_half_away(fraction * 2**31).astype(np.int64)
        carry = mantissa == 2**31
        exponent = exponent.astype(np.int64) + carry
        large_enough = exponent >= -31
        return cls((mantissa >> carry) * large_enough, exponent * large_enough)

    @property
    def short_mantissa(self) -> Array:
        """Rounded to 16 bits."""
        return np.asarray(np.minimum((self.mantissa + (1 << 15)) >> 16, 2**15 - 1))

    def shifted(self, bits: Array | int) -> "Multiplier":
        """This factor times 2**bits."""
        return Multiplier(self.mantissa, np.maximum(self.exponent + bits, -62))

    def apply(self, values: Array) -> Array:
        """Rounds twice: after the mantissa, and after the exponent."""
        if self.exponent.max(initial=0) > 0:
            values = np.left_shift(values, np.maximum(self.exponent, 0), dtype=np.int64).astype(np.int32)
        return shift_right(multiply(values, self.mantissa), np.maximum(-self.exponent, 0))

    def apply_before_relu(self, values: Array) -> Array:
        """`apply` in half the time, for factors below 1 where no negative result is kept.

        Both roundings then take ties upwards, so one addition and one shift make them.
        """
        bits = 31 - self.exponent
        product: Array = values * self.mantissa
        product += (1 << 30) + ((1 << -self.exponent) >> 1 << 31)
        product >>= bits
        return product

    def apply_wide(self, values: Array) -> Array:
        """For 64-bit sums: the mantissa is cut to 16 bits, and there is one rounding, ties upwards."""
        bits = 15 - self.exponent
        rounded: Array = (values * self.short_mantissa + (1 << bits - 1)) >> bits
        return rounded


def _one(width: int) -> int:
    return (1 << width - 1) - 1


def _constant(real: float, integer_bits: int = 0, width: int = 32) -> int:
    return int(round_half_away(round(math.ldexp(real, 31 - integer_bits)) / 2 ** (32 - width)))


def exp_of_negative(values: Array, integer_bits: int = EXP_INTEGER_BITS, width: int = 32) -> Array:
    """From values of at most 0, to results with no integer bits."""
    fraction_bits = width - 1 - integer_bits
    quarter = 1 << fraction_bits - 2
    last_quarter = (values & quarter - 1) - quarter
    # A Taylor series about -1/8 covers [-1/4, 0). Each bit of the remainder is then one constant factor.
    x = shift_left(last_quarter, integer_bits, width) + _constant(1 / 8, 0, width)
    x2 = multiply(x, x, width)
    x3, x4 = multiply(x2, x, width), multiply(x2, x2, width)
    series = x + shift_right(multiply(shift_right(x4, 2) + x3, _constant(1 / 3, 0, width), width) + x2, 1)
    centre = _constant(math.exp(-1 / 8), 0, width)
    result = saturate(centre + multiply(series, centre, width), width)
    remainder = last_quarter - values
    for power in range(-2, min(integer_bits, 5)):
        scaled = multiply(result, _constant(math.exp(-(2.0**power)), 0, width), width)
        result = np.where(remainder & 1 << fraction_bits + power, scaled, result)
    return np.select([values == 0, values < -32 << fraction_bits], [_one(width), 0], result)


def _two_over_one_plus(fraction: Array, width: int) -> Array:
    """Three Newton-Raphson steps. The result has two integer bits."""
    half = (fraction + _one(width) + 1) >> 1
    estimate = _constant(48 / 17, 2, width) + multiply(half, _constant(-32 / 17, 2, width), width)
    for _ in range(3):
        error = _constant(1, 2, width) - multiply(half, estimate, width)
        estimate = estimate + shift_left(multiply(estimate, error, width), 2, width)
    return estimate


def bit_length(values: Array) -> Array:
    lengths: Array = np.frexp(values)[1].astype(np.int64)
    return lengths


def reciprocal(values: Array, integer_bits: int) -> tuple[Array, Array]:
    """For positive values: r with no integer bits, and n, such that 1 / value = r / 2**n."""
    length = bit_length(values)
    fraction = (values << 32 - length) - 2**31
    return shift_left(_two_over_one_plus(fraction, 32), 1), integer_bits - (32 - length)


def logistic(values: Array, integer_bits: int, width: int = 32) -> Array:
    """The result has no integer bits."""
    powers = exp_of_negative(-np.abs(values.astype(np.int64)), integer_bits, width)
    of_positive = shift_left(_two_over_one_plus(powers, width), 1, width)
    return np.select([values > 0, values < 0], [of_positive, _one(width) - of_positive], 1 << width - 2)


def tanh(values: Array, integer_bits: int, width: int = 32) -> Array:
    """The result has no integer bits."""
    # Read with one more integer bit, a value is doubled.
    powers = exp_of_negative(-np.abs(values.astype(np.int64)), integer_bits + 1, width)
    of_positive = shift_left(_two_over_one_plus(powers, width) - _constant(1, 2, width), 2, width)
    signed: Array = np.sign(values) * of_positive
    return signed


def inverse_square_root(values: Array) -> Multiplier:
    """Of positive 32-bit integers. Zero counts as one."""
    values = np.asarray(values, np.int64)
    # Whole pairs of bits, since each shifts the root by one, bring a value into [2**27, 2**29).
    pairs = (bit_length(values) - 28) >> 1
    scaled = np.where(pairs > 0, values >> 2 * pairs.clip(0), values << 2 * (-pairs).clip(0))
    half = shift_right(scaled >> 1, 1)
    # Five Newton-Raphson steps, with three integer bits.
    root = np.full_like(values, _constant(1, 3))
    for _ in range(5):
        cube = shift_left(multiply(multiply(root, root), root), 6)
        root = shift_left(multiply(root, _constant(1.5, 3)) - multiply(half, cube), 3)
    root = multiply(root, _constant(math.sqrt(0.5)))
    bits = 11 + pairs
    return Multiplier(
        np.where(values <= 1, ONE, root << (-bits).clip(0)), np.where(values <= 1, 0, -bits.clip(0))
    )


def logarithm(values: Array, integer_bits: int, result_bits: int) -> Array:
    """Of values of at least 1. The result has `result_bits` integer bits."""
    root_half, fourth_root = _constant(0.5**0.5), 2**0.25
    # A value is 2**octaves times a rest near 2**(-1/4). Of two ways to split it, one overflows.
    room, other_room = 31 - bit_length(values), 31 - bit_length(multiply(values, root_half))
    rest = np.minimum(shift_left(multiply(values << room, root_half), 1), shift_left(values, other_room))
    quarters = 4 * integer_bits - np.minimum(4 * room + 3, 4 * other_room + 1)
    octaves = quarters << 28 - result_bits
    # A rational function approximates the logarithm of the rest.
    centre = _constant(1 / fourth_root)
    mean, gap = (rest + centre + 1) >> 1, 2 * (rest - centre)
    gap2 = multiply(gap, gap)
    numerator = multiply(gap, rest) + multiply(multiply(gap, gap2), _constant(11 / 240 * fourth_root))
    slope = _constant(2 / fourth_root - fourth_root) + gap + multiply(gap2, _constant(fourth_root / 20))
    denominator = multiply(mean, slope) + multiply(gap, _constant(fourth_root / 4))
    inverse = shift_left(_two_over_one_plus(denominator, 32), 1)
    of_rest = multiply(shift_right(numerator, result_bits + 1), inverse)
    return shift_left(multiply(octaves, _constant(math.log(2))) + of_rest, 1)
