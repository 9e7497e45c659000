"""The builder of TOSA graphs: it adds the source's tensors to the emitter's constants and operators."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa import operators
from dinfer.compiler.lowering.tosa.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, DType
from dinfer.compiler.lowering.tosa.emitter import TosaEmitter, Value
from dinfer.compiler.lowering.tosa.finishing import finished
from dinfer.errors import ModelError
from dinfer.ir.dialects import constant_value, get_dialect
from dinfer.ir.graph import Graph, Layer, Quantization, Shape, TensorInfo, format_shape

UINT8 = np.dtype(np.uint8)
UNSIGNED_SHIFT = 128
_DIVISIBLE = 120  # a size that suits most windows, blocks and splits
_SOURCE_TYPES = (BOOL, INT8, UINT8, INT16, INT32, FLOAT16, FLOAT32)


class TosaBuilder(TosaEmitter):
    """A rule reads its operands, computes with them, and writes its results. Shapes are worked out here.

    TOSA has no uint8. Such a tensor is held as int8, with its values and zero point less 128, and is
    converted only at the graph's edges. Whatever no output needs is dropped at the end, so a rule may undo a
    transpose by making its inverse.
    """

    def __init__(self, source: Graph, dry_run: bool = False) -> None:
        super().__init__(source, dry_run)
        self._values: dict[str, Value] = {}  # by the source's names
        self._outputs: dict[str, str] = {}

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
            if name in self.source.inputs and not self.dry_run:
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
        """A dry run takes these for free dimensions."""
        return get_dialect(self.source.dialect).typical_shapes(self.source, {})
