"""Boundaries in a float16 model. What an engine holds in float32 crosses as float32.

The partition on each side gets a conversion, and the names of its layers that run in float32. A backend
that computes so takes the conversions as leaving the value as it is. Any other rounds, as it does anyway.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.patterns import IN_FLOAT32
from dinfer.ir.graph import BOUNDARY_INPUTS, Graph, Layer, TensorInfo
from dinfer.ir.graph.names import UniqueNames, names_in


class WideBoundaries:
    def __init__(self, graph: Graph, support: Callable[[str, Graph], Mapping[str, str]]) -> None:
        """`support` gives the refusals of the backend that has that name."""
        self._graph, self._precision = graph, get_dialect(graph.dialect).patterns.precision
        self._layers = self._precision.float32_layers(graph)
        self._name_for = cache(UniqueNames(names_in(graph) if self._layers else ()).claim)
        self.singles = {
            name: self._name_for(f"{name}/fp32")
            for layer in graph.layers
            if layer.name in self._layers
            for name in layer.writes
            if graph.tensors[name].dtype == np.float16
            and any(reader.name in self._layers for reader in graph.consumers.get(name, ()))
        }
        """Each float16 tensor that is written and read in float32, to the name under which it crosses."""
        self._can_convert = cache(lambda backend: not support(backend, self._probe()))

    def between(self, backends_at: Callable[[str], Collection[str]]) -> set[str]:
        """The tensors that cross as float32, given the backends on the two sides of each that crosses."""
        return {name for name in self.singles if all(map(self._can_convert, backends_at(name)))}

    def applied(self, subgraph: Graph, wide: Collection[str]) -> Graph:
        """A partition that takes and gives those of the `wide` tensors that cross as float32."""
        if not self._layers or len(subgraph.layers) == len(self._graph.layers):
            return subgraph
        own, crossing = set(subgraph.layers), subgraph.details[BOUNDARY_INPUTS]
        leaving = [n for n in subgraph.outputs if not own.issuperset(self._graph.consumers.get(n, ()))]
        taken, given = ({n: self._single(n) for n in names if n in wide} for names in (crossing, leaving))
        before = [self._conversion(single, self._graph.tensors[name]) for name, single in taken.items()]
        after = [self._conversion(self._graph.tensors[name], single) for name, single in given.items()]
        in_float32 = (*before, *(x for x in subgraph.layers if x.name in self._layers), *after)
        kept = (name for name in subgraph.outputs if name not in given or name in self._graph.outputs)

        def renamed(names: Collection[str]) -> tuple[str, ...]:
            return tuple(taken[name].name if name in taken else name for name in names)

        return replace(
            subgraph,
            inputs=renamed(subgraph.inputs),
            outputs=(*kept, *(single.name for single in given.values())),
            layers=(*before, *subgraph.layers, *after),
            tensors={**subgraph.tensors, **{x.name: x for x in (*taken.values(), *given.values())}},
            details={
                **subgraph.details,
                BOUNDARY_INPUTS: renamed(crossing),
                IN_FLOAT32: tuple(layer.name for layer in in_float32),
            },
        )

    def _single(self, name: str) -> TensorInfo:
        return replace(self._graph.tensors[name], name=self.singles[name], dtype=np.dtype(np.float32))

    def _conversion(self, source: TensorInfo, result: TensorInfo) -> Layer:
        return self._precision.conversion(self._name_for(f"{result.name}/boundary"), source, result)

    def _probe(self) -> Graph:
        """The two conversions, of one of the model's tensors."""
        name = next(iter(self.singles))
        single, half = self._single(name), self._graph.tensors[name]
        again = replace(single, name=f"{single.name}/again")
        layers = (self._conversion(single, half), self._conversion(half, again))
        tensors = {info.name: info for info in (single, half, again)}
        details = {**self._graph.details, IN_FLOAT32: tuple(layer.name for layer in layers)}
        return Graph(
            self._graph.dialect, "probe", (single.name,), (again.name,), layers, tensors, details=details
        )
