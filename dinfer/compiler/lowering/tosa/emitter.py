"""Tensors under construction, and the emitter of constants and operators. Each calls the other.

Arithmetic on a value emits operators, so a rule reads as a formula.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.compiler.lowering.tosa import operators
from dinfer.compiler.lowering.tosa.dtypes import BOOL, INT8, INT32, DType
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.tosa.schema import IS_SHAPE
from dinfer.ir.graph import Array, Graph, Quantization, Shape, TensorInfo, Weight, format_shape


@dataclass(frozen=True, eq=False)
class Value:
    builder: "TosaEmitter" = field(repr=False)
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


class TosaEmitter(Builder):
    dialect = "tosa"

    def __init__(self, source: Graph, dry_run: bool = False) -> None:
        super().__init__(source, dry_run)
        self._transposes: dict[str, tuple[Value, Shape]] = {}  # a result, to its operand and the order
        self._transposed: dict[tuple[str, Shape], Value] = {}  # the other way round
        self._reshapes: dict[str, Value] = {}  # a result, to its operand
        self._small: dict[tuple[DType, Shape, bytes, bool], Value] = {}

    # Constants.

    def constant(self, value: ArrayLike, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            return self._small_constant(np.asarray(value, dtype), is_shape=False)

    def shape_operand(self, sizes: Sequence[int]) -> Value:
        return self._small_constant(np.array(sizes, np.int64), is_shape=True)

    def computed(self, dtype: DType, shape: Shape, make: Callable[[], Array]) -> Value:
        """A constant that may be large, so that a dry run does not make it."""
        operators.check_tensor(dtype, shape)
        return Value(self, self.store_computed("constant", dtype, shape, make), dtype, shape)

    def array(self, constant: Value) -> Array:
        """A constant's value. Call it within `computed`, unless the constant is small."""
        return get_dialect(self.dialect).decode(self.tensors[constant.name], self.constants[constant.name])

    # Operators.

    def op(
        self, op_type: str, operands: Sequence[Value], dtype: DType, shape: Shape, **attributes: Any
    ) -> Value:
        """Any operator with one result. `attributes` are as the schema names them, lists as tuples."""
        shape = tuple(map(int, shape))
        operators.check(op_type, operands[0].dtype, attributes)
        operators.check_tensor(dtype, shape)
        name = self.new_name(f"{self.current.name}/{op_type}" if self.current else op_type)
        self.emit(
            op_type, [operand.name for operand in operands], [TensorInfo(name, dtype, shape)], attributes
        )
        return Value(self, name, dtype, shape)

    def reshape(self, x: Value, sizes: Sequence[int]) -> Value:
        shape = tuple(x.size // -math.prod(sizes) if size == -1 else int(size) for size in sizes)
        if math.prod(shape) != x.size or min(shape, default=0) < 0:
            raise ValueError(f"{format_shape(x.shape)} cannot be reshaped to {format_shape(sizes)}")
        source = x if shape == x.shape else self._reshapes.get(x.name, x)
        if shape == source.shape:
            result = source
        elif source.is_constant:
            operators.check_tensor(x.dtype, shape)
            info = TensorInfo(self.new_name(source.name), x.dtype, shape)
            result = Value(self, self.store(info, self.constants[source.name]), x.dtype, shape)
        else:
            result = self.op("RESHAPE", [source, self.shape_operand(shape)], x.dtype, shape)
            self._reshapes[result.name] = source
        return result.quantized(x.quantization)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if sorted(map(x.axis, axes)) != list(range(x.rank)):
            raise ValueError(f"{list(axes)} is not an order of {x.rank} axes")
        source, before = self.untransposed(x)
        order = tuple(before[axis] for axis in axes)
        shape = tuple(source.shape[axis] for axis in order)
        moving = [axis for axis in order if source.shape[axis] > 1]
        if (source.name, order) in self._transposed:
            result = self._transposed[source.name, order]
        elif moving == sorted(moving):
            result = self.reshape(source, shape)
        elif source.is_constant:
            result = self.computed(x.dtype, shape, lambda: self.array(source).transpose(order))
        else:
            result = self.op("TRANSPOSE", [source], x.dtype, shape, perms=order)
        self._transposed[source.name, order] = result
        if result.name != source.name and not result.is_constant:
            self._transposes[result.name] = source, order
        return result.quantized(x.quantization)

    def untransposed(self, x: Value) -> tuple[Value, Shape]:
        """A value, and the order that transposes it to `x`. Work done there lets transposes cancel."""
        source, order = self._transposes.get(x.name, (x, tuple(range(x.rank))))
        return source.quantized(x.quantization), order

    def untransposed_together(self, values: Sequence[Value]) -> tuple[list[Value], Shape]:
        """For values of one rank, in the order that suits the largest."""
        variables = [value for value in values if not value.is_constant] or values
        _, order = self.untransposed(max(variables, key=lambda v: (v.size, v.name in self._transposes)))
        return [self.transpose(value, np.argsort(order).tolist()) for value in values], order

    def elementwise(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Operands broadcast as in NumPy. MUL takes `shift=`, and gives int32 for any integers."""
        data = operands[1:] if op_type == "SELECT" else operands
        dtypes = {operand.dtype for operand in data if isinstance(operand, Value)}
        if len(dtypes) != 1:
            raise Refusal(f"its operands are {' and '.join(sorted(map(str, dtypes)))}, not of one type")
        dtype = dtypes.pop()
        values = [item if isinstance(item, Value) else self.constant(item, dtype) for item in operands]
        rank = len(np.broadcast_shapes(*(value.shape for value in values)))
        values, order = self.untransposed_together(
            [v.reshape(*[1] * (rank - v.rank), *v.shape) for v in values]
        )
        shape = np.broadcast_shapes(*(value.shape for value in values))
        if op_type == "MUL":
            values.append(self.constant([attributes.pop("shift", 0)], INT8))
            dtype = dtype if dtype.kind == "f" else INT32
        elif op_type == "NEGATE":
            values += [self.constant([0], dtype)] * 2
        elif op_type in operators.COMPARISONS:
            dtype = BOOL
        return self.op(op_type, values, dtype, shape, **attributes).transpose(*order)

    def _small_constant(self, array: Array, is_shape: bool) -> Value:
        key = array.dtype, array.shape, array.tobytes(), is_shape
        if key not in self._small:
            name = self.new_name("shape" if is_shape else "constant")
            info = TensorInfo(name, array.dtype, array.shape, details={IS_SHAPE: True} if is_shape else {})
            self._small[key] = Value(self, self.store(info, Weight.of(array)), array.dtype, array.shape)
        return self._small[key]


def scale_and_zero(quantization: Quantization | None) -> tuple[float, int]:
    if quantization is None or len(quantization.scales) != 1:
        raise Refusal("an integer operand or result has no scale, or one for each channel")
    if not 0 < quantization.scales[0] < math.inf:
        raise Refusal(f"an operand or result has the scale {quantization.scales[0]}")
    return quantization.scales[0], quantization.zero_points[0]
