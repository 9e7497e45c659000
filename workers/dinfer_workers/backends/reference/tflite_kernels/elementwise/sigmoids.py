"""LOGISTIC and TANH."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOATS,
    QUANTIZED_16,
    Quantized,
    all_quantized,
    is_float,
    power_of_two,
)
from dinfer_workers.backends.reference.tflite_kernels.common.tables import (
    Function,
    c_function,
    sampled,
    tabulated,
)

# 16-bit inputs are rescaled to this step, and results are read from a table of the logistic function.
_STEP = 1 / (3 * 4096)
_LAST_ENTRY = 255


@kernel("LOGISTIC", inputs=1)
def logistic(site: Site) -> Kernel:
    if is_float(site.input(0), site.output, among=FLOATS + QUANTIZED_16):
        return lambda x: 1 / (1 + np.exp(-x, dtype=np.float32))
    if site.output.dtype != np.int16:
        require(Quantized.of(site.output).scale == 1 / 256, "its result's scale is not 1/256")
        return sampled(site, lambda x: 1 / (1 + c_function("expf")(-x)))

    def of_steps(x: Array) -> Array:
        upper = _upper_half(x, 9, 2**16 - 2)
        return np.where(x >= 0, upper + 2**9, 2**25 - upper + 2**9 - 1) >> 10

    return _of_words(site, of_steps, exact_powers=(-12,))


@kernel("TANH", inputs=1)
def tanh(site: Site) -> Kernel:
    if is_float(site.input(0), site.output, among=FLOATS + QUANTIZED_16):
        return lambda x: np.tanh(x, dtype=np.float32)
    if site.output.dtype != np.int16:
        return sampled(site, c_function("tanhf"))

    def of_steps(x: Array) -> Array:
        upper = _upper_half(x, 8, 2**16 - 1) - 2**23  # tanh(x) = 2 logistic(2x) - 1
        return np.asarray(np.where(x >= 0, upper + 2**7, -upper + 2**7 - 1) >> 8)

    return _of_words(site, of_steps, exact_powers=(-12, -11))


def _of_words(site: Site, of_steps: Function, exact_powers: tuple[int, ...]) -> Kernel:
    """LiteRT takes a scale that is nearly one of `exact_powers` of two to be just that."""
    source, result = all_quantized(site.input(0), site.output)
    require(power_of_two(result.scale) == -15, "its result's scale is not 1/32768")
    power = power_of_two(source.scale)
    factor = (2.0**power if power in exact_powers else source.scale) / _STEP
    require(factor < 2**16, "its input's scale is too large")
    bits = 0
    while factor * 2**bits <= 32767 / 2 and bits <= 30:
        bits += 1
    mantissa = math.floor(factor * 2**bits)
    return tabulated(source, result, lambda values: of_steps((values * mantissa + (1 << bits >> 1)) >> bits))


def _upper_half(steps: Array, bits: int, limit: int) -> Array:
    """The logistic function of a magnitude, whose lowest `bits` lie between entries of the table."""
    table = _logistic_table()
    entries, between = np.divmod(np.abs(steps), 1 << bits)
    inside = np.minimum(entries, _LAST_ENTRY - 1)
    found = (table[inside] << bits) + between * np.diff(table)[inside]
    return np.where(entries < _LAST_ENTRY, found, limit << bits)


def _logistic_table() -> Array:
    """With 16 fraction bits, at intervals of 1/24. Each entry takes up half its segment's error."""
    places = np.arange(_LAST_ENTRY) / 24
    starts, middles, ends = (2**16 / (1 + np.exp(-places - ahead)) for ahead in (0, 1 / 48, 1 / 24))
    entries = np.rint(starts + (middles - (starts + ends) / 2) / 2)
    return np.append(entries, 2**16 - 1).astype(np.int64)
