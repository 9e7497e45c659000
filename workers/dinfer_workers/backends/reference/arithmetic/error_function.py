"""The error function, which NumPy lacks."""

import math
from functools import cache

import numpy as np

from dinfer.ir.graph import Array

_SATURATED = 4.25  # from here on, erf is 1 in float32
_DEGREE = 6


def erf(values: Array) -> Array:
    """float32 to within 3e-7, and float64 to its last digits but a hundred times as slowly."""
    if values.dtype == np.float64:
        return np.fromiter(map(math.erf, values.flat), np.float64, values.size).reshape(values.shape)
    clipped = np.clip(values, -_SATURATED, _SATURATED, dtype=np.float32)
    squares = clipped * clipped
    highest, *others, lowest = _coefficients()
    result = squares * highest
    for coefficient in others:
        result += coefficient
        result *= squares
    result += lowest
    result *= clipped
    return np.asarray(np.tanh(result))


@cache
def _coefficients() -> list[float]:
    """Of the polynomial p for which erf(x) = tanh(x p(x²)), weighted by how far an error in p moves erf."""
    places = np.linspace(0, _SATURATED, 400)[1:]
    exact = erf(places)
    weights = (1 - exact**2) * places / exact + 1e-6
    return list(map(float, np.polyfit(places**2, np.arctanh(exact) / places, _DEGREE, w=weights)))
