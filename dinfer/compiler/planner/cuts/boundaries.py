"""Turns pieces into partitions: subgraphs that stand alone, with a MemCopy at every boundary."""

from collections.abc import Sequence
from dataclasses import replace

from dinfer.compiler.planner.carried import CarriedLayers
from dinfer.compiler.planner.cuts.float16 import WideBoundaries
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.compiler.planner.plan import MEM_COPY, Partition
from dinfer.compiler.planner.units import Unit
from dinfer.ir.graph import BOUNDARY_INPUTS, Graph, Layer


def build_partitions(
    graph: Graph, pieces: Sequence[Piece], carried: CarriedLayers, boundaries: WideBoundaries
) -> tuple[Partition, ...]:
    home = {
        layer: index for index, piece in enumerate(pieces) for unit in piece.units for layer in unit.layers
    }

    def backends_at(name: str) -> set[str]:
        sides = {home[layer] for layer in (graph.producers[name], *graph.consumers[name]) if layer in home}
        return {pieces[index].backend for index in sides} if len(sides) > 1 else set()

    wide = boundaries.between(backends_at)
    partitions = []
    sources: dict[str, int] = {}
    for index, piece in enumerate(pieces):
        subgraph = cut_out(graph, piece.units, piece.backend, carried, f"partition {index}")
        subgraph = boundaries.applied(subgraph, wide)
        sources.update(dict.fromkeys(subgraph.outputs, index))
        copies = tuple(
            Layer(name, MEM_COPY, (name,), (name,), {"source": sources[name]})
            for name in subgraph.details[BOUNDARY_INPUTS]
        )
        partitions.append(Partition(index, piece.backend, piece.stage, subgraph, copies))
    return tuple(partitions)


def cut_out(graph: Graph, units: Sequence[Unit], backend: str, carried: CarriedLayers, name: str) -> Graph:
    own = [layer for unit in units for layer in unit.layers]
    inside, wanted = set(own), set(graph.outputs)
    extra, constants = carried.needed_by(own, backend)
    outputs = [
        tensor
        for layer in own
        for tensor in layer.writes
        if tensor in wanted or not inside.issuperset(graph.consumers.get(tensor, ()))
    ]
    subgraph = graph.subgraph(sorted(own + extra, key=graph.positions.__getitem__), outputs, name)
    inputs = tuple(tensor for tensor in subgraph.inputs if tensor not in constants)
    return replace(
        subgraph,
        inputs=inputs,
        outputs=(*outputs, *(state.before for state in subgraph.state if state.before in wanted)),
        constants={**subgraph.constants, **constants},
        details={**subgraph.details, BOUNDARY_INPUTS: tuple(t for t in inputs if t in graph.producers)},
    )
