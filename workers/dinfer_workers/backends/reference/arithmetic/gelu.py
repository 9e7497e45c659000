"""The Gaussian error linear unit, in its two forms."""

import math
from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.error_function import erf


def gelu_by_erf(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + erf(x * math.sqrt(0.5))))


def gelu_by_tanh(x: Array, tanh: Callable[[Array], Array] = np.tanh) -> Array:
    """In LiteRT's order of operations, on which its quantized tables depend."""
    return np.asarray(0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
