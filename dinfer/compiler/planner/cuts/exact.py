"""Where a quantized model can be cut with no change to its answers.

A cut through a pattern that the engine fuses, such as a layer normalization, changes the last digit of some
floats. A later layer that quantizes them turns that into whole steps, and the next such layer into more.
"""

import itertools
from collections.abc import Sequence

from dinfer.compiler.planner.units import Unit
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph, Layer
from dinfer.ir.graph.order import post_order


def exact_cuts(graph: Graph, units: Sequence[Unit]) -> list[bool]:
    """For each unit: whether a cut just before it is outside every pattern that leads to such a layer.

    It knows no patterns, only the tensors that none has inside it: what is quantized or multiplied by
    weights, and what is read both before and after a convolution or product.
    """
    traits = {layer: get_dialect(graph.dialect).traits(graph, layer) for layer in graph.layers}
    amplifiers = [layer for layer in graph.layers if Trait.AMPLIFIES_ROUNDING in traits[layer]]
    leading = set(
        post_order(amplifiers, lambda x: [graph.producers[n] for n in x.reads if n in graph.producers])
    )
    position = {layer: index for index, unit in enumerate(units) for layer in unit.layers}
    is_heavy = (any(Trait.HEAVY in traits[layer] for layer in unit.layers) for unit in units)
    heavy_before = [0, *itertools.accumulate(is_heavy)]

    def starts_a_pattern(reader: Layer) -> bool:
        # A product of two activations takes in the scaling and the transposes before it.
        has_weights = any(name in graph.constants for name in reader.reads)
        return Trait.AMPLIFIES_ROUNDING in traits[reader] or (Trait.HEAVY in traits[reader] and has_weights)

    change = [0] * (len(units) + 1)
    for layer, index in position.items():
        for name in layer.writes:
            readers, dtype = graph.consumers.get(name, ()), graph.tensors[name].dtype
            later = [position[x] for x in readers if x in leading and position.get(x, index) > index]
            if not later or dtype is None or dtype.kind != "f" or any(map(starts_a_pattern, readers)):
                continue
            places = [position[reader] for reader in readers if reader in position]
            if heavy_before[max(places)] <= heavy_before[min(places) + 1]:
                change[index + 1] += 1
                change[max(later) + 1] -= 1
    return [not crossing for crossing in itertools.accumulate(change[:-1])]
