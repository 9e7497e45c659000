"""A decoder's blocks, found by where its cache is read and how few tensors pass between two such places."""

import itertools
from collections.abc import Sequence

from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Layer


def find_blocks(graph: Graph, layers: Sequence[Layer]) -> list[Sequence[Layer]]:
    """The embedding, each block, and the vocabulary's product. `layers` are those that are not carried."""
    dialect, widths = get_dialect(graph.dialect), _widths(graph, layers)
    cuts, start = [0], 1
    for first, last in _landmarks(graph, layers):
        # A block begins no later than the products that its cache is made from.
        heavy = (i for i in range(first, start - 1, -1) if Trait.HEAVY in dialect.traits(graph, layers[i]))
        if places := range(next(heavy, first), start - 1, -1):
            cuts.append(min(places, key=widths.__getitem__))
        start = last + 1
    return [layers[begin:end] for begin, end in itertools.pairwise([*cuts, len(layers)])]


def _landmarks(graph: Graph, layers: Sequence[Layer]) -> list[tuple[int, int]]:
    """For each block, the places of the first and the last layer that read its cache. Then the logits'."""
    cache = {state.before for state in graph.state}
    depths: dict[str, int] = {}  # the most such layers on a path to each tensor
    places: dict[int, list[int]] = {}
    for place, layer in enumerate(layers):
        depth = max((depths.get(name, 0) for name in layer.reads), default=0)
        if not cache.isdisjoint(layer.reads) or graph.outputs[0] in layer.writes:
            places.setdefault(depth := depth + 1, []).append(place)
        depths.update(dict.fromkeys(layer.writes, depth))
    return sorted((found[0], found[-1]) for found in places.values())


def _widths(graph: Graph, layers: Sequence[Layer]) -> list[int]:
    """How many tensors would cross a cut just before each layer."""
    last_read = {name: place for place, layer in enumerate(layers) for name in layer.reads}
    change = [0] * (len(layers) + 1)
    for place, layer in enumerate(layers):
        for name in filter(last_read.__contains__, layer.writes):
            change[place + 1] += 1
            change[last_read[name] + 1] -= 1
    return list(itertools.accumulate(change))
