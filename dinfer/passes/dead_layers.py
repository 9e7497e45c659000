"""Removes layers that affect neither an output nor any state."""

from dinfer.graph import Graph
from dinfer.passes.effects import has_effects


def remove_dead_layers(graph: Graph) -> Graph:
    needed = set(graph.results)
    live = []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.writes) or has_effects(graph, layer):
            live.append(layer)
            needed.update(layer.reads)
    return graph if len(live) == len(graph.layers) else graph.with_layers(reversed(live))
