"""Turns a Maximum and a Minimum with constant limits, in either order, into a clamp."""

import math

import numpy as np

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects.constants import plain_number
from dinfer.ir.graph import Graph, Layer


def form_clamps(graph: Graph) -> Graph:
    return sweep(graph, _form)


def _form(editor: Editor, second: Layer) -> None:
    elementwise = editor.patterns.elementwise
    outer = _limit(editor, second)
    first = editor.feeder(second, outer[0]) if outer else None
    if outer is None or first is None or (inner := _limit(editor, first)) is None:
        return
    limits = {
        elementwise.extremum(editor.graph, x): limit for x, (_, limit) in ((first, inner), (second, outer))
    }
    if len(limits) != 2 or limits["max"] > limits["min"]:
        return
    if clamp := elementwise.as_clamp(
        editor.graph, second, inner[0], (limits["max"], limits["min"]), editor.store
    ):
        editor.substitute(second, (clamp, (first, second)))


def _is_ordinary(limit: float) -> bool:
    """A clamp at zero would not give the sign of -0."""
    return math.isfinite(limit) and (limit != 0 or math.copysign(1, limit) > 0)


def _limit(editor: Editor, layer: Layer) -> tuple[str, float] | None:
    """The data and the limit of a Maximum or Minimum of float32 with one number."""
    if editor.patterns.elementwise.extremum(editor.graph, layer) is None or len(layer.inputs) != 2:
        return None
    for data, other in (layer.inputs, layer.inputs[::-1]):
        limit, info = plain_number(editor.graph, other), editor.graph.tensors[other]
        if limit is not None and info.dtype == np.float32 and _is_ordinary(limit):
            adds_axes = len(info.shape or ()) > len(editor.shapes.get(data, ()))
            return None if adds_axes else (data, limit)
    return None
