"""Lets the signatures of one file share their variables, though each runs as a model of its own.

A signature assigns each such variable from a further input as it begins, and reads it into a further
output as it ends. Its own layers stay as they are, whatever they do with the variable.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.dialects.tflite.tensors import decode, stored_shape
from dinfer.ir.dialects.tflite.variables import VariableId, handles_of, value_of
from dinfer.ir.graph import STRING, Array, Graph, Layer, SharedVariable, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames


class _Access(NamedTuple):
    variable: VariableId
    info: TensorInfo
    assigns: bool
    in_setup: bool
    constant: Weight | None


class _Variable(NamedTuple):
    id: VariableId
    info: TensorInfo
    """Of the input that gives it."""
    initial: Array
    flag: str
    """The input that says whether a sequence has set it yet. One that starts as a constant needs none."""


def share_variables(graphs: Mapping[str, Graph]) -> Mapping[str, Graph]:
    accesses = {key: list(_accesses(graph, {}, in_setup=False)) for key, graph in graphs.items()}
    every = [access for own in accesses.values() for access in own]
    users = Counter(v for own in accesses.values() for v in {a.variable for a in own if not a.in_setup})
    assigned = dict.fromkeys(access.variable for access in every if access.assigns and not access.in_setup)
    names = UniqueNames(name for graph in graphs.values() for name in graph.tensors)
    variables = [
        _describe(variable, [access for access in every if access.variable == variable], names)
        for variable in assigned
        if users[variable] > 1
    ]
    if not variables:
        return graphs
    return {key: _with_variables(graph, variables, accesses[key], names) for key, graph in graphs.items()}


def _accesses(graph: Graph, handles: dict[str, VariableId], in_setup: bool) -> Iterator[_Access]:
    """`handles` has the graph's inputs that are variables, and gains its other tensors that are."""
    handles |= handles_of(graph)
    for layer in graph.layers:
        if layer.op_type in ("READ_VARIABLE", "ASSIGN_VARIABLE") and layer.inputs[0] in handles:
            value, assigns = value_of(layer), layer.op_type == "ASSIGN_VARIABLE"
            yield _Access(
                handles[layer.inputs[0]], graph.tensors[value], assigns, in_setup, graph.constants.get(value)
            )
        for body in layer.bodies:
            operands = zip(body.inputs[::-1], layer.inputs[::-1], strict=False)  # an IF keeps its condition
            inner = {name: handles[operand] for name, operand in operands if operand in handles}
            yield from _accesses(body, inner, in_setup or layer.op_type == "CALL_ONCE")
            results = zip(layer.outputs, body.outputs, strict=False)
            handles |= {name: inner[result] for name, result in results if result in inner}


def _describe(variable: VariableId, accesses: Sequence[_Access], names: UniqueNames) -> _Variable:
    name, like = names.claim(variable[1].decode(errors="replace") or "variable"), accesses[0].info
    assert like.dtype is not None
    shape = like.static_shape if all(access.info.shape == like.shape for access in accesses) else None
    info = TensorInfo(name, like.dtype, shape, like.quantization)
    starts = [access for access in accesses if access.assigns and access.in_setup]
    if starts and all(start.constant for start in starts) and (first := starts[0].constant):
        return _Variable(variable, info, np.array(decode(starts[0].info, first)), "")
    unused = np.full(stored_shape(info), b"" if like.dtype == STRING else 0, like.dtype)
    return _Variable(variable, info, unused, names.claim(f"{name}/is_set"))


def _with_variables(
    graph: Graph, variables: Sequence[_Variable], accesses: Sequence[_Access], names: UniqueNames
) -> Graph:
    used = {access.variable for access in accesses if not access.in_setup}
    infos, constants = dict(graph.tensors), dict(graph.constants)
    first: list[Layer] = []
    last: list[Layer] = []
    shared: list[SharedVariable] = []

    def declare(like: TensorInfo, suffix: str) -> str:
        name = names.claim(f"{like.name}/{suffix}")
        infos[name] = replace(like, name=name)
        return name

    for variable in variables:
        given, after, is_set = variable.info.name, "", ""
        if variable.id in used:
            infos[given] = variable.info
            handle = declare(_handle(given), "handle")
            first.append(_open(variable.id, handle))
            if variable.flag:
                infos[variable.flag] = TensorInfo(variable.flag, np.dtype(bool), ())
                first.append(_assign_if_set(variable, handle, infos))
            else:
                first.append(_assign(handle, given))
            # A computed start is passed on too, since it may be random.
            if any(
                a.variable == variable.id and a.assigns and (variable.flag or not a.in_setup)
                for a in accesses
            ):
                after = declare(variable.info, "after")
                last.append(Layer(after, "tflite.READ_VARIABLE", (handle,), (after,)))
                if variable.flag:
                    is_set = declare(infos[variable.flag], "after")
                    constants[is_set] = Weight.of(np.array(True))
        shared.append(SharedVariable(given, after, variable.initial))
        if variable.flag:
            shared.append(SharedVariable(variable.flag, is_set, np.array(False)))

    start = max((i + 1 for i, layer in enumerate(graph.layers) if layer.op_type == "CALL_ONCE"), default=0)
    return replace(
        graph,
        inputs=(*graph.inputs, *(each.before for each in shared if each.before in infos)),
        outputs=(*graph.outputs, *(each.after for each in shared if each.after)),
        layers=(*graph.layers[:start], *first, *graph.layers[start:], *last),
        tensors=infos,
        constants=constants,
        shared_variables=tuple(shared),
    )


def _handle(name: str) -> TensorInfo:
    return TensorInfo(name, None, (), details={"type": schema.TensorType.RESOURCE})


def _open(variable: VariableId, handle: str) -> Layer:
    options = dict(zip(("container", "shared_name"), variable, strict=True))
    return Layer(handle, "tflite.VAR_HANDLE", (), (handle,), options, details={"options": "VarHandleOptions"})


def _assign(handle: str, value: str) -> Layer:
    return Layer(f"{handle}/assign", "tflite.ASSIGN_VARIABLE", (handle, value), ())


def _assign_if_set(variable: _Variable, handle: str, infos: Mapping[str, TensorInfo]) -> Layer:
    given, layers = variable.info.name, (_open(variable.id, handle), _assign(handle, variable.info.name))
    then = Graph("tflite", "set", (given,), (), layers, {name: infos[name] for name in (given, handle)})
    branches = {"then_subgraph_index": then, "else_subgraph_index": then.with_layers(())}
    operands = variable.flag, given
    return Layer(f"{handle}/assign", "tflite.IF", operands, (), branches, details={"options": "IfOptions"})
