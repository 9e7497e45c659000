"""The normal distribution. NumPy has no error function."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from dinfer.graph import Array

# Beyond this many deviations, the tail is too small for float32.
_FURTHEST = 15


def normal_cdf(values: Array) -> Array:
    """To the precision of float32."""
    distances = np.minimum(np.abs(values), _FURTHEST)
    nearness = 1 / (1 + distances / 4)
    ratio = np.zeros_like(nearness)
    for coefficient in _tail_ratio():
        ratio *= nearness
        ratio += coefficient
    tails = ratio * np.exp(-0.5 * distances * distances)
    return np.where(values < 0, tails, 1 - tails)


@cache
def _tail_ratio() -> list[float]:
    """The tail over exp(-x²/2) is nearly a polynomial in 1 / (1 + x/4). The highest power comes first."""

    def ratio(nearness: Array) -> Array:
        return np.array([math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in 4 / nearness - 4])

    fit = Chebyshev.interpolate(ratio, 9, (1 / (1 + _FURTHEST / 4), 1))
    return [float(coefficient) for coefficient in fit.convert(kind=Polynomial).coef[::-1]]
