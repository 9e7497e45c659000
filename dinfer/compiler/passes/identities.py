"""Removes layers that only pass their input on."""

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer


def remove_identities(graph: Graph) -> Graph:
    return sweep(graph, _remove)


def _remove(editor: Editor, layer: Layer) -> None:
    if not editor.dialect.is_identity(editor.graph, layer):
        return
    # An engine keeps the one that gives a result, and a float16 layer before it may depend on that.
    if layer.outputs[0] in editor.graph.results and layer.name in editor.float16_layers:
        return
    # The dialect goes by the shapes that are declared, which those that are known overrule.
    declared = editor.graph.tensors[layer.outputs[0]].shape
    if editor.patterns.layout.is_reshape(editor.graph, layer) and any(
        editor.shapes.get(name, declared) != declared for name in (layer.inputs[0], layer.outputs[0])
    ):
        return
    editor.bypass(layer, layer.inputs[:1])
