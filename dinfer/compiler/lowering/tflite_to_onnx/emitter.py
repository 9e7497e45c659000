"""Values of the ONNX graph that is being built, and the emitter of its layers. Each calls the other.

Values have operators, so that a rule reads as its formula. ONNX's own inference checks each layer, and gives
the types and shapes of its results.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import numpy as np
import onnx
from onnx import numpy_helper, shape_inference

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.errors import brief
from dinfer.ir.dialects.onnx.tensors import read_type, to_element_type, write_type
from dinfer.ir.dialects.onnx.writer import to_node
from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.graph import SMALL_WEIGHT_BYTES, Array, Graph, Layer, TensorInfo

# The first with Gelu. From the next on, onnxruntime's own rewrites fail on some int8 graphs.
OPSET = 20
DETAILS = {"ir_version": 9, "opsets": {"": OPSET}}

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


class Emitter(Builder):
    dialect = "onnx"

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.ops(op_type, 1, *operands, **attributes)[0]

    def ops(self, op_type: str, count: int, *operands: Operand, **attributes: Any) -> list[Value]:
        """For an operator with `count` results."""
        like = next((operand.dtype for operand in operands if isinstance(operand, Value)), None)
        values = [None if operand is None else self.operand(operand, like) for operand in operands]
        while values and values[-1] is None:
            values.pop()
        inputs = tuple(value.name if value else "" for value in values)
        outputs = tuple(self._fresh_name(op_type) for _ in range(count))
        options = {key: text.encode() if isinstance(text, str) else text for key, text in attributes.items()}
        layer = Layer(op_type, f"onnx.{op_type}", inputs, outputs, options)
        infos = _infer(layer, [value for value in values if value])
        self.emit(op_type, inputs, infos, options)
        return [self.value(info) for info in infos]

    def operand(self, operand: Operand, like: np.dtype[Any] | None = None) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if isinstance(operand, Sequence):
            return self._vector(operand)
        return self.constant(np.array(operand, like))

    def constant(self, array: Array) -> Value:
        name = self.store_array(f"{self._prefix}/constant", array)
        return Value(
            self, name, array.dtype, array.shape, array if array.nbytes <= SMALL_WEIGHT_BYTES else None
        )

    def value(self, info: TensorInfo) -> Value:
        """Of a tensor that exists, or that will be given."""
        assert info.dtype is not None
        sizes = tuple(size if isinstance(size, int) else None for size in info.shape or ())
        value = Value(self, info.name, info.dtype, None if info.shape is None else sizes)
        self.tensors[info.name] = value.info
        return value

    def placeholder(self, dtype: Any, shape: Sequence[int | None] | None) -> Value:
        """An input of a body, or a result of a layer that has one."""
        name = self._fresh_name("value")
        return self.value(TensorInfo(name, np.dtype(dtype), None if shape is None else tuple(shape)))

    def body(self, inputs: Sequence[Value], build: Callable[[], Sequence[Value]]) -> Graph:
        """What `build` emits, as a graph. It captures constants, and whatever else it uses from outside."""
        outer, self.layers = self.layers, []
        try:
            outputs = [result.op("Identity").name for result in build()]
            layers = tuple(self.layers)
        finally:
            self.layers = outer
        names = tuple(value.name for value in inputs)
        used = (*names, *(name for layer in layers for name in layer.reads + layer.writes))
        tensors = {name: self.tensors[name] for name in used}
        return Graph(
            "onnx", self._fresh_name("body"), names, tuple(outputs), layers, tensors, details=DETAILS
        )

    def with_bodies(
        self, op_type: str, operands: Sequence[Value | None], results: Sequence[Value], **attributes: Any
    ) -> None:
        """Emits a layer that has bodies. Its results are placeholders."""
        inputs = [operand.name if operand else "" for operand in operands]
        layer = self.emit(op_type, inputs, [result.info for result in results], attributes)
        captures = (
            name
            for body in layer.bodies
            for name in body.consumers
            if name not in body.inputs and name not in body.producers
        )
        self.layers[-1] = replace(layer, captures=tuple(dict.fromkeys(captures)))

    def _vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = (size if isinstance(size, Value) else [size] for size in sizes)
        return cast(Value, sizes[0]) if len(sizes) == 1 else self.op("Concat", *parts, axis=0)

    @property
    def _prefix(self) -> str:
        # A converter names a fused layer by all its parts, which can run to hundreds of characters.
        return self.current.name.partition(";")[0] if self.current else "model"

    def _fresh_name(self, what: str) -> str:
        return self.new_name(f"{self._prefix}/{what}")


def _infer(layer: Layer, values: Sequence[Value]) -> list[TensorInfo]:
    try:
        types: Mapping[str, onnx.TypeProto] = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(layer.op_type, OPSET),
            to_node(layer),
            {value.name: write_type(value.info).type for value in values},
            {value.name: numpy_helper.from_array(value.array) for value in values if value.array is not None},
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=onnx.IR_VERSION,
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Refusal(f"ONNX's {layer.op_type} does not take its operands ({brief(error, 200)})") from None
    return [read_type(name, types[name]) for name in layer.outputs]
