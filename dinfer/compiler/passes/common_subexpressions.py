"""Keeps one of any layers that do the same to the same operands: equal siblings, and so equal chains."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects import Trait
from dinfer.ir.dialects.constants import is_plain_constant
from dinfer.ir.graph import Graph, Layer

# Each reader keeps its own Dequantize, since an engine fuses the two.
_NEVER_MERGED = Trait.RANDOM | Trait.HIDDEN_STATE | Trait.DEQUANTIZE


def merge_common_subexpressions(graph: Graph) -> Graph:
    first_of: dict[Hashable, Layer] = {}

    def merge(editor: Editor, layer: Layer) -> None:
        if layer.bodies or not all(graph.tensors[name].can_cross for name in layer.writes):
            return
        twin = first_of.setdefault(_computation(graph, layer), layer)
        if twin is layer or editor.dialect.traits(graph, layer) & _NEVER_MERGED:
            return
        if editor.may_rewrite(layer) and editor.may_rewrite(twin):
            editor.bypass(layer, twin.writes, survivor=twin)

    return sweep(graph, merge)


def _computation(graph: Graph, layer: Layer) -> Hashable:
    """Equal for layers with equal results. The types of those count: TFLite reads options from them."""
    results = [graph.tensors[name] if name else None for name in layer.outputs]
    return (
        layer.op,
        layer.hint,
        tuple(_operand(graph, name) for name in layer.inputs),
        layer.captures,
        tuple((key, _option(value)) for key, value in sorted(layer.attributes.items())),
        repr(layer.details),
        tuple(info and (info.dtype, info.static_shape, info.quantization) for info in results),
    )


def _operand(graph: Graph, name: str) -> Hashable:
    """Exporters repeat a small constant under many names. Comparing large ones would mean reading them."""
    if not is_plain_constant(graph, name) or not graph.constants[name].is_small:
        return name
    info = graph.tensors[name]
    return info.dtype, info.shape, info.quantization, bytes(graph.constants[name].view())


def _option(value: Any) -> Hashable:
    # By its text, since 0.0 and -0.0 are equal but do not act alike.
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)
