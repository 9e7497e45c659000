"""Cancels a conversion to a wider float against the one back. The other way round rounds, and so stays."""

import numpy as np

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.graph import Graph, Layer

_WIDENINGS = {
    (np.dtype(narrow), np.dtype(wide))
    for narrow, wide in (("float16", "float32"), ("float16", "float64"), ("float32", "float64"))
}


def cancel_conversions(graph: Graph) -> Graph:
    return sweep(graph, _cancel)


def _cancel(editor: Editor, second: Layer) -> None:
    graph, is_conversion = editor.graph, editor.patterns.precision.is_conversion
    first = editor.producer(second, second.inputs[0]) if is_conversion(graph, second) else None
    if first is None or not is_conversion(graph, first):
        return
    names = (first.inputs[0], second.inputs[0], second.outputs[0])
    source, middle, result = (graph.tensors[name].dtype for name in names)
    if (source, middle) in _WIDENINGS and result is not None and result == source:
        editor.bypass(second, first.inputs[:1])
