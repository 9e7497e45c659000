"""Estimates, from shapes alone, of each layer's work and each tensor's size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.compiler.planner.units import Unit
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Layer, Shape

# Work is counted in multiply-accumulates. These are what other things cost on a CPU, roughly.
_PER_ELEMENT_WRITTEN = 8
_PER_LAYER = 20_000
WORK_PER_SECOND = 2e10
"""Roughly, for a tuned engine on one core."""


@dataclass(frozen=True)
class Costs:
    work: Mapping[Layer, float]
    bytes: Mapping[str, int]
    heavy: frozenset[Layer]
    """The layers at which engines start a fused pattern."""
    peak_bytes: Mapping[str, int] = field(default_factory=dict)
    """Of the tensors that are known to grow beyond their typical size."""

    @classmethod
    def uniform(cls, graph: Graph) -> "Costs":
        """For a plan with no boundary, which needs no estimate."""
        return cls(dict.fromkeys(graph.layers, 1.0), {}, frozenset())

    def of_unit(self, unit: Unit) -> float:
        return sum(self.work[layer] for layer in unit.layers)


def estimate_costs(graph: Graph, input_shapes: Mapping[str, Shape]) -> Costs:
    dialect = get_dialect(graph.dialect)
    shapes = dialect.typical_shapes(graph, input_shapes)
    heavy = frozenset(layer for layer in graph.layers if Trait.HEAVY in dialect.traits(graph, layer))

    def work(layer: Layer) -> float:
        inputs, outputs = (
            [shapes.get(name, ()) for name in names] for names in (layer.inputs, layer.outputs)
        )
        total = _PER_LAYER + _PER_ELEMENT_WRITTEN * sum(map(math.prod, outputs))
        if layer in heavy:
            total += dialect.multiplies(layer, [*inputs, (), (), ()], outputs)
        # How often a body runs is unknown. It reads its weights at least once.
        for body in layer.bodies:
            total += _PER_LAYER * len(body.layers) + sum(weight.length for weight in body.weights())
        return total

    return Costs({layer: work(layer) for layer in graph.layers}, tensor_bytes(graph, shapes), heavy)


def tensor_bytes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {
        name: math.prod(shapes.get(name, ())) * (4 if info.dtype is None else info.dtype.itemsize)
        for name, info in graph.tensors.items()
    }
