"""The TFLite side of the lowering: a layer's operands and options, and the values of its tensors."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.emitter import DETAILS, Emitter, Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import dequantized, is_quantized, quantized
from dinfer.compiler.passes import Optimization, optimize
from dinfer.errors import ModelError
from dinfer.ir.dialects import constant_value
from dinfer.ir.dialects.tflite.tensors import stored_shape
from dinfer.ir.graph import SMALL_WEIGHT_BYTES, Graph, Layer, State, TensorInfo

_WIDENED = {"int2": np.int8, "int4": np.int8, "uint4": np.uint8}


class OnnxBuilder(Emitter):
    """Operands are asked for by their place in the layer that is being lowered."""

    layer: Layer
    """Inside a body, this is not `current` but a layer of that body."""

    def __init__(self, source: Graph, dry_run: bool = False) -> None:
        super().__init__(source, dry_run)
        self._model = source
        self._values: dict[str, Value] = {}
        self._unsigned: dict[tuple[Graph, str], Value] = {}

    def option(self, name: str, default: Any = 0) -> Any:
        return self.layer.attributes.get(name, default)

    def has(self, place: int) -> bool:
        return any(self.layer.inputs[place : place + 1])

    def info(self, place: int) -> TensorInfo:
        return self.source.tensors[self.layer.inputs[place]]

    @property
    def result(self) -> TensorInfo:
        """The layer's first."""
        return self.source.tensors[self.layer.outputs[0]]

    @property
    def places(self) -> range:
        return range(len(self.layer.inputs))

    def stored(self, place: int) -> Value:
        return self.lowered(self.layer.inputs[place])

    def real(self, place: int) -> Value:
        """The numbers that the operand stands for."""
        return dequantized(*self.packed(place))

    def packed(self, place: int) -> tuple[Value, TensorInfo]:
        """An operand that is about to be dequantized, and its description.

        An int8 constant with several readers becomes uint8. onnxruntime converts int8 weights so that their
        products cannot saturate, and fails when it meets one for the second time.
        """
        name, info = self.layer.inputs[place], self.info(place)
        is_shared = name in self.source.constants and len(self.source.consumers[name]) > 1
        if not is_shared or info.dtype != np.int8 or info.quantization is None:
            return self.stored(place), info
        source, unsigned, shape = self.source, np.dtype(np.uint8), stored_shape(info)
        if (source, name) not in self._unsigned:
            twin = self.store_computed(
                f"{name}/unsigned", unsigned, shape, lambda: constant_value(source, name).view(np.uint8) ^ 128
            )
            self._unsigned[source, name] = Value(self, twin, unsigned, shape)
        zeros = tuple(zero + 128 for zero in info.quantization.zero_points)
        shifted = replace(info, dtype=unsigned, quantization=replace(info.quantization, zero_points=zeros))
        return self._unsigned[source, name], shifted

    def integers(self, place: int, role: str) -> list[int]:
        return list(self.value_of(self.layer.inputs[place], role).reshape(-1).tolist())

    def indices(self, place: int) -> Value:
        return self.stored(place).cast(np.int64)

    def lowered(self, name: str) -> Value:
        """What no rule has given is a constant, an input, or the result of a layer that runs elsewhere."""
        if name not in self._values:
            info = _checked(self.source.tensors[name])
            self._values[name] = self._constant(info) if name in self.source.constants else self.value(info)
        return self._values[name]

    def give(self, name: str, value: Value) -> None:
        """Sets a result or a variable. Real numbers are quantized if the tensor is."""
        info = _checked(self.source.tensors[name])
        if value.dtype.kind == "f" and is_quantized(info):
            value = quantized(value, info)
        if value.dtype.name not in (str(info.dtype), np.dtype(_WIDENED.get(str(info.dtype), object)).name):
            raise Refusal(f"{name!r} is {info.dtype}, where its operands make it {value.dtype}")
        # The file's sizes may be placeholders. Its rank is the best that there is.
        if value.shape is None and info.shape:
            value = self.value(replace(value.info, shape=(None,) * len(info.shape)))
        self._values[name] = value

    @contextlib.contextmanager
    def inside(self, body: Graph, inputs: Sequence[Value]) -> Iterator[None]:
        """Meanwhile, the tensors are those of another subgraph of the file."""
        outer = self.source, self._values, self.layer
        self.source, self._values = body, {}
        try:
            for name, value in zip(body.inputs, inputs, strict=True):
                self.give(name, value)
            yield
        finally:
            self.source, self._values, self.layer = outer

    def draft(self) -> Graph:
        """The layers so far, to ask an engine about."""
        return Graph("onnx", "", (), (), tuple(self.layers), self.tensors, self.constants, details=DETAILS)

    def finish(self) -> Graph:
        source = self.source
        try:
            for name in source.inputs:
                self.lowered(name)
            for name in dict.fromkeys(source.outputs):
                self._expose(self.lowered(name), name)
            state = tuple(map(self._state, source.state))
        except Refusal as refusal:  # of a tensor that no layer touches
            raise ModelError(f"Cannot lower {source.name!r} to onnx: {refusal}.") from None
        graph = replace(super().finish(), details=DETAILS, state=state, tensors=self.tensors)
        graph = optimize(graph, Evaluator(), Optimization())[0]
        return replace(graph, tensors={**graph.tensors, **self._lost_ranks(graph)})

    def _constant(self, info: TensorInfo) -> Value:
        """It refers to the file's bytes where ONNX stores it as TFLite does."""
        source, shape = self.source, stored_shape(info)
        weight, dtype = source.constants[info.name], np.dtype(_WIDENED.get(str(info.dtype), info.dtype))
        name = info.name if source is self._model else self.new_name(info.name)
        length = math.prod(shape) * dtype.itemsize
        if "sparsity" in info.details or dtype != info.dtype or dtype.kind == "b" or weight.length != length:

            def decoded() -> Any:
                array = constant_value(source, info.name)
                return array.view(np.uint8) != 0 if dtype.kind == "b" else array

            name = self.store_computed(name, dtype, shape, decoded)
        else:
            self.store(TensorInfo(name, dtype, shape), weight)
        data = self.constants[name].view() if length <= SMALL_WEIGHT_BYTES else None
        return Value(
            self, name, dtype, shape, None if data is None else np.frombuffer(data, dtype).reshape(shape)
        )

    def _expose(self, value: Value, name: str) -> None:
        if value.name != name:
            self.emit("Identity", [value.name], [replace(value.info, name=name)])

    def _state(self, state: State) -> State:
        before = self.value(self.source.tensors[state.before])
        after = self.new_name(f"{state.before}/next")
        self._expose(self.lowered(state.after), after)
        return State(before.name, after, state.initial)

    def _lost_ranks(self, graph: Graph) -> Mapping[str, TensorInfo]:
        """ONNX's inference gives none after a loop, and its checker wants one for each output."""
        return {name: self.tensors[name] for name in graph.results if graph.tensors[name].shape is None}


def _checked(info: TensorInfo) -> TensorInfo:
    if info.dtype is None:
        raise Refusal(f"{info.name!r} is a resource or a list, not a tensor")
    if info.dtype.name not in _WIDENED and (info.dtype.kind not in "biuf" or not info.can_cross):
        kind = "string" if info.dtype.kind == "O" else info.dtype
        raise Refusal(f"{info.name!r} has the type {kind}, which is not lowered")
    if "quantization" in info.details:
        raise Refusal(f"{info.name!r} is quantized in blocks, which is not lowered")
    return info
