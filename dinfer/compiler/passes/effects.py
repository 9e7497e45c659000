"""Layers that matter for more than their results."""

from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Layer


def has_effects(graph: Graph, layer: Layer) -> bool:
    """Whether the layer may change state, so that it has to run though nothing reads what it writes."""
    return Trait.HIDDEN_STATE in get_dialect(graph.dialect).traits(graph, layer) or any(
        state.before == state.after and state.before in layer.inputs for state in graph.state
    )
