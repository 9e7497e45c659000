"""Makes one reshape of several in a row, and none of those that end in the shape that they began with."""

from dataclasses import replace

from dinfer.compiler.passes.axes.reshape_target import reshape_target
from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer


def merge_reshapes(graph: Graph) -> Graph:
    return sweep(graph, _merge)


def _merge(editor: Editor, second: Layer) -> None:
    layout = editor.patterns.layout
    if not layout.is_reshape(editor.graph, second) or not editor.may_rewrite(second):
        return
    target = reshape_target(editor.shapes.get(second.outputs[0]))
    first = editor.producer(second, second.inputs[0])
    if first is not None and not layout.is_reshape(editor.graph, first):
        first = None
    for source in (second.inputs[0], *(first.inputs[:1] if first else ())):
        # With as many elements in both, one free size is equal too.
        restores = target is not None and target == reshape_target(editor.shapes.get(source))
        if restores and editor.bypass(second, [source]):
            return
    if first is None or not editor.is_private(second, second.inputs[0]):
        return
    merged = None
    if layout.states_shape(editor.graph, second):
        merged = replace(second, inputs=(first.inputs[0], *second.inputs[1:]))
    elif target is not None:
        merged = layout.as_reshape(editor.graph, second, first.inputs[0], target, editor.store)
    if merged is not None:
        editor.substitute(second, (merged, (first, second)))
