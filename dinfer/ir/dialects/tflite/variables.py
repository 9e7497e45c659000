"""Turns resource variables into explicit state, so that one interpreter can serve every sequence."""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.tflite.facts import VARIABLE_OPS
from dinfer.ir.graph import Graph, Layer, State, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames

VariableId = tuple[bytes, bytes]


def expose_state(graph: Graph) -> Graph:
    """Each read or assignment becomes a copy from or to a state tensor.

    That needs every variable to start as a constant, keep its shape and be used outside of bodies. A graph
    where this does not hold is left as it is, and its engine keeps the state.
    """
    setups = [layer.bodies[0] for layer in graph.layers if layer.op_type == "CALL_ONCE"]
    initial = _initial_values(setups[0]) if len(setups) == 1 else None
    if initial is None or not _has_plain_variables(graph, initial):
        return graph

    variables = handles_of(graph)
    names = UniqueNames(graph.tensors)
    infos, constants = dict(graph.tensors), {}
    first: dict[VariableId, str] = {}
    latest: dict[VariableId, str] = {}

    def new_version(variable: VariableId, like: str) -> str:
        name = names.claim(variable[1].decode(errors="replace") or "state")
        infos[name] = replace(infos[like], name=name)
        return name

    def copy(layer: Layer, source: str, result: str) -> Layer:
        shape, value = names.claim(f"{result}/shape"), np.array(infos[result].shape, np.int32)
        infos[shape] = TensorInfo(shape, value.dtype, value.shape)
        constants[shape] = Weight.of(value)
        return Layer(layer.name, "tflite.RESHAPE", (source, shape), (result,))

    layers = []
    for layer in graph.layers:
        if layer.op_type in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            variable, value = variables[layer.inputs[0]], value_of(layer)
            if variable not in first:
                first[variable] = latest[variable] = new_version(variable, value)
            if layer.op_type == "READ_VARIABLE":
                layers.append(copy(layer, latest[variable], value))
            else:
                latest[variable] = new_version(variable, value)
                layers.append(copy(layer, value, latest[variable]))
        elif layer.op_type not in ("CALL_ONCE", "VAR_HANDLE"):
            layers.append(layer)

    # A variable that is never assigned is a constant, and one that is assigned before any read is no state.
    read = {name for layer in layers for name in layer.reads}
    first = {variable: name for variable, name in first.items() if name in read}
    constants |= {name: initial[variable] for variable, name in first.items() if latest[variable] == name}
    state = [State(name, latest[v], initial[v]) for v, name in first.items() if latest[v] != name]
    return replace(graph, tensors=infos, state=(*graph.state, *state)).with_layers(layers, constants)


def handles_of(graph: Graph) -> dict[str, VariableId]:
    """The variable that each handle tensor stands for."""
    return {
        layer.outputs[0]: (layer.attributes.get("container", b""), layer.attributes.get("shared_name", b""))
        for layer in graph.layers
        if layer.op_type == "VAR_HANDLE"
    }


def value_of(access: Layer) -> str:
    return access.outputs[0] if access.op_type == "READ_VARIABLE" else access.inputs[1]


def _initial_values(setup: Graph) -> dict[VariableId, Weight] | None:
    variables = handles_of(setup)
    values = {}
    for layer in setup.layers:
        if layer.op_type == "VAR_HANDLE":
            continue
        if layer.op_type != "ASSIGN_VARIABLE" or layer.inputs[0] not in variables:
            return None
        if layer.inputs[1] not in setup.constants:
            return None
        values[variables[layer.inputs[0]]] = setup.constants[layer.inputs[1]]
    return values


def _has_plain_variables(graph: Graph, initial: dict[VariableId, Weight]) -> bool:
    variables = handles_of(graph)
    for layer in graph.layers:
        if layer.op_type in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            variable = variables.get(layer.inputs[0])
            if (
                variable not in initial
                or graph.tensors[value_of(layer)].static_bytes != initial[variable].length
            ):
                return False
        elif layer.op_type not in ("CALL_ONCE", "VAR_HANDLE"):
            uses_handle = any(name in variables for name in layer.reads)
            if uses_handle or any(inner.op_type in VARIABLE_OPS for inner in layer.walk()):
                return False
    return not any(name in variables for name in graph.outputs)
