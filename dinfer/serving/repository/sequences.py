"""Holds a model to the state and the control inputs of its config.pbtxt."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from dinfer.errors import ModelError, listing
from dinfer.ir.graph import STRING, Graph, Shape, State, TensorInfo, Weight, format_shape
from dinfer.ir.graph.strings import pack_strings
from dinfer.runtime.wire.datatypes import DATATYPES, DTYPES
from dinfer.serving.gateway.catalogue import Control
from dinfer.serving.gateway.contract import Sizes
from dinfer.serving.repository.entries import ListedState, Listing

_MOST_STATE_BYTES = 1 << 31
_EMPTY_STRING_BYTES = 4


def bind_sequences(graph: Graph, listed: Listing) -> tuple[Graph, tuple[Control, ...]]:
    """The graph with its state, and the controls by the model's own names and shapes."""
    if not listed.made_inputs:
        return graph, ()
    inputs = Counter([*listed.made_inputs, *(each.name for each in listed.inputs)])
    for name in listed.made_inputs:
        if inputs[name] > 1:
            _refuse(f"sequence_batching makes the input {name[:200]!r}, so it may be named only there, once")
    batch = (1,) * bool(listed.max_batch_size)
    controls = tuple(_control(graph, each, batch) for each in listed.controls)
    graph = _with_controls(graph, controls)
    if not listed.states:
        return graph, controls
    if graph.dialect != "onnx":
        raise ModelError("Its config uses sequence_batching.state, which only an ONNX model may have.")
    from dinfer.ir.dialects.onnx.state import with_state  # a TFLite model's server never imports ONNX

    states = [_state(graph, each, batch) for each in listed.states]
    return with_state(graph, states, [each.name for each in listed.outputs]), controls


def with_listed_sizes(graph: Graph, listed: Listing, controls: Sequence[Control]) -> Graph:
    """The state and controls of a bound graph with their listed sizes, from which an output's may follow."""
    batch = (None,) * bool(listed.max_batch_size)
    stated: dict[str, Sizes] = {each.input: (*batch, *each.dims) for each in listed.states}
    stated |= {each.tensor: (*batch, *each.shape[len(batch) :]) for each in controls}
    tensors = dict(graph.tensors)
    for name, sizes in stated.items():
        if (own := tensors[name].shape) != ():
            shape = tuple(
                dim if size is None else size for size, dim in zip(sizes, own or sizes, strict=True)
            )
            tensors[name] = replace(tensors[name], shape=shape)
    return replace(graph, tensors=tensors)


def _control(graph: Graph, control: Control, batch: Shape) -> Control:
    """Triton gives it one rank only. Any shape of one element means the same."""
    name = graph.input_aliases.get(control.tensor, control.tensor)
    info = _find(graph, "input", name, DTYPES[control.datatype], "control_input")
    shape = (*batch, *control.shape) if info.shape is None else (1,) * len(info.shape)
    if not info.admits(shape):
        _refuse(f"the control_input {name!r} has one element, but is {format_shape(info.shape)} in the model")
    return control._replace(tensor=name, shape=shape)


def _with_controls(graph: Graph, controls: Sequence[Control]) -> Graph:
    """Their defaults make a run a whole sequence, since tuning and warming up have no gateway."""
    infos, values = dict(graph.optional_inputs), dict(graph.defaults)
    for each in controls:
        dtype = DTYPES[each.datatype]
        infos[each.tensor] = replace(graph.tensors[each.tensor], shape=each.shape, optional=True)
        if each.kind == "id":
            values[each.tensor] = np.full(each.shape, b"1" if dtype == STRING else 1, dtype)
        else:
            values[each.tensor] = np.frombuffer(each.values[True], dtype).reshape(each.shape)
    return replace(graph, optional_inputs=infos, defaults=values, controls=tuple(x.tensor for x in controls))


def _state(graph: Graph, state: ListedState, batch: Shape) -> State:
    before = _find(graph, "input", state.input, state.dtype, "state")
    after = _find(graph, "output", state.output, state.dtype, "state")
    sizes: Sizes = (*batch, *state.dims)
    if before.shape == () and sizes == (1,):  # Triton has no tensor without `dims`
        sizes = ()
    for info in (before, after):
        if not _agree(info, sizes):
            _refuse(
                f"the state {info.name!r} is {format_shape(info.shape)} in the model, "
                f"but max_batch_size and its dims make it {format_shape(sizes)}"
            )
    if state.initial_dims is not None:
        shape = (*batch, *state.initial_dims)[: len(sizes)]
    elif (default := graph.defaults.get(before.name)) is not None:
        data = pack_strings(default) if state.dtype == STRING else default.tobytes()
        return State(before.name, after.name, Weight.of(data), default.shape)
    else:  # Triton makes each free size 1, and leaves the values undefined
        pairs = zip(sizes, before.shape or sizes, strict=True)
        shape = tuple(next((size for size in pair if isinstance(size, int)), 1) for pair in pairs)
    if not before.admits(shape):
        _refuse(
            f"the state {before.name!r} is {format_shape(before.shape)} in the model, "
            f"but its initial_state is {list(shape)}"
        )
    if state.initial_data is not None:
        return State(before.name, after.name, Weight.of(state.initial_data), shape)
    length = math.prod(shape) * (_EMPTY_STRING_BYTES if state.dtype == STRING else state.dtype.itemsize)
    if length > _MOST_STATE_BYTES:
        _refuse(f"the state {before.name!r} would start as {list(shape)}, which is over the limit of 2 GiB")
    return State(before.name, after.name, Weight.computed(np.zeros(length, np.uint8)), shape)


def _find(graph: Graph, side: str, name: str, dtype: np.dtype[Any], field: str) -> TensorInfo:
    names = graph.inputs if side == "input" else graph.outputs
    if name not in names:
        _refuse(f"it has no {side} {name[:200]!r} for a {field}; its {side}s are {listing(names)}")
    info = graph.tensors[name]
    if (info.dtype is not None or info.details) and (info.dtype is None or info.dtype != dtype):
        found = "not a tensor" if info.dtype is None else DATATYPES.get(info.dtype, info.dtype)
        _refuse(f"the {field} {name!r} is {found} in the model, but is listed as {DATATYPES[dtype]}")
    return info


def _agree(info: TensorInfo, sizes: Sizes) -> bool:
    if info.shape is None:
        return True
    return len(info.shape) == len(sizes) and all(
        size is None or not isinstance(own, int) or own == size
        for own, size in zip(info.shape, sizes, strict=True)
    )


def _refuse(problem: str) -> NoReturn:
    raise ModelError(f"The model contradicts its config.pbtxt: {problem}.")
