"""A tensor under construction. Arithmetic on it emits operators, so a rule reads as a formula."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.ir.graph import Array, Quantization, Shape

if TYPE_CHECKING:
    from dinfer.compiler.lowering.tosa.builder import TosaBuilder

DType: TypeAlias = np.dtype[Any]
BOOL, INT8, INT16, INT32, FLOAT16, FLOAT32 = map(np.dtype, ("?", "i1", "i2", "i4", "f2", "f4"))
INT48 = np.dtype(np.int64)
"""The sums and the bias of a layer with int16 data."""


@dataclass(frozen=True, eq=False)
class Value:
    builder: "TosaBuilder" = field(repr=False)
    name: str
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None
    """That of a source tensor. It stays through operators that only move data, and no others."""

    __array_ufunc__ = None  # so that a NumPy number on the left of an operator leaves it to this class

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_constant(self) -> bool:
        return self.name in self.builder.constants

    @property
    def scale(self) -> float:
        return scale_and_zero(self.quantization)[0]

    @property
    def zero_point(self) -> int:
        """0 where there is no quantization. Weights with a scale for each channel have one zero point."""
        zero_points = set(self.quantization.zero_points) if self.quantization else {0}
        if len(zero_points) > 1:
            raise Refusal("an operand has several zero points, and TOSA takes one")
        return zero_points.pop()

    def quantized(self, quantization: Quantization | None) -> "Value":
        return replace(self, quantization=quantization)

    def axis(self, axis: int) -> int:
        """From the front, given one that may count from the back."""
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"there is no axis {axis} in the shape {list(self.shape)}")
        return axis % self.rank

    def reshape(self, *shape: int) -> "Value":
        """One size may be -1."""
        return self.builder.reshape(self, shape)

    def transpose(self, *order: int) -> "Value":
        return self.builder.transpose(self, order)

    def apply(self, op_type: str, *others: "Operand", **attributes: Any) -> "Value":
        """An elementwise operator, with this as its first operand."""
        return self.builder.elementwise(op_type, self, *others, **attributes)

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("ADD", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("SUB", other)

    def __rsub__(self, other: "Operand") -> "Value":
        return self.builder.elementwise("SUB", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply("MUL", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        """For floats. TOSA has no division, so the result may be off by a unit in the last place."""
        return self * (other.apply("RECIPROCAL") if isinstance(other, Value) else 1 / other)

    def __neg__(self) -> "Value":
        return self.apply("NEGATE")

    __radd__, __rmul__ = __add__, __mul__


Operand: TypeAlias = Value | Array | float
"""A number or an array becomes a constant of the other operands' type."""


def scale_and_zero(quantization: Quantization | None) -> tuple[float, int]:
    if quantization is None or len(quantization.scales) != 1:
        raise Refusal("an integer operand or result has no scale, or one for each channel")
    if not 0 < quantization.scales[0] < math.inf:
        raise Refusal(f"an operand or result has the scale {quantization.scales[0]}")
    return quantization.scales[0], quantization.zero_points[0]
