"""The builder of TOSA graphs: the source's tensors, constants, and single operators."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.compiler.lowering.tosa import operators
from dinfer.compiler.lowering.tosa.finishing import finished
from dinfer.compiler.lowering.tosa.value import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    DType,
    Operand,
    Value,
)
from dinfer.errors import ModelError
from dinfer.ir.dialects import constant_value, get_dialect
from dinfer.ir.dialects.tosa.schema import IS_SHAPE
from dinfer.ir.graph import Array, Graph, Layer, Quantization, Shape, TensorInfo, Weight, format_shape

UINT8 = np.dtype(np.uint8)
UNSIGNED_SHIFT = 128
_DIVISIBLE = 120  # a size that suits most windows, blocks and splits
_SOURCE_TYPES = (BOOL, INT8, UINT8, INT16, INT32, FLOAT16, FLOAT32)


class TosaBuilder(Builder):
    """A rule reads its operands, computes with them, and writes its results. Shapes are worked out here.

    TOSA has no uint8. Such a tensor is held as int8, with its values and zero point less 128, and is
    converted only at the graph's edges. Whatever no output needs is dropped at the end, so a rule may undo a
    transpose by making its inverse.
    """

    dialect = "tosa"

    def __init__(self, source: Graph, rehearsal: bool = False) -> None:
        super().__init__(source, rehearsal)
        self._values: dict[str, Value] = {}  # by the source's names
        self._transposes: dict[str, tuple[Value, Shape]] = {}  # a result, to its operand and the order
        self._transposed: dict[tuple[str, Shape], Value] = {}  # the other way round
        self._reshapes: dict[str, Value] = {}  # a result, to its operand
        self._small: dict[tuple[DType, Shape, bytes, bool], Value] = {}
        self._outputs: dict[str, str] = {}

    # The source's tensors.

    def read(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = (
                self._constant_of(name) if name in self.source.constants else self._input(name)
            )
        return self._values[name]

    def held_as(self, name: str) -> tuple[DType, Quantization | None]:
        """The type and quantization that a source tensor's value has here."""
        info = self.source.tensors[name]
        if info.dtype is None or info.dtype not in _SOURCE_TYPES:
            kind = "of an unknown type" if info.dtype is None else f"{info.dtype}".replace("object", "text")
            raise Refusal(f"{name!r} is {kind}, which TOSA does not have")
        if "quantization" in info.details:
            raise Refusal(f"{name!r} is quantized by blocks, which TOSA is not")
        quantization = info.quantization if info.dtype.kind in "iu" else None
        if info.dtype != UINT8:
            return info.dtype, quantization
        if quantization is not None:
            zero_points = tuple(zero - UNSIGNED_SHIFT for zero in quantization.zero_points)
            quantization = replace(quantization, zero_points=zero_points)
        return INT8, quantization

    def write(self, name: str, value: Value) -> None:
        dtype, quantization = self.held_as(name)
        if value.dtype != dtype:
            raise Refusal(f"its result is {self.source.tensors[name].dtype}, where TOSA gives {value.dtype}")
        self._values[name] = value.quantized(quantization)
        if name in self.source.results:
            self._output(name)

    def write_all(self, names: Sequence[str], values: Sequence[Value]) -> None:
        for name, value in zip(names, values, strict=True):
            if name:
                self.write(name, value)

    def other_guesses(self, layer: Layer) -> Iterator[None]:
        """Each size that an operand has is tried for all the free dimensions, and then for one axis."""
        shapes = {name: self.source.tensors[name].shape or () for name in layer.reads}
        free = {name: shape for name, shape in shapes.items() if not all(isinstance(n, int) for n in shape)}
        if not free or not self._values.keys() >= free.keys():
            return
        sizes = {1, _DIVISIBLE, *(dim for shape in shapes.values() for dim in shape if isinstance(dim, int))}
        for chosen, size in itertools.product([None, *range(max(map(len, free.values())))], sorted(sizes)):
            for name, dims in free.items():
                shape = tuple(
                    dim if isinstance(dim, int) else size if chosen in (None, axis) else _DIVISIBLE
                    for axis, dim in enumerate(dims)
                )
                self._values[name] = replace(self._values[name], name=self.new_name(name), shape=shape)
            yield

    def refused(self, layer: Layer) -> None:
        for name in layer.writes:
            self._values.pop(name, None)

    def finish(self) -> Graph:
        for name in self.source.inputs:  # those that no layer reads stay inputs
            self._edge(name, self._declare_input)
        for name in self.source.outputs:
            if name not in self._outputs:
                self._edge(name, self._output)
        names = {v.name: name for name, v in self._values.items() if self.source.tensors[name].dtype != UINT8}
        return finished(self, names, self._outputs)

    # Constants.

    def constant(self, value: ArrayLike, dtype: DType) -> Value:
        with np.errstate(over="ignore"):
            return self._small_constant(np.asarray(value, dtype), is_shape=False)

    def shape_operand(self, sizes: Sequence[int]) -> Value:
        return self._small_constant(np.array(sizes, np.int64), is_shape=True)

    def computed(self, dtype: DType, shape: Shape, make: Callable[[], Array]) -> Value:
        """A constant that may be large, so that a rehearsal does not make it."""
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
        operators.check(op_type, operands, attributes)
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

    def _constant_of(self, name: str) -> Value:
        (dtype, quantization), info = self.held_as(name), self.source.tensors[name]
        shape, weight = info.static_shape or self._typical_shapes[name], self.source.constants[name]
        operators.check_tensor(dtype, shape)
        if info.dtype == UINT8:
            value = self.computed(dtype, shape, lambda: (constant_value(self.source, name) ^ 0x80).view(INT8))
        elif dtype == BOOL:  # any byte but 0 is true there, and only 1 here
            value = self.computed(dtype, shape, lambda: constant_value(self.source, name).view(UINT8) != 0)
        elif info.details or weight.length != info.static_bytes:  # sparse, or padded
            value = self.computed(dtype, shape, lambda: constant_value(self.source, name))
        else:
            value = Value(self, self.store(TensorInfo(name, dtype, shape), weight), dtype, shape)
        return value.quantized(quantization)

    def _input(self, name: str) -> Value:
        if any(name == state.before for state in self.source.state):
            raise Refusal(f"{name!r} is state, which is not lowered to TOSA")
        value = self._declare_input(name)
        return (self._convert_sign(value, INT8) if value.dtype == UINT8 else value).quantized(
            self.held_as(name)[1]
        )

    def _declare_input(self, name: str) -> Value:
        (dtype, _), info = self.held_as(name), self.source.tensors[name]
        shape = info.static_shape
        if shape is None:
            if name in self.source.inputs and not self.rehearsal:
                raise Refusal(
                    f"the input {name!r} is {format_shape(info.shape)}, and TOSA needs fixed sizes (--shape)"
                )
            shape = self._typical_shapes[name]
        dtype = UINT8 if info.dtype == UINT8 else dtype
        operators.check_tensor(dtype, shape)
        self.tensors[name] = TensorInfo(name, dtype, shape)
        return Value(self, name, dtype, shape)

    def _output(self, name: str) -> None:
        if name not in self.source.outputs:
            raise Refusal(f"{name!r} is state, which is not lowered to TOSA")
        value = self.read(name)
        if self.source.tensors[name].dtype == UINT8:
            value = self._convert_sign(value, UINT8)
        elif value.is_constant or value.name in self.source.tensors or value.name in self._outputs.values():
            value = self.op("IDENTITY", [value], value.dtype, value.shape)
        self._outputs[name] = value.name

    def _edge(self, name: str, declare: Callable[[str], object]) -> None:
        """For an input or output that no rule has met, so that there is no layer to blame."""
        try:
            declare(name)
        except Refusal as refusal:
            raise ModelError(f"Cannot lower {self.source.name!r} to tosa: {refusal}.") from None

    def _convert_sign(self, x: Value, dtype: DType) -> Value:
        one = [self.constant([1 << 30], INT32), self.constant([30], INT8)]
        zero_points = [self.constant([0], INT8), self.constant([-UNSIGNED_SHIFT], INT8)]
        return self.op(
            "RESCALE",
            [x, *one, *(zero_points if dtype == INT8 else reversed(zero_points))],
            dtype,
            x.shape,
            scale32=True,
            rounding_mode="SINGLE_ROUND",
            per_channel=False,
            input_unsigned=dtype == INT8,
            output_unsigned=dtype == UINT8,
        )

    @cached_property
    def _typical_shapes(self) -> Mapping[str, Shape]:
        """A rehearsal takes these for free dimensions."""
        return get_dialect(self.source.dialect).typical_shapes(self.source, {})
