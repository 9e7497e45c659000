"""The table, and the form of its rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.table import Lowering
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.ir.graph import Graph, Layer

Rule: TypeAlias = Callable[[OnnxBuilder], Value | Sequence[Value]]
"""Gives a layer's results. For a quantized one, it gives either the stored integers or the real numbers."""


class _Table(Lowering[OnnxBuilder]):
    def dry_run(self, graph: Graph) -> tuple[Mapping[str, str], Graph]:
        """The refusals, and a draft with the ONNX layers that the others become. Those have `origins`."""
        builder = OnnxBuilder(graph, dry_run=True)
        return self._apply(builder), builder.draft()

    def inline(self, b: OnnxBuilder, body: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Lowers another subgraph of the file, and gives its outputs."""
        if not isinstance(body, Graph) or body.state:
            raise Refusal("its body is missing, or has variables")
        with b.inside(body, inputs):
            for layer in body.layers:
                if reason := self._try(b, layer):
                    raise Refusal(f"in its body, {layer.name!r} is refused: {reason}")
            return [b.lowered(name) for name in body.outputs]


LOWERING = _Table(OnnxBuilder)


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(build: Rule) -> Rule:
        @LOWERING.rule(*op_types)
        def apply(b: OnnxBuilder, layer: Layer) -> None:
            b.layer = layer
            results = build(b)
            for name, value in zip(
                layer.outputs, [results] if isinstance(results, Value) else results, strict=True
            ):
                b.give(name, value)

        return build

    return register
