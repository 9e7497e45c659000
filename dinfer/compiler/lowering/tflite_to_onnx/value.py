"""A tensor of the ONNX graph that is being built, with operators so that a rule reads as its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.ir.dialects.onnx.tensors import to_element_type
from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.graph import Array, TensorInfo

if TYPE_CHECKING:
    from dinfer.compiler.lowering.tflite_to_onnx.emitter import Emitter

Size: TypeAlias = "int | Value"
"""A number that is known now, or else one int64 in a vector. Arithmetic reads the same for both."""
Operand: TypeAlias = "Value | Array | float | Sequence[Size] | None"
"""A number takes the type of the first operand that is a Value. A sequence becomes an int64 vector."""

_LONGEST_LIST = 64


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    emitter: "Emitter"
    name: str
    dtype: np.dtype[Any]
    shape: KnownShape | None
    """The sizes that hold for every request."""
    array: Array | None = None
    """The value of a small constant."""

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.name, self.dtype, self.shape)

    @property
    def dims(self) -> KnownShape:
        if self.shape is None:
            raise Refusal("the rank of an operand is not known before it runs")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def axis(self, given: int) -> int:
        """Counted from the front."""
        return range(self.rank)[given]

    def size(self, axis: int) -> Size:
        known, axis = self.dims[axis], self.axis(axis)
        return self.op("Shape", start=axis, end=axis + 1) if known is None else known

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def entries(self) -> list[Size]:
        """Of a list of integers, such as a shape."""
        if self.array is not None:
            return list(self.array.reshape(-1).tolist())
        vector = self.cast(np.int64).reshape([-1])
        (length,) = vector.dims
        if length is None or length > _LONGEST_LIST:
            raise Refusal(f"a list of sizes has no fixed length of at most {_LONGEST_LIST}")
        return [vector.op("Gather", [place]) for place in range(length)]

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> "Value":
        """The result of an operator whose first operand this is."""
        return self.emitter.op(op_type, self, *others, **attributes)

    def cast(self, dtype: Any) -> "Value":
        if self.dtype == dtype:
            return self
        if self.array is not None and self.dtype.kind == np.dtype(dtype).kind == "i":
            return self.emitter.constant(self.array.astype(dtype))
        return self.op("Cast", to=to_element_type(np.dtype(dtype)))

    def widened(self) -> "Value":
        """For an operator that engines have for few types."""
        return self.cast(np.int32) if self.dtype.itemsize < 4 and self.dtype.kind != "f" else self

    def reshape(self, sizes: "Sequence[Size] | Value") -> "Value":
        """As in NumPy, where a zero is a size like any other."""
        target = self.emitter.operand(sizes)
        if target.array is not None and target.array.all():
            return self.op("Reshape", target)
        return self.op("Reshape", target, allowzero=1)

    def transpose(self, order: Sequence[int]) -> "Value":
        return self if list(order) == list(range(self.rank)) else self.op("Transpose", perm=tuple(order))

    def channels_first(self) -> "Value":
        return self.transpose((0, self.rank - 1, *range(1, self.rank - 1)))

    def channels_last(self) -> "Value":
        return self.transpose((0, *range(2, self.rank), 1))

    def squeeze(self, axes: Sequence[int]) -> "Value":
        return self.op("Squeeze", axes) if axes else self

    def unsqueeze(self, axes: Sequence[int]) -> "Value":
        return self.op("Unsqueeze", axes) if axes else self

    def slice(self, axis: int, start: Size, end: Size, step: int = 1) -> "Value":
        return self.op("Slice", [start], [end], [axis], [step])

    def __add__(self, other: Operand) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.emitter.op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.op("Div", other)

    def __rfloordiv__(self, other: int) -> "Value":
        return self.emitter.op("Div", other, self)

    def __neg__(self) -> "Value":
        return self.op("Neg")

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__ = __truediv__  # for sizes, which are not negative


def at_least(size: Size, lowest: int) -> Size:
    return size.op("Max", lowest) if isinstance(size, Value) else max(size, lowest)
