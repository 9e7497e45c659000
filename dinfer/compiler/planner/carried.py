"""Layers that only prepare a constant, such as the Dequantize before a weight.

They are not assigned. Each partition that needs one gets its own, so no weight crosses a boundary.
So it is with a decoder's masks, positions and sizes, which each partition makes from inputs of its own.
"""

from collections.abc import Iterable, Mapping

from dinfer.backend.evaluator import Evaluator
from dinfer.errors import ModelError, listing
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import STRING, Graph, Layer, Weight
from dinfer.ir.graph.decoder import decoder_of
from dinfer.ir.graph.order import post_order


class CarriedLayers:
    def __init__(self, graph: Graph, refusals: Mapping[str, Mapping[str, str]], evaluator: Evaluator) -> None:
        self._graph, self._refusals, self._evaluator = graph, refusals, evaluator
        self._producers: dict[str, Layer] = {}
        self._computable = set(graph.constants)
        self._values: dict[str, Weight] = {}
        dialect = get_dialect(graph.dialect)
        any_refused = any(refusals.values())
        # A constant has its tensor's type, which would round what the engine holds in float32.
        in_float32 = dialect.patterns.precision.float32_layers(graph) if any_refused else ()
        tokens = decoder.tokens if (decoder := decoder_of(graph)) else None
        at_hand = {*graph.constants, *(graph.inputs if decoder else ())}
        for layer in graph.layers:
            if (
                not all(name in at_hand or name in self._producers for name in layer.reads)
                or dialect.traits(graph, layer) & (Trait.RANDOM | Trait.HIDDEN_STATE)
                or (tokens in layer.reads and Trait.SHAPE_OF not in dialect.traits(graph, layer))
                or any(name in graph.results or graph.tensors[name].dtype is None for name in layer.writes)
            ):
                continue
            if any_refused and layer.name not in in_float32 and self._can_compute(layer):
                self._computable.update(layer.writes)
            elif any(layer.name in refused for refused in refusals.values()):
                continue
            self._producers.update(dict.fromkeys(layer.writes, layer))

    def __contains__(self, layer: Layer) -> bool:
        return any(name in self._producers for name in layer.writes)

    def needed_by(self, layers: Iterable[Layer], backend: str) -> tuple[list[Layer], dict[str, Weight]]:
        """The carried layers to add to a partition, and the results of those that its backend refuses."""
        refused = self._refusals[backend]
        reached = post_order(layers, lambda layer: [s for s in self._sources(layer) if s.name not in refused])
        constants = {
            name: self._value(name)
            for layer in reached
            for name in layer.reads
            if name in self._producers and self._producers[name].name in refused
        }
        return [layer for layer in reached if layer in self], constants

    def with_sources(self, layers: Iterable[Layer]) -> list[Layer]:
        """These, and the carried layers that they need."""
        return post_order(layers, self._sources)

    def _sources(self, layer: Layer) -> list[Layer]:
        return [self._producers[name] for name in layer.reads if name in self._producers]

    def _can_compute(self, layer: Layer) -> bool:
        infos = [self._graph.tensors[name] for name in layer.writes]
        return (
            not layer.bodies
            and self._computable.issuperset(layer.reads)
            and all(
                info.can_cross and info.dtype != STRING and info.static_shape is not None for info in infos
            )
            and self._evaluator.supports(self._graph.subgraph([layer], layer.writes))
        )

    def _value(self, name: str) -> Weight:
        if name not in self._values:
            layers = post_order([self._producers[name]], self._sources)
            values = self._evaluator.evaluate(self._graph.subgraph(layers, [name]))
            if values is None:
                raise ModelError(
                    f"The constant {name!r} cannot be computed from {listing(x.name for x in layers)}."
                )
            self._values[name] = Weight.computed(values[name])
        return self._values[name]
