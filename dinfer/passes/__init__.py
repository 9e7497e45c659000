"""Rewrites that keep a graph's answers. Each returns the very graph it was given if it changes nothing."""

from functools import partial

from dinfer.backend.evaluator import Evaluator
from dinfer.graph import Graph
from dinfer.passes.dead_layers import remove_dead_layers
from dinfer.passes.fold_constants import fold_constants
from dinfer.passes.identities import remove_identities

__all__ = ["optimize"]

# Each round can reveal shapes for the next to fold. The bound keeps planning linear in the layers.
MAX_ROUNDS = 6


def optimize(graph: Graph, evaluator: Evaluator) -> Graph:
    rewrites = (remove_dead_layers, remove_identities, partial(fold_constants, evaluator=evaluator))
    for _ in range(MAX_ROUNDS):
        before = graph
        for rewrite in rewrites:
            graph = rewrite(graph)
        if graph is before:
            return graph
    return remove_dead_layers(graph)
