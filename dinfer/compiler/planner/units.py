"""Units: the smallest groups of layers that no boundary may go through."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dinfer.compiler.planner.blocks import find_blocks
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Layer
from dinfer.ir.graph.decoder import decoder_of
from dinfer.ir.graph.order import post_order


@dataclass(frozen=True, eq=False)
class Bond:
    """Layers that belong in one partition."""

    layers: Sequence[Layer]
    what: str
    breakable: bool = False
    """A breakable bond keeps an engine's fused kernel. It gives way if no backend supports all of it."""


@dataclass(eq=False)
class Unit:
    layers: list[Layer]
    sources: list["Unit"] = field(default_factory=list, repr=False)


def find_bonds(graph: Graph, layers: Sequence[Layer]) -> list[Bond]:
    placed = set(layers)
    bonds = (
        Bond([layer for layer in bond.layers if layer in placed], bond.what, bond.breakable)
        for bond in _all_bonds(graph, layers)
    )
    return [bond for bond in bonds if len(set(bond.layers)) > 1]


def _all_bonds(graph: Graph, layers: Sequence[Layer]) -> Iterator[Bond]:
    dialect = get_dialect(graph.dialect)
    traits = {layer: dialect.traits(graph, layer) for layer in layers}

    def producer(name: str) -> list[Layer]:
        return [graph.producers[name]] if graph.producers.get(name) in traits else []

    def with_consumers(name: str) -> list[Layer]:
        return [*producer(name), *graph.consumers.get(name, ())]

    for block in find_blocks(graph, layers) if decoder_of(graph) else ():
        yield Bond(block, "a decoder's block", breakable=True)
    yield Bond([layer for layer in layers if Trait.HIDDEN_STATE in traits[layer]], "shared state")
    for state in graph.state:
        yield Bond(with_consumers(state.before) + producer(state.after), "shared state")
    for layer in layers:
        for name in layer.writes:
            if not graph.tensors[name].can_cross:
                yield Bond(with_consumers(name), "a value that is not a tensor of a type that NumPy has")
            elif traits[layer] & (Trait.DEQUANTIZE | Trait.OPENS_INTEGER_GROUP):
                yield Bond(with_consumers(name), "a quantize/dequantize group", breakable=True)
        if Trait.QUANTIZE in traits[layer]:
            group = [layer, *producer(layer.inputs[0])]
            if Trait.ACTIVATION in traits[group[-1]]:
                group += producer(group[-1].inputs[0])
            yield Bond(group, "a quantize/dequantize group", breakable=True)


def find_units(graph: Graph, layers: Sequence[Layer], bonds: Sequence[Bond]) -> list[Unit]:
    """Each unit is bonded layers and all that lies between them, or one free layer.

    They come in a running order that finishes one branch before it starts the next, which keeps few
    tensors alive at any point.
    """
    placed = set(layers)
    sources = {
        layer: [graph.producers[name] for name in layer.reads if graph.producers.get(name) in placed]
        for layer in layers
    }
    # With each bond as edges both ways, the units are the strongly connected components.
    backward = {layer: list(found) for layer, found in sources.items()}
    for bond in bonds:
        for first, second in itertools.pairwise(bond.layers):
            backward[first].append(second)
            backward[second].append(first)
    forward: dict[Layer, list[Layer]] = {layer: [] for layer in layers}
    for layer, found in backward.items():
        for source in found:
            forward[source].append(layer)
    position = {layer: index for index, layer in enumerate(layers)}
    unit_of: dict[Layer, Unit] = {}
    seen: set[Layer] = set()
    for layer in reversed(post_order(layers, backward.__getitem__)):
        if members := post_order([layer], forward.__getitem__, seen):
            unit_of.update(dict.fromkeys(members, Unit(sorted(members, key=position.__getitem__))))

    units = list(dict.fromkeys(unit_of[layer] for layer in layers))
    for unit in units:
        found_units = {unit_of[source] for layer in unit.layers for source in sources[layer]} - {unit}
        unit.sources = sorted(found_units, key=lambda source: position[source.layers[0]])
    consumed = {source for unit in units for source in unit.sources}
    return post_order([unit for unit in units if unit not in consumed], lambda unit: unit.sources)
