"""The table, and a layer as its rules see it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from dinfer.compiler.lowering import Lowering, Refusal
from dinfer.compiler.lowering.tosa import INT32, TosaBuilder, Value
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.compiler.lowering.tosa.builder import UNSIGNED_SHIFT
from dinfer.errors import listing
from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.graph import Array, Layer

LOWERING = Lowering(TosaBuilder)


class Node:
    def __init__(self, builder: TosaBuilder, layer: Layer) -> None:
        self.builder, self.layer = builder, layer
        self.op_type, self.opset = layer.op_type, opsets.version(builder.source)
        self.unread = set(layer.attributes)

    @property
    def x(self) -> Value:
        return self.input(0)

    @property
    def inputs(self) -> list[Value]:
        return list(map(self.builder.read, self.layer.inputs))

    def has(self, place: int) -> bool:
        return any(self.layer.inputs[place : place + 1])

    def input(self, place: int) -> Value:
        return self.builder.read(self.layer.inputs[place])

    def optional(self, place: int) -> Value | None:
        return self.input(place) if self.has(place) else None

    def numeric(self, place: int) -> Value:
        """With its true values, so for uint8 as int32."""
        x = self.input(place)
        return cast(x, INT32) + UNSIGNED_SHIFT if self.is_unsigned(self.layer.inputs[place]) else x

    def constant(self, place: int, role: str) -> Array:
        return self.builder.value_of(self.layer.inputs[place], role)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute. Text comes as a str."""
        self.unread.discard(name)
        value = self.layer.attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def numbers(self, name: str, place: int) -> list[Any]:
        """A list, perhaps empty: an attribute in early opsets, and a constant operand in later ones."""
        given = self.constant(place, f"`{name}`") if self.has(place) else self.get(name, ())
        return list(np.ravel(given).tolist())

    def is_unsigned(self, name: str) -> bool:
        """Such a tensor is held with 128 taken off."""
        return bool(self.builder.source.tensors[name].dtype == np.uint8)


F = TypeVar("F", bound=Callable[[Node], Value | Sequence[Value]])


def rule(*op_types: str) -> Callable[[F], F]:
    """Registers a function from a node to its results.

    An attribute that it does not read is a refusal, so one that a later opset adds is never dropped unseen.
    """

    def register(function: F) -> F:
        @LOWERING.rule(*op_types)
        def build(builder: TosaBuilder, layer: Layer) -> None:
            node = Node(builder, layer)
            if node.opset < opsets.NUMPY_BROADCASTING:
                raise Refusal(
                    f"its opset is {node.opset}, and the rules begin at {opsets.NUMPY_BROADCASTING}"
                )
            returned = function(node)
            results = [returned] if isinstance(returned, Value) else returned
            if node.unread:
                raise Refusal(f"its attribute {listing(sorted(node.unread))} is not lowered")
            if any(layer.outputs[len(results) :]):
                raise Refusal("only its first output is lowered")
            builder.write_all(layer.outputs[: len(results)], results)

        return function

    return register
