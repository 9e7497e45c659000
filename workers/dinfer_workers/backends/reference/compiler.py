"""Turns a graph into a program: builds each kernel, and evaluates what depends only on constants."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, cast

from dinfer.errors import Error, InputError, brief
from dinfer.ir.dialects import Trait, constant_value, get_dialect, initial_value
from dinfer.ir.graph import Array, Graph, Layer, TensorInfo
from dinfer_workers.backends.reference.kernel import Body, Kernel, Refusal, Site, kernel_table
from dinfer_workers.backends.reference.program import MEMORY, Program, Step, plain_booleans, read_only


class Scope:
    """The tensors that the layers of one graph can see. While planning, none has a value."""

    def __init__(self, model: Graph, tensors: Mapping[str, TensorInfo], planning: bool = False) -> None:
        self.model = model
        self.tensors = tensors
        self.planning = planning
        self.variables = {item.before for item in model.state}
        self.values: dict[str, Any] = {}

    def constant(self, name: str) -> Array | None:
        return self.values.get(name)

    def body(self, graph: Graph, captures: Sequence[str]) -> Body:
        layered = cast(list[MutableMapping[str, TensorInfo]], [graph.tensors, self.tensors])
        inner = Scope(self.model, ChainMap(*layered), self.planning)
        inner.variables = {item.before for item in graph.state}
        # The captures are those of all the layer's bodies. This one may use such a name for its own.
        own = {*graph.inputs, *graph.constants, *graph.producers}
        inner.values = {
            name: self.values[name] for name in captures if name in self.values and name not in own
        }
        program = compile_graph(graph, inner)
        input_names, output_names = graph.inputs, graph.outputs
        # The key must not keep the graph, and so its file, alive.
        key, state = id(graph), {item.before: item.after for item in graph.state}
        initial = {} if self.planning else initial_state(graph)
        wanted = (*output_names, *state.values())

        def call(inputs: Sequence[Any], captured: Sequence[Any]) -> tuple[Any, ...]:
            feeds = {name: value for name, value in zip(captures, captured, strict=True) if name not in own}
            feeds.update(zip(input_names, inputs, strict=True))
            if state:
                feeds.update(feeds[MEMORY].get(key, initial))
            values = program.run(feeds, wanted)
            if state:
                feeds[MEMORY][key] = {old: read_only(values[new].copy()) for old, new in state.items()}
            return tuple(values[name] for name in output_names)

        return call


def initial_state(graph: Graph) -> dict[str, Array]:
    return {item.before: read_only(initial_value(graph, item).copy()) for item in graph.state}


def compile_graph(graph: Graph, scope: Scope) -> Program:
    values = scope.values
    steps: list[Step] = []
    kept = set(graph.results)

    def load(names: Sequence[str]) -> None:
        for name in names:
            if name in graph.constants and name not in values and not scope.planning:
                value = constant_value(graph, name).copy()  # no view may pin the file
                values[name] = read_only(plain_booleans(value))

    for layer in graph.layers:
        load(layer.reads)
        traits = get_dialect(graph.dialect).traits(graph, layer)
        remembers = Trait.HIDDEN_STATE in traits or _has_stateful_body(layer)
        step = _build_step(layer, scope, remembers)
        is_constant = not scope.planning and all(name in values for name in layer.reads)
        is_pure = not (remembers or Trait.RANDOM in traits)
        if not (is_constant and is_pure and _fold(graph, layer, step, scope)):
            steps.append(step)
            kept.update(step.reads)
        # One at a time, so that a model's weights are never all held in both raw and prepared form.
        for name in layer.reads:
            if name not in kept and graph.consumers[name][-1] is layer:
                values.pop(name, None)
    load(tuple(graph.results))
    return Program(steps, {name: value for name, value in values.items() if name in kept})


def _has_stateful_body(layer: Layer) -> bool:
    """Such state ends with the layer, so no dialect calls it hidden. Between turns it lies in the memory."""
    return any(body.state for inner in layer.walk() for body in inner.bodies)


def _build_step(layer: Layer, scope: Scope, remembers: bool) -> Step:
    if remembers:
        layer = replace(layer, captures=(*layer.captures, MEMORY))
    site = Site(layer, scope)
    try:
        kernel = kernel_table(scope.model.dialect).build(site)
    except Refusal as refusal:
        raise Refusal(f"layer {layer.name!r} ({layer.op_type}): {refusal}") from None
    except (ValueError, IndexError) as error:
        raise InputError(f"Layer {layer.name!r} has an invalid constant: {brief(error, 300)}") from error
    if stateful_bodies := [id(body) for body in layer.bodies if body.state]:
        kernel = _forgetting(kernel, stateful_bodies)
    operands = ("" if index in site.absorbed else name for index, name in enumerate(layer.inputs))
    return Step(
        name=layer.name,
        op=layer.op_type,
        kernel=kernel,
        reads=(*operands, *layer.captures),
        writes=(*layer.outputs, *site.updated),
        dtypes=(*site.output_dtypes, *(scope.tensors[name].dtype for name in site.updated)),
    )


def _forgetting(kernel: Kernel, keys: Sequence[int]) -> Kernel:
    """As in LiteRT, a body's own state lasts from one turn of a loop to the next, and no longer."""

    def run(*operands: Any) -> Any:
        results = kernel(*operands)
        for key in keys:
            operands[-1].pop(key, None)
        return results

    return run


def _fold(graph: Graph, layer: Layer, step: Step, scope: Scope) -> bool:
    try:
        step.execute(scope.values)
    except Error:
        if graph is scope.model:
            raise
        return False  # a body may never run, and then its failure is nobody's
    scope.values.update({name: read_only(scope.values[name]) for name in layer.writes})
    return True
