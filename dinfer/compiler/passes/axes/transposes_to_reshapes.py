"""Turns a transpose that moves no data, only axes of size one, into a reshape."""

from dinfer.compiler.passes.axes.reshape_target import reshape_target
from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer


def transposes_to_reshapes(graph: Graph) -> Graph:
    return sweep(graph, _convert)


def _convert(editor: Editor, layer: Layer) -> None:
    order = editor.patterns.layout.permutation(editor.graph, layer)
    if order is None or not editor.may_rewrite(layer):
        return
    if order == tuple(range(len(order))) and editor.bypass(layer, layer.inputs[:1]):
        return
    shape = editor.shapes.get(layer.inputs[0])
    if shape is None or len(shape) != len(order):
        return
    long_axes = [axis for axis in order if shape[axis] != 1]
    target = reshape_target(tuple(shape[axis] for axis in order))
    if long_axes != sorted(long_axes) or target is None:
        return
    if reshape := editor.patterns.layout.as_reshape(
        editor.graph, layer, layer.inputs[0], target, editor.store
    ):
        editor.substitute(layer, (reshape, [layer]))
