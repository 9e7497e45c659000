"""Checks an ensemble against the models of its steps. A step is named by its place, counted from 1."""

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from dinfer.errors import ModelError, listing
from dinfer.ir.graph import TensorInfo, format_shape
from dinfer.runtime.signature import Signature, lacks_batch_dimension
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.serving.gateway.catalogue import Policy, Step
from dinfer.serving.gateway.contract import Contract, Sizes, TensorSpec

DEEPEST_ENSEMBLE = 8  # as in the core


class Port(NamedTuple):
    name: str
    datatype: str
    shape: Sizes | None
    has_batch: bool
    """Whether the shape begins with a batch's dimension."""
    optional: bool


class Interface(NamedTuple):
    """All that an ensemble depends on in one version of a model."""

    inputs: Mapping[str, Port]
    """By each name that callers may use, as are the outputs."""
    outputs: Mapping[str, Port]
    max_batch_size: int
    """As its config states it."""
    decoupled: bool
    stateful: bool
    depth: int = 0
    """How many ensembles lie within each other here, with itself."""


Found = Sequence[Interface | str]
"""For each step, its model. Where there is none, a text that follows "but" says why."""


def interface_of(
    signature: Signature, policy: Policy, max_batch_size: int, stateful: bool, steps: Found
) -> Interface:
    """`signature` is as clients see it."""
    has_batch = bool(max_batch_size or (policy.max_batch != 0 and not lacks_batch_dimension(signature)))

    def ports(infos: Sequence[TensorInfo], names: Mapping[str, str]) -> dict[str, Port]:
        own = {info.name: _port(info, None, has_batch) for info in infos}
        return {alias: own[name] for alias, name in names.items()}

    inputs = ports(signature.inputs, signature.input_names)
    outputs = ports(signature.outputs, signature.output_names)
    depth = max((step.depth + 1 for step in steps if isinstance(step, Interface)), default=0)
    return Interface(inputs, outputs, max_batch_size, policy.decoupled, stateful, depth)


def check_ensemble(
    contract: Contract, max_batch_size: int, steps: Sequence[Step], found: Found
) -> list[Interface]:
    """Gives the steps' models, or raises a ModelError that names the step at fault."""
    names = [f"step {place} ({step.model[:200]!r})" for place, step in enumerate(steps, 1)]
    writers = _writers(contract, steps, names)
    upstream = _upstream(steps, names, writers)
    models = []
    for name, step, model in zip(names, steps, found, strict=True):
        if isinstance(model, str):
            _refuse(f"{name} needs its model, but {model.rstrip('.')}")
        _check_step(name, step, model, max_batch_size)
        models.append(model)

    def own(spec: TensorSpec) -> Port:
        return _port(spec.info, spec.reshape, bool(max_batch_size))

    written = {tensor: ("the ensemble takes", own(spec)) for tensor, spec in contract.inputs.items()}
    read = []
    for name, step, model in zip(names, steps, models, strict=True):
        written |= {tensor: (f"{name} gives", model.outputs[port]) for port, tensor in step.outputs.items()}
        read += [(tensor, f"{name} takes", model.inputs[port]) for port, tensor in step.inputs.items()]
    read += [(tensor, "the ensemble gives", own(spec)) for tensor, spec in contract.outputs.items()]
    for tensor, reader, port in read:
        writer, source = written[tensor]
        if not _agree(source, port):
            _refuse(f"{writer} {tensor!r} as {_in_words(source)}, but {reader} it as {_in_words(port)}")

    decoupled = [index for index, model in enumerate(models) if model.decoupled]
    for first, second in itertools.combinations(decoupled, 2):
        if first not in upstream[second] and second not in upstream[first]:
            _refuse(f"{names[first]} and {names[second]} are both decoupled, and neither follows the other")
    return models


def _writers(contract: Contract, steps: Sequence[Step], names: Sequence[str]) -> dict[str, int]:
    """The step that writes each tensor, other than the ensemble's inputs."""
    writers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for tensor in step.outputs.values():
            if tensor in contract.inputs:
                _refuse(f"{names[index]} writes {tensor!r}, which is an input of the ensemble")
            if tensor in writers:
                _refuse(f"{tensor!r} is written twice, by {names[writers[tensor]]} and by {names[index]}")
            writers[tensor] = index
    known = dict.fromkeys([*contract.inputs, *writers])
    for name, step in zip(names, steps, strict=True):
        if unknown := [tensor for tensor in step.inputs.values() if tensor not in known]:
            _refuse(f"{name} reads {unknown[0]!r}, but the inputs and the steps give only {listing(known)}")
    if unwritten := [tensor for tensor in contract.outputs if tensor not in known]:
        _refuse(f"no step writes the output {unwritten[0]!r}; the steps write {listing(writers)}")
    return writers


def _upstream(steps: Sequence[Step], names: Sequence[str], writers: Mapping[str, int]) -> dict[int, set[int]]:
    """For each step, all those that it waits for."""
    sources = {
        index: {writers[tensor] for tensor in step.inputs.values() if tensor in writers}
        for index, step in enumerate(steps)
    }
    upstream: dict[int, set[int]] = {}
    try:
        for index in graphlib.TopologicalSorter(sources).static_order():
            upstream[index] = sources[index].union(*(upstream[source] for source in sources[index]))
    except graphlib.CycleError as error:
        _refuse(f"its tensors form a cycle, from {' to '.join(names[index] for index in error.args[1])}")
    return upstream


def _check_step(name: str, step: Step, model: Interface, max_batch_size: int) -> None:
    for side, mapped, ports in (
        ("input", step.inputs, model.inputs),
        ("output", step.outputs, model.outputs),
    ):
        if unknown := [port for port in mapped if port not in ports]:
            _refuse(f"{name} maps the {side} {unknown[0]!r}, but its model has only {listing(ports)}")
    fed = [model.inputs[port].name for port in step.inputs]
    for port in model.inputs.values():
        if fed.count(port.name) > 1:
            _refuse(f"{name} maps its model's input {port.name!r} twice")
        if port.name not in fed and not port.optional:
            _refuse(f"{name} maps nothing to its model's input {port.name!r}")
    if model.depth >= DEEPEST_ENSEMBLE:
        _refuse(f"{name} makes ensembles nest more than {DEEPEST_ENSEMBLE} deep")
    if 0 < model.max_batch_size < max_batch_size:
        _refuse(f"its max_batch_size is {max_batch_size}, but that of {name} is only {model.max_batch_size}")


def _agree(first: Port, second: Port) -> bool:
    """Either whole, or without the batch's dimension, which is added or dropped between the two as 1."""
    if first.datatype != second.datatype or first.shape is None or second.shape is None:
        return first.datatype == second.datatype
    return any(
        len(one) == len(other) and all(a == b or None in (a, b) for a, b in zip(one, other, strict=True))
        for one, other in (
            (first.shape, second.shape),
            (first.shape[first.has_batch :], second.shape[second.has_batch :]),
        )
    )


def _port(info: TensorInfo, reshape: Sizes | None, has_batch: bool) -> Port:
    assert info.dtype is not None  # or the model would not be served
    shape = info.shape if reshape is None else reshape
    sizes = None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)
    return Port(info.name, DATATYPES[info.dtype], sizes, has_batch, info.optional)


def _in_words(port: Port) -> str:
    return f"{port.datatype} {format_shape(port.shape)}"


def _refuse(problem: str) -> NoReturn:
    raise ModelError(f"The ensemble cannot run: {problem}.")
