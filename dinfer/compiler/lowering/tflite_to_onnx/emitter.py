"""Emits ONNX layers. ONNX's own inference checks each one, and gives the types and shapes of its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx
from onnx import numpy_helper, shape_inference

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.compiler.lowering.tflite_to_onnx.value import Operand, Size, Value
from dinfer.errors import brief
from dinfer.ir.dialects.onnx.tensors import read_type, write_type
from dinfer.ir.dialects.onnx.writer import to_node
from dinfer.ir.graph import SMALL_WEIGHT_BYTES, Array, Graph, Layer, TensorInfo

# The first with Gelu. From the next on, onnxruntime's own rewrites fail on some int8 graphs.
OPSET = 20
DETAILS = {"ir_version": 9, "opsets": {"": OPSET}}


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
