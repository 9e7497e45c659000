"""One partition of a decoder. Its backend sees an ordinary graph, with the cache as inputs and outputs."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dinfer.backend import Workload
from dinfer.ir.graph import Array, Graph
from dinfer.ir.graph.decoder import CACHE_GROWS, DECODER, Decoder, decoder_of
from dinfer.runtime.decoding import steps
from dinfer.runtime.decoding.caches import AppendedCache, CacheTensor, InPlaceCache
from dinfer.runtime.decoding.sampling import sample


def compile_steps(subgraph: Graph, compile_plain: Callable[[Graph], Workload]) -> Workload:
    """Any subgraph but a decoder's that takes steps is compiled as it is."""
    if steps.OWN_INPUTS not in subgraph.details or (decoder := decoder_of(subgraph)) is None:
        return compile_plain(subgraph)
    crossing = (name for name in subgraph.inputs if name not in steps.INPUTS)
    details = {key: each for key, each in subgraph.details.items() if key not in (DECODER, steps.OWN_INPUTS)}
    plain = replace(
        subgraph,
        inputs=(*crossing, *subgraph.details[steps.OWN_INPUTS], *(each.before for each in subgraph.state)),
        outputs=(*subgraph.outputs, *(each.after for each in subgraph.state)),
        tensors={name: info for name, info in subgraph.tensors.items() if name not in steps.INPUTS},
        state=(),
        details={**details, CACHE_GROWS: not decoder.in_place},
    )
    return _Stage(subgraph, decoder, compile_plain(plain))


class _Stage(Workload):
    def __init__(self, subgraph: Graph, decoder: Decoder, workload: Workload) -> None:
        self._decoder, self._workload, self._outputs = decoder, workload, subgraph.outputs
        self._own = {name: subgraph.tensors[name].dtype for name in subgraph.details[steps.OWN_INPUTS]}
        self._tensors = [CacheTensor.of(subgraph, state) for state in subgraph.state]
        self._is_in_place = decoder.in_place and workload.in_place({}) is not None

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        decoder, state = self._decoder, {} if state is None else state
        if "cache" not in state:
            kind = InPlaceCache if self._is_in_place else AppendedCache
            state["cache"] = kind(self._workload, self._tensors, decoder)
        tokens, slots, lengths = inputs[steps.TOKENS], inputs[steps.SLOTS], inputs[steps.LENGTHS]
        given = {name: array for name, array in inputs.items() if name not in steps.INPUTS}
        for name, dtype in self._own.items():
            given[name] = np.asarray(self._make(name, tokens, lengths[slots, None]), dtype)
        results = state["cache"].run(given, slots.tolist(), lengths.tolist())
        kept = {name: results[name] for name in self._outputs}
        if decoder.logits in kept:
            kept[steps.NEXT] = sample(kept[decoder.logits][:, -1], inputs[steps.SAMPLING])
        return kept

    def _make(self, name: str, tokens: Array, past: Array) -> Array:
        """`past` is a column, with the tokens that each row has in the cache."""
        decoder, new, columns = self._decoder, tokens.shape[1], past.max()
        if name == decoder.positions:
            return past + np.arange(new)
        if name == decoder.columns:
            return np.array([columns])
        if name == decoder.mask:
            places = np.arange(columns + new)
            return np.asarray(places < past + new if decoder.in_place else places >= columns - past)
        return tokens
