"""A decoder's plan as a model whose every run is one step of some streams.

A sequence of that model is a group of streams. Each has a slot in it, and a step names its slots.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinfer.ir.graph import Graph, TensorInfo
from dinfer.ir.graph.decoder import Decoder, decoder_of
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Destination, PartitionSpec, Wiring

TOKENS = "step/tokens"
"""[rows, new tokens]"""
SLOTS = "step/slots"
"""[rows]"""
LENGTHS = "step/lengths"
"""For every slot of the group, the tokens that its cache has before the step. With 0 it is free."""
SAMPLING = "step/sampling"
"""[rows, 3]: the temperature, top_p, and a random draw from 0 to 1."""
NEXT = "step/next"
"""[rows]: the token that is chosen for each."""

INPUTS = {
    name: TensorInfo(name, np.dtype(dtype), shape)
    for name, dtype, shape in (
        (TOKENS, np.int64, (None, None)),
        (SLOTS, np.int64, (None,)),
        (LENGTHS, np.int64, (None,)),
        (SAMPLING, np.float64, (None, 3)),
    )
}
_NEXT_INFO = TensorInfo(NEXT, np.dtype(np.int64), (None,))

OWN_INPUTS = "own_inputs"
"""In the `details` of a partition that takes steps: those of the decoder's inputs that its layers read."""


def as_steps(
    graph: Graph, wiring: Wiring, specs: Sequence[PartitionSpec]
) -> tuple[Wiring, Sequence[PartitionSpec]]:
    """Each partition makes its own mask and positions, and the last chooses the token. Only for a decoder."""
    if (decoder := decoder_of(graph)) is None:
        return wiring, specs
    stages = {
        to.partition: to.stage for each in (wiring.feeds, *(s.destinations for s in specs)) for to in each
    }
    feeds = tuple(Destination(stages[spec.key.position], spec.key.position, tuple(INPUTS)) for spec in specs)
    outputs = {NEXT: _NEXT_INFO, decoder.logits: graph.tensors[decoder.logits]}
    outside = Graph(graph.dialect, graph.name, tuple(INPUTS), tuple(outputs), (), INPUTS | outputs)
    stepped = [_stepped(spec, decoder, graph.inputs) for spec in specs]
    return replace(wiring, signature=Signature(outside), feeds=feeds, stateful=True, defaults={}), stepped


def _stepped(spec: PartitionSpec, decoder: Decoder, fed: Sequence[str]) -> PartitionSpec:
    own = spec.subgraph
    subgraph = replace(
        own,
        inputs=(*(name for name in own.inputs if name not in fed), *INPUTS),
        tensors={**own.tensors, **INPUTS},
        details={**own.details, OWN_INPUTS: tuple(name for name in own.inputs if name in fed)},
    )
    results = (*spec.results, NEXT) if decoder.logits in spec.results else spec.results
    return replace(spec, subgraph=subgraph, results=results)
