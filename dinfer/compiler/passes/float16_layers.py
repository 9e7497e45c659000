"""Layers whose precision an engine chooses by their neighbours, so that a rewrite would change it."""

import numpy as np

from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Graph


def float16_layers(graph: Graph) -> frozenset[str]:
    """The names of all that read or write float16, if the engine runs any of them in float32."""
    if not get_dialect(graph.dialect).patterns.precision.float32_layers(graph):
        return frozenset()
    halves = {name for name, info in graph.tensors.items() if info.dtype == np.float16}
    return frozenset(x.name for x in graph.layers if not halves.isdisjoint(x.reads + x.writes))
