"""Quantized arithmetic: changes of scale, and tables."""

import math
from collections.abc import Sequence

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa.arithmetic import cast, widened
from dinfer.compiler.lowering.tosa.dtypes import FLOAT32, INT8, INT16, INT32, INT48, DType
from dinfer.compiler.lowering.tosa.emitter import Value, scale_and_zero
from dinfer.ir.graph import Array, Quantization

_LEAST_SHIFT, _MOST_SHIFT = 2, 62


def multiplier_and_shift(scale: float, bits: int = 32) -> tuple[int, int]:
    """`scale` as `multiplier / 2**shift`, with a multiplier that fills a signed integer of this width."""
    if not 0 <= scale < math.inf:
        raise Refusal(f"it has to rescale by {scale}, and TOSA's multipliers are finite and not negative")
    fraction, exponent = math.frexp(scale)
    multiplier, shift = math.floor(fraction * 2 ** (bits - 1) + 0.5), bits - 1 - exponent
    if multiplier == 2 ** (bits - 1):
        multiplier, shift = multiplier // 2, shift - 1
    if shift < _LEAST_SHIFT:
        raise Refusal(f"it has to rescale by {scale:g}, which is more than TOSA's RESCALE can")
    return multiplier >> max(shift - _MOST_SHIFT, 0), min(shift, _MOST_SHIFT)


def rescale(
    x: Value,
    scale: float | Sequence[float],
    dtype: DType,
    input_zero: int = 0,
    output_zero: int = 0,
    rounding: str = "DOUBLE_ROUND",
) -> Value:
    """`(x - input_zero) * scale + output_zero`, saturated. Several scales are one for each last index.

    The run fails if a value is too large for its shift: `(x - input_zero) * scale` has to stay within 2**29.
    int48 takes 16-bit multipliers and is rounded once.
    """
    builder, is_wide = x.builder, x.dtype != INT48
    # Only int8 may have a zero point in a RESCALE.
    if input_zero and x.dtype != INT8:
        return rescale(cast(x, INT32) - input_zero, scale, dtype, 0, output_zero, rounding)
    if output_zero and dtype != INT8:
        shifted = rescale(x, scale, INT32, input_zero, 0, rounding) + output_zero
        return shifted if dtype == INT32 else rescale(shifted, 1, dtype)
    pairs = [multiplier_and_shift(item, 32 if is_wide else 16) for item in np.ravel(scale).tolist()]
    if len(pairs) > 1 and x.shape[-1:] != (len(pairs),):
        raise ValueError(f"there are {len(pairs)} scales for the shape {list(x.shape)}")
    multipliers, shifts = zip(*pairs, strict=True)
    operands = [
        x,
        builder.constant(multipliers, INT32 if is_wide else INT16),
        builder.constant(shifts, INT8),
        builder.constant([input_zero], x.dtype),
        builder.constant([output_zero], dtype),
    ]
    return builder.op(
        "RESCALE",
        operands,
        dtype,
        x.shape,
        scale32=is_wide,
        rounding_mode=rounding if is_wide else "SINGLE_ROUND",
        per_channel=len(pairs) > 1,
        input_unsigned=False,
        output_unsigned=False,
    )


def requantize(x: Value, dtype: DType, quantization: Quantization | None) -> Value:
    scale, zero = scale_and_zero(quantization)
    if (x.dtype, x.scale, x.zero_point) == (dtype, scale, zero):
        return x
    return rescale(x, x.scale / scale, dtype, x.zero_point, zero).quantized(quantization)


def quantize(x: Value, dtype: DType, quantization: Quantization | None) -> Value:
    """From a float. CAST rounds halves to even, so a tie may be a step from another engine's result."""
    scale, zero = scale_and_zero(quantization)
    return cast(widened(x) / scale + zero, dtype).quantized(quantization)


def dequantize(x: Value) -> Value:
    """To float32. There may be a scale for each index along an axis."""
    if x.quantization is None:
        raise Refusal("its operand has no scale")
    axis = x.quantization.axis
    shape = () if axis is None else (-1, *[1] * (x.rank - 1 - x.axis(axis)))
    scales, zeros = np.reshape(x.quantization.scales, shape), np.reshape(x.quantization.zero_points, shape)
    if x.is_constant:
        return x.builder.computed(FLOAT32, x.shape, lambda: (x.builder.array(x) - zeros) * scales)
    real = cast(x, FLOAT32)
    return (real - zeros if zeros.any() else real) * scales


def table(x: Value, entries: Array) -> Value:
    """For int8, 256 entries from that for -128 on.

    For int16, 513 entries between which it interpolates, to give int32 with 7 fractional bits.
    """
    assert entries.shape == ((256,) if x.dtype == INT8 else (513,))
    result = INT8 if x.dtype == INT8 else INT32
    return x.builder.op("TABLE", [x, x.builder.constant(entries, x.dtype)], result, x.shape)
