"""Turns pieces into partitions: subgraphs that stand alone, with a MemCopy at every boundary."""

from collections.abc import Sequence
from dataclasses import replace

from dinfer.graph import BOUNDARY_INPUTS, Graph, Layer
from dinfer.planner.carried import CarriedLayers
from dinfer.planner.plan import MEM_COPY, Partition
from dinfer.planner.stages import Piece


def build_partitions(graph: Graph, pieces: Sequence[Piece], carried: CarriedLayers) -> tuple[Partition, ...]:
    position = {layer: index for index, layer in enumerate(graph.layers)}
    home = {
        layer: index for index, piece in enumerate(pieces) for unit in piece.units for layer in unit.layers
    }
    wanted = set(graph.outputs)
    partitions = []
    for index, piece in enumerate(pieces):
        own = [layer for unit in piece.units for layer in unit.layers]
        extra, constants = carried.needed_by(own, piece.backend)
        outputs = [
            name
            for layer in own
            for name in layer.writes
            if name in wanted or any(home[reader] != index for reader in graph.consumers.get(name, ()))
        ]
        layers = sorted(own + extra, key=position.__getitem__)
        subgraph = graph.subgraph(layers, outputs, f"partition {index}")
        subgraph = replace(
            subgraph,
            inputs=tuple(name for name in subgraph.inputs if name not in constants),
            outputs=(*outputs, *(state.before for state in subgraph.state if state.before in wanted)),
            constants={**subgraph.constants, **constants},
        )
        crossing = tuple(name for name in subgraph.inputs if name in graph.producers)
        subgraph = replace(subgraph, details={**subgraph.details, BOUNDARY_INPUTS: crossing})
        copies = tuple(
            Layer(name, MEM_COPY, (name,), (name,), {"source": home[graph.producers[name]]})
            for name in crossing
        )
        partitions.append(Partition(index, piece.backend, piece.stage, subgraph, copies))
    return tuple(partitions)
