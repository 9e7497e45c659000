"""Cancels a transpose against its inverse, and makes one of any other two in a row."""

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer


def merge_transposes(graph: Graph) -> Graph:
    return sweep(graph, _merge)


def _merge(editor: Editor, second: Layer) -> None:
    layout = editor.patterns.layout
    outer = layout.permutation(editor.graph, second)
    if outer is None or (first := editor.producer(second, second.inputs[0])) is None:
        return
    inner = layout.permutation(editor.graph, first)
    if inner is None or len(inner) != len(outer):
        return
    order = tuple(inner[axis] for axis in outer)
    if order == tuple(range(len(order))) and editor.bypass(second, first.inputs[:1]):
        return
    if editor.is_private(second, second.inputs[0]):
        merged = layout.with_permutation(second, first.inputs[0], order, editor.store)
        editor.substitute(second, (merged, (first, second)))
