"""Resizing images whose channels come last."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa.emitter import Value
from dinfer.compiler.lowering.tosa.integers import rescale
from dinfer.compiler.lowering.tosa.operators import MAX_SCALE
from dinfer.compiler.lowering.tosa.windows import sum_type
from dinfer.ir.graph import Shape

_MAX_DENOMINATOR, _MAX_SIZE, _MAX_REACH = 2048, 16383, 16


def resize(
    x: Value, sizes: Shape, mode: Literal["NEAREST", "BILINEAR"], places: Sequence[tuple[Fraction, Fraction]]
) -> Value:
    """With `(step, start)` for rows and for columns, result `i` is sampled at `start + i * step`.

    Places beyond the edges take the edge. NEAREST rounds halves up. The result is of the type of `x`.
    """
    batch, height, width, channels = x.shape
    rows, columns = _axis(height, sizes[0], *places[0]), _axis(width, sizes[1], *places[1])
    operands = ((*rows[:2], *columns[:2]), (rows[2], columns[2]), (rows[3], columns[3]))
    dtype = sum_type(x) if mode == "BILINEAR" else x.dtype
    shape = (batch, *sizes, channels)
    result = x.builder.op("RESIZE", [x, *map(x.builder.shape_operand, operands)], dtype, shape, mode=mode)
    if dtype != x.dtype:  # integers come weighted by whole numbers
        result = rescale(result, 1 / (rows[0] * columns[0]), x.dtype)
    return result.quantized(x.quantization)


def _axis(old: int, new: int, step: Fraction, start: Fraction) -> Shape:
    """The operator's unit, step, offset and border: all in such units that a source pixel is `unit` long."""
    if old == 1 or new == 1:  # any step would do
        step, start = (Fraction(1, new), Fraction(0)) if old == 1 else (Fraction(1), start)
    unit = math.lcm(step.denominator, start.denominator)
    border = start + (new - 1) * step - (old - 1)
    if not (
        unit <= _MAX_DENOMINATOR
        and max(old, new) <= _MAX_SIZE
        and Fraction(1, MAX_SCALE) <= step < _MAX_REACH
        and -1 <= start < _MAX_REACH
        and -_MAX_REACH <= border < 1
    ):
        raise Refusal(f"resizing {old} to {new} in this way is beyond the limits of TOSA's RESIZE")
    return unit, int(step * unit), int(start * unit), int(border * unit)
