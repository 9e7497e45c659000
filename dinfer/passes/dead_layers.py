"""Removes layers that affect neither an output nor any state."""

from dinfer.dialects import Trait, get_dialect
from dinfer.graph import Graph


def remove_dead_layers(graph: Graph) -> Graph:
    dialect = get_dialect(graph.dialect)
    needed = set(graph.results)
    updated_in_place = {state.before for state in graph.state if state.before == state.after}
    live = []
    for layer in reversed(graph.layers):
        if (
            not needed.isdisjoint(layer.writes)
            or not updated_in_place.isdisjoint(layer.inputs)
            or Trait.HIDDEN_STATE in dialect.traits(graph, layer)
        ):
            live.append(layer)
            needed.update(layer.reads)
    return graph if len(live) == len(graph.layers) else graph.with_layers(reversed(live))
