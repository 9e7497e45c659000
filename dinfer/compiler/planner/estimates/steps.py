"""What a decoder's steps cost, in time and in memory."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinfer.compiler.planner.estimates.costs import Costs, estimate_costs, tensor_bytes
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Array, Graph, Layer, Shape, State, Weight
from dinfer.ir.graph.decoder import PIECE, Decoder
from dinfer.ir.graph.order import post_order

_TYPICAL_COLUMNS = 256
_SCORE_BYTES = 4


def step_shapes(graph: Graph, decoder: Decoder, rows: int, new: int, columns: int) -> dict[str, Shape]:
    """Of the inputs and the cache. An export may allow only one row, or one new token."""
    declared = graph.tensors[decoder.tokens].shape or ()
    rows, new = (dim if isinstance(dim, int) else n for dim, n in zip(declared, (rows, new), strict=True))
    inputs = {
        decoder.tokens: (rows, new),
        decoder.positions: (rows, new),
        decoder.mask: (rows, columns + new),
        decoder.columns: (1,),
    }
    cache = {state.before: _cache_shape(state, rows, columns) for state in graph.state}
    return {name: inputs[name] for name in graph.inputs} | cache


def first_step(graph: Graph, decoder: Decoder) -> dict[str, Array]:
    """The inputs for one token and an empty cache, which is what a decoder is timed on."""
    shapes = step_shapes(graph, decoder, 1, 1, 0)
    return {
        n: np.full(shapes[n], n in (decoder.tokens, decoder.mask), graph.tensors[n].dtype)
        for n in graph.inputs
    }


def step_costs(graph: Graph, decoder: Decoder) -> Costs:
    """For one token, a product takes as long as reading its weights. A byte costs about a multiplication."""
    columns = min(_TYPICAL_COLUMNS, decoder.max_context - 1)
    costs = estimate_costs(_at(graph, decoder, columns), step_shapes(graph, decoder, 1, 1, columns))
    fixed = set(graph.constants)
    for layer in graph.layers:
        if fixed.issuperset(layer.reads):
            fixed.update(layer.writes)

    def weight_bytes(layer: Layer) -> int:
        own = filter(fixed.__contains__, layer.reads)
        reached = post_order(own, lambda name: graph.producers[name].reads if name in graph.producers else ())
        return sum(graph.constants[name].length for name in reached if name in graph.constants)

    work = dict(costs.work)
    for layer in costs.heavy:
        work[layer] = weight_bytes(layer) or work[layer]
    for state in graph.state if decoder.in_place else ():
        if writer := graph.producers.get(state.after):  # it reads its cache, and writes hardly any of it
            work[writer] = 2 * costs.bytes[state.before]
    return replace(costs, work=work, peak_bytes=_peak_bytes(graph, decoder))


def _peak_bytes(graph: Graph, decoder: Decoder) -> Mapping[str, int]:
    """The most that each tensor takes: in a token of every stream, or in a long prompt's last piece."""
    piece = decoder.max_context if decoder.mixes_tokens else min(PIECE, decoder.max_context)
    peaks = dict.fromkeys(graph.tensors, 0)
    for rows, new in (1 if decoder.mixes_tokens else decoder.max_streams, 1), (1, piece):
        columns = decoder.max_context - new
        given = step_shapes(graph, decoder, rows, new, columns)
        shapes = get_dialect(graph.dialect).typical_shapes(_at(graph, decoder, columns), given)
        sizes = tensor_bytes(graph, shapes)
        for state in graph.state:
            sizes[state.after] = 0
            if decoder.in_place:  # its operator has no tensor for the scores, which it holds all the same
                queries = (
                    math.prod(shapes[graph.producers[state.after].outputs[0]]) // given[state.before][-1]
                )
                sizes[state.after] = queries * decoder.max_context * _SCORE_BYTES
        peaks = {name: max(peak, sizes[name]) for name, peak in peaks.items()}
    return peaks


def _at(graph: Graph, decoder: Decoder, columns: int) -> Graph:
    """With the cache's columns as a constant, since shapes are computed from that."""
    if not decoder.columns:
        return graph
    return replace(
        graph, constants={**graph.constants, decoder.columns: Weight.of(np.array([columns], np.int64))}
    )


def _cache_shape(state: State, rows: int, columns: int) -> Shape:
    first, *others = state.initial_shape or ()
    return (rows * first, *(size or columns for size in others))
