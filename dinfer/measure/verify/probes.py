"""Splits a graph into probes: the smallest subgraphs that run alone as they do in the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.passes.quantized_groups import quantized_groups
from dinfer.compiler.planner.carried import CarriedLayers
from dinfer.compiler.planner.units import Bond, find_bonds, find_units
from dinfer.ir.dialects import Trait, get_dialect, initial_value
from dinfer.ir.graph import Array, Graph, Layer


@dataclass(frozen=True, eq=False)
class Probe:
    layer: Layer
    """The one that it is known by."""
    own: tuple[Layer, ...]
    """That layer and those that cannot be parted from it. The others in `graph` only prepare operands."""
    graph: Graph

    def graph_for(self, inputs: Mapping[str, Array]) -> Graph:
        """Inside a model, a tensor's stated shape may be absent, or only a placeholder."""
        tensors = dict(self.graph.tensors)
        for name, array in inputs.items():
            if tensors[name].can_cross and (
                tensors[name].shape is None or not tensors[name].admits(array.shape)
            ):
                tensors[name] = replace(tensors[name], shape=array.shape, details={})
        return replace(self.graph, tensors=tensors)


def with_state_as_inputs(graph: Graph) -> tuple[Graph, dict[str, Array]]:
    """The graph with its state as inputs and outputs, and the values that those inputs start with.

    What a layer leaves for the next run is then compared too. State that is updated in place stays.
    """
    passed_on = [state for state in graph.state if state.before != state.after]
    initial = {state.before: initial_value(graph, state) for state in passed_on}
    opened = replace(
        graph,
        inputs=(*graph.inputs, *initial),
        outputs=(*graph.outputs, *(state.after for state in passed_on)),
        state=tuple(state for state in graph.state if state not in passed_on),
    )
    return opened, initial


def split_into_probes(graph: Graph) -> list[Probe]:
    """In a running order that keeps few tensors alive.

    An engine fuses Dequantize, a layer and Quantize into one integer kernel, so they make one probe. Unlike
    the planner, this gives each reader its own Dequantize, or a whole residual block would be one probe.
    """
    traits = {layer: get_dialect(graph.dialect).traits(graph, layer) for layer in graph.layers}
    position = {layer: index for index, layer in enumerate(graph.layers)}
    carried, fused = CarriedLayers(graph, {"any": {}}, Evaluator()), quantized_groups(graph)
    layers = [layer for layer in graph.layers if layer not in carried]
    bonds = [bond for bond in find_bonds(graph, layers) if not bond.breakable]
    bonds += _fusions(graph, layers, fused, traits)

    probes = []
    for unit in find_units(graph, layers, bonds):
        sources = (graph.producers.get(name) for x in unit.layers if x.name in fused for name in x.reads)
        members = {*unit.layers, *(x for x in sources if x and _leads_in(graph, x, traits))}
        members.update(carried.needed_by(members, "any")[0])
        known_by = next((x for x in unit.layers if Trait.HEAVY in traits[x]), unit.layers[0])
        ordered = sorted(members, key=position.__getitem__)
        subgraph = graph.subgraph(ordered, _results(graph, unit.layers), known_by.name)
        probes.append(Probe(known_by, tuple(unit.layers), subgraph))
    return probes


def _fusions(
    graph: Graph, layers: Sequence[Layer], fused: frozenset[str], traits: Mapping[Layer, Trait]
) -> Iterator[Bond]:
    for layer in layers:
        if layer.name in fused:
            readers = (reader for name in layer.writes for reader in graph.consumers.get(name, ()))
            ends = [
                reader
                for reader in readers
                if Trait.QUANTIZE in traits[reader]
                or (Trait.ACTIVATION in traits[reader] and reader.name in fused)
            ]
            yield Bond([layer, *ends], "a quantize/dequantize group")


def _leads_in(graph: Graph, layer: Layer, traits: Mapping[Layer, Trait]) -> bool:
    """A Dequantize whose operands can be handed to it."""
    held = {state.before for state in graph.state}
    return Trait.DEQUANTIZE in traits[layer] and all(
        graph.tensors[name].can_cross and name not in held for name in layer.reads
    )


def _results(graph: Graph, own: Sequence[Layer]) -> list[str]:
    """What the rest of the model uses, or else every tensor that the layers write."""
    inside = set(own)
    written = [name for layer in own for name in layer.writes if graph.tensors[name].can_cross]
    used = [n for n in written if n in graph.outputs or not inside.issuperset(graph.consumers.get(n, ()))]
    return used or written
