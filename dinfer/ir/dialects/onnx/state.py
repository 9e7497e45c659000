"""ONNX has no state, so a model passes it as pairs of an input and an output."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dinfer.ir.graph import Graph, Layer, State
from dinfer.ir.graph.names import UniqueNames, names_in
from dinfer.ir.graph.order import post_order


def with_state(graph: Graph, states: Sequence[State], shown: Collection[str] = ()) -> Graph:
    """Each state's `before` stops being an input, and its `after` an output, unless that is in `shown`."""
    taken = {state.before for state in states}
    hidden = {state.after for state in states}.difference(shown)
    typed = {  # what otherwise only its engine could type
        state.after: replace(info, dtype=graph.tensors[state.before].dtype)
        for state in states
        if (info := graph.tensors[state.after]).dtype is None
    }
    return replace(
        graph,
        inputs=tuple(name for name in graph.inputs if name not in taken),
        outputs=tuple(name for name in graph.outputs if name not in hidden),
        tensors={**graph.tensors, **typed},
        state=(*graph.state, *states),
        optional_inputs={name: info for name, info in graph.optional_inputs.items() if name not in taken},
        defaults={name: value for name, value in graph.defaults.items() if name not in taken},
    )


def isolate_state(graph: Graph) -> Graph:
    if not graph.state:
        return graph
    names, tensors = UniqueNames(names_in(graph)), dict(graph.tensors)

    def copy_of(name: str) -> Layer:
        copy = names.claim(f"{name}/copy")
        tensors[copy] = replace(tensors[name], name=copy)
        return Layer(copy, "onnx.Identity", (name,), (copy,))

    first, last, states = [], [], []
    renamed: dict[Layer, dict[str, str]] = {}
    written: set[str] = set()
    for state in graph.state:
        if late := _late_readers(graph, state):
            first.append(copy_of(state.before))
            for layer in late:
                renamed.setdefault(layer, {})[state.before] = first[-1].name
        if state.after not in graph.producers or state.after in written:
            last.append(copy_of(state.after))
            state = replace(state, after=last[-1].name)
        written.add(state.after)
        states.append(state)
    layers = (
        replace(layer, inputs=tuple(renamed[layer].get(name, name) for name in layer.inputs))
        if layer in renamed
        else layer
        for layer in graph.layers
    )
    return replace(graph, layers=(*first, *layers, *last), tensors=tensors, state=tuple(states))


def _late_readers(graph: Graph, state: State) -> list[Layer]:
    """Those that follow other layers, and that the state's next value does not depend on."""

    def sources(layer: Layer) -> list[Layer]:
        return [graph.producers[name] for name in layer.reads if name in graph.producers]

    writer = graph.producers.get(state.after)
    readers = [x for x in graph.consumers.get(state.before, ()) if x is not writer and sources(x)]
    needed = set(post_order([writer], sources)) if readers and writer else set()
    return [layer for layer in readers if layer not in needed and state.before not in layer.captures]
