"""Removes layers that affect neither an output nor any state."""

from dinfer.compiler.passes.effects import has_effects
from dinfer.ir.graph import Graph


def remove_dead_layers(graph: Graph) -> Graph:
    needed = set(graph.results)
    live = []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.writes) or has_effects(graph, layer):
            live.append(layer)
            needed.update(layer.reads)
    return graph if len(live) == len(graph.layers) else graph.with_layers(reversed(live))
