"""Folds a Pad into the convolution or pool after it, where that layer's own padding acts the same."""

from dataclasses import replace

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer


def fold_pads(graph: Graph) -> Graph:
    return sweep(graph, _fold)


def _fold(editor: Editor, layer: Layer) -> None:
    windows = editor.patterns.windows
    pad = editor.producer(layer, layer.inputs[0]) if layer.inputs else None
    if pad is None or (padding := windows.padding(editor.graph, pad)) is None:
        return
    unpadded = replace(layer, inputs=(pad.inputs[0], *layer.inputs[1:]))
    if folded := windows.with_padding(editor.graph, unpadded, padding, editor.shapes):
        editor.substitute(layer, (folded, (pad, layer)))
