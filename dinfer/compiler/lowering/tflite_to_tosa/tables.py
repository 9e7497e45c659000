"""Functions of one quantized operand, as TOSA's TABLE."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.quantized import Result, is_narrow, symmetric_if_wide
from dinfer.compiler.lowering.tosa import INT8, INT16, Value
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.compiler.lowering.tosa.integers import table
from dinfer.ir.graph import Array

Function: TypeAlias = Callable[[Array], Array]

SEGMENTS = 512
"""Of an int16 table, each 128 values wide."""


def tabulated(x: Value, result: Result, function: Function) -> Value:
    """`function` is of real numbers. It is sampled at every 8-bit value, or at the ends of the segments."""
    if not is_narrow(x) or x.dtype != result.dtype:
        raise Refusal(f"TOSA has no table from {x.dtype} to {result.dtype}")
    step, result_step = np.float32(x.scale), np.float32(result.scale)
    with np.errstate(all="ignore"):
        if x.dtype == INT8:
            real = function((np.arange(-128, 128, dtype=np.float32) - x.zero_point) * step)
            return table(x, (rounded(real * (1 / result_step)) + result.zero_point).clip(-128, 127))
        if result.zero_point:
            raise Refusal("its result is int16 with a zero point")
        # As in LiteRT, both ranges are taken to be 65535 steps long.
        gain = 2**16 / (result_step * 32767 - result_step * -32768)
        entries = segment_ends(lambda real: function(real) * gain, step * -32768, step * 32767)
    return cast(interpolated(symmetric_if_wide(x), entries), INT16)


def segment_ends(function: Function, first: np.floating, last: np.floating) -> Array:
    """LiteRT's entries for a 16-bit table, each moved by half of the error in the middle of its segment."""
    width = (last - first) / SEGMENTS
    places = first + np.arange(SEGMENTS + 1, dtype=width.dtype) * width
    ends, middles = (function(at).clip(-(2.0**100), 2.0**100) for at in (places, places[:-1] + width / 2))
    entries = rounded(ends)
    entries[:-1] -= rounded((rounded((entries[:-1] + ends[1:]) / 2) - rounded(middles)) / 2)
    return entries.clip(-32768, 32767)


def interpolated(x: Value, entries: Array) -> Value:
    """Looks int16 up in a table, and rounds to whole int32."""
    if not np.abs(np.diff(entries)).max() < 2**15:
        raise Refusal("its function is too steep for an int16 TABLE at these scales")
    return shifted_right(table(x, entries), 7)


def shifted_right(x: Value, bits: Value | int) -> Value:
    """Rounds halves up."""
    return x.apply("ARITHMETIC_RIGHT_SHIFT", bits, round=True)


def rounded(values: Array) -> Array:
    """Halves go away from zero, as in LiteRT."""
    exact = np.asarray(values, np.float64)
    return np.asarray(np.copysign(np.floor(np.abs(exact) + 0.5), exact))
