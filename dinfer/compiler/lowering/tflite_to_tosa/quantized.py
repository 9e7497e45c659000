"""From stored integers to int32, in which TOSA computes, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tosa import INT8, INT16, INT32, INT48, TosaBuilder, Value
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.compiler.lowering.tosa.dtypes import DType
from dinfer.compiler.lowering.tosa.emitter import scale_and_zero
from dinfer.compiler.lowering.tosa.integers import multiplier_and_shift, rescale
from dinfer.ir.graph import Layer, Quantization

INT32_REACH = 2**31


def is_narrow(x: Value) -> bool:
    """LiteRT computes with the scales of these types, and ignores those of int32."""
    return x.dtype in (INT8, INT16)


def is_unsigned(builder: TosaBuilder, name: str) -> bool:
    return bool(builder.source.tensors[name].dtype == np.uint8)


def symmetric_if_wide(x: Value) -> Value:
    if x.dtype == INT16 and x.zero_point:
        raise Refusal("an operand is int16 with a zero point")
    return x


def centred(x: Value) -> Value:
    """The stored values less the zero point, as int32."""
    wide = cast(symmetric_if_wide(x), INT32)
    return wide - x.zero_point if x.zero_point else wide


def reach_of(x: Value) -> int:
    """The furthest that a value can lie from the zero point."""
    return int(abs(x.zero_point) + 2 ** (8 * x.dtype.itemsize - 1))


def saturating_rescale(
    x: Value,
    scale: float | Sequence[float],
    dtype: DType,
    zero: int = 0,
    reach: int | None = None,
    rounding: str = "DOUBLE_ROUND",
) -> Value:
    """`(x - x.zero_point) * scale + zero`. `reach` bounds the first factor, where its type is no guide.

    RESCALE fails the run on a value that is too large for its shift, so any such is clamped first. It gives
    2**29 or more all the same, which saturates a narrow result.
    """
    reach = reach or reach_of(x)
    if x.dtype == INT48:  # which nothing can clamp
        if reach * np.max(scale) >= INT32_REACH:
            raise Refusal("its result's scale is so small that TOSA's RESCALE could overflow")
        return rescale(x, scale, dtype, 0, zero)
    limits = np.array(
        [min(2 ** (multiplier_and_shift(item)[1] - 1), INT32_REACH) for item in np.ravel(scale)]
    )
    if limits.min() < min(reach + 1, INT32_REACH):
        limits = limits.squeeze()
        x = centred(x).apply("MAXIMUM", -limits).apply("MINIMUM", limits - 1)
    return rescale(x, scale, dtype, x.zero_point, zero, rounding)


@dataclass(frozen=True)
class Result:
    """How a layer's quantized result is stored."""

    dtype: DType
    quantization: Quantization | None

    @classmethod
    def of(cls, builder: TosaBuilder, layer: Layer) -> "Result":
        return cls(*builder.held_as(layer.outputs[0]))

    @property
    def scale(self) -> float:
        return scale_and_zero(self.quantization)[0]

    @property
    def zero_point(self) -> int:
        return scale_and_zero(self.quantization)[1]

    def store(
        self,
        x: Value,
        step: float | Sequence[float],
        reach: int | None = None,
        rounding: str = "DOUBLE_ROUND",
    ) -> Value:
        """From integers that count in `step`s. Several steps are one for each channel."""
        if self.dtype not in (INT8, INT16):
            raise Refusal(f"its operands are quantized to 8 or 16 bits, and its result is {self.dtype}")
        scales = np.divide(step, self.scale).tolist()
        stored = saturating_rescale(x, scales, self.dtype, self.zero_point, reach, rounding)
        return stored.quantized(self.quantization)

    def requantize(self, x: Value) -> Value:
        if (x.dtype, x.scale, x.zero_point) == (self.dtype, self.scale, self.zero_point):
            return x
        return self.store(x, x.scale)
