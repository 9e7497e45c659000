"""Removes layers that only pass their input on."""

from dataclasses import replace

from dinfer.dialects import get_dialect
from dinfer.graph import Graph


def remove_identities(graph: Graph) -> Graph:
    dialect = get_dialect(graph.dialect)
    # Callers know results by name, and bodies what they capture.
    fixed_names = graph.results | {name for layer in graph.layers for name in layer.captures}
    updated_in_place = {state.before for state in graph.state if state.before == state.after}
    bypass: dict[str, str] = {}  # an identity's output, to the tensor that readers get in its place
    renamed: dict[str, str] = {}  # a tensor, to the fixed name that it takes over from an identity
    kept = []
    for layer in graph.layers:
        if dialect.is_identity(graph, layer) and layer.inputs[0] not in updated_in_place:
            source, result = bypass.get(layer.inputs[0], layer.inputs[0]), layer.outputs[0]
            if result not in fixed_names:
                bypass[result] = source
                continue
            if source in graph.producers and source not in fixed_names and source not in renamed:
                renamed[source] = result
                continue
        kept.append(layer)
    if len(kept) == len(graph.layers):
        return graph

    def resolve(names: tuple[str, ...]) -> tuple[str, ...]:
        sources = (bypass.get(name, name) for name in names)
        return tuple(renamed.get(name, name) for name in sources)

    # A result's declared shape may be stale, so one that layers now read takes its source's.
    moved = {
        result: replace(graph.tensors[source], name=result)
        for source, result in renamed.items()
        if len(graph.consumers[source]) > 1
    }
    return replace(graph, tensors={**graph.tensors, **moved}).with_layers(
        replace(layer, inputs=resolve(layer.inputs), outputs=resolve(layer.outputs)) for layer in kept
    )
