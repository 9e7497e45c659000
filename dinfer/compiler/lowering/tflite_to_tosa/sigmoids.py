"""LOGISTIC and TANH."""

import math

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.quantized import Result, saturating_rescale, symmetric_if_wide
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tflite_to_tosa.tables import SEGMENTS, shifted_right, tabulated
from dinfer.compiler.lowering.tosa import INT16, INT32, TosaBuilder, Value
from dinfer.compiler.lowering.tosa.arithmetic import cast, compare, select
from dinfer.compiler.lowering.tosa.integers import table
from dinfer.ir.graph import Array, Layer

# LiteRT's int16 kernels stray from the true functions by several steps, so the rules follow them: the input
# is counted in steps of this size, and its magnitude is looked up in one table of the logistic function.
_STEP = 1 / (3 * 4096)
_INTERVAL, _ENTRIES = 1 / 24, 255


@formula("LOGISTIC")
def logistic(builder: TosaBuilder, layer: Layer) -> Value:
    x, result = builder.read(layer.inputs[0]), Result.of(builder, layer)
    if x.is_float:
        return x.apply("SIGMOID")
    if x.dtype != INT16:
        return tabulated(x, result, _logistic)
    halved = _tanh_of_words(x, result, exact_powers=(-12,), halvings=1)
    return cast(shifted_right(halved + 2**22, 8).apply("MINIMUM", 2**15 - 1), INT16)


@formula("TANH")
def tanh(builder: TosaBuilder, layer: Layer) -> Value:
    x, result = builder.read(layer.inputs[0]), Result.of(builder, layer)
    if x.is_float:
        return x.apply("TANH")
    if x.dtype != INT16:
        return tabulated(x, result, np.tanh)
    return cast(shifted_right(_tanh_of_words(x, result, exact_powers=(-12, -11), halvings=0), 7), INT16)


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_of_words(x: Value, result: Result, exact_powers: tuple[int, ...], halvings: int) -> Value:
    """`tanh(x / 2**halvings)` with 22 fraction bits. A scale near one of `exact_powers` counts as that."""
    if not _is_near(result.scale, -15) or result.zero_point:
        raise Refusal("it is int16, and its result is not quantized in steps of 1/32768 from zero")
    scale = next((2.0**power for power in exact_powers if _is_near(x.scale, power)), x.scale)
    fraction, exponent = math.frexp(scale / _STEP)
    factor = math.floor(fraction * 2**15) * 2.0 ** (exponent - 15)
    steps = saturating_rescale(symmetric_if_wide(x), factor, INT32, rounding="SINGLE_ROUND")
    size = steps.apply("ABS")
    size = size.apply("LOGICAL_RIGHT_SHIFT", halvings) if halvings else size
    found = table(cast(size.apply("MINIMUM", 2**16 - 1) - 2**15, INT16), _upper_half())
    return select(compare("<", steps, 0), -found, found)


def _is_near(scale: float, power: int) -> bool:
    return abs(math.log2(scale) - power) < 1e-3


def _upper_half() -> Array:
    """LiteRT's table less a half, with an entry put between each two."""
    places = np.arange(_ENTRIES) * _INTERVAL
    start, middle, end = (2**16 * _logistic(places + _INTERVAL * share) for share in (0, 0.5, 1))
    entries = [*np.rint(start + middle / 2 - (start + end) / 4), 2**16 - 1]
    return np.asarray(
        np.rint(np.interp(np.arange(SEGMENTS + 1) / 2, np.arange(len(entries)), entries)) - 2**15
    )
