"""Drops a broadcast before an elementwise layer that would broadcast as far by itself."""

from collections.abc import Sequence
from dataclasses import replace

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.graph import Graph, Layer, Shape


def drop_broadcasts(graph: Graph) -> Graph:
    return sweep(graph, _drop)


def _drop(editor: Editor, layer: Layer) -> None:
    elementwise = editor.patterns.elementwise
    if len(layer.inputs) < 2 or not elementwise.is_elementwise(editor.graph, layer):
        return
    inputs, dropped = list(layer.inputs), []
    for place, name in enumerate(layer.inputs):
        broadcast = editor.producer(layer, name)
        if broadcast is None or (target := elementwise.broadcast_target(editor.graph, broadcast)) is None:
            continue
        without = [*inputs[:place], broadcast.inputs[0], *inputs[place + 1 :]]
        if _reach([editor.shapes.get(operand, ()) for operand in without], target):
            inputs = without
            dropped.append(broadcast)
    if dropped:
        editor.substitute(layer, (replace(layer, inputs=tuple(inputs)), (*dropped, layer)))


def _reach(shapes: Sequence[KnownShape], target: Shape) -> bool:
    """Whether operands of these shapes give a result at least as large as `target`, along every axis."""
    return all(
        any(len(shape) >= depth and size in (1, shape[-depth]) for shape in shapes)
        for depth, size in enumerate(reversed(target), start=1)
    )
