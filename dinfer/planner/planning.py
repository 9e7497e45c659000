"""The planner's steps, in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from dinfer.backend.evaluator import Evaluator
from dinfer.backend.registry import BackendChoice
from dinfer.dialects import get_dialect
from dinfer.errors import UsageError, listing
from dinfer.graph import Graph, Shape, format_shape
from dinfer.passes import Optimization, optimize
from dinfer.planner.assign import Refusals, assign
from dinfer.planner.boundaries import build_partitions
from dinfer.planner.carried import CarriedLayers
from dinfer.planner.costs import Costs, estimate_costs
from dinfer.planner.partition import group_by_backend
from dinfer.planner.plan import Partition, Plan, Stage
from dinfer.planner.stages import cut_into_stages


class Advisor(Protocol):
    """The questions that the planner puts to a backend, be it in this process or behind gRPC."""

    def support(self, subgraph: Graph) -> Mapping[str, str]: ...

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]: ...


def make_plan(
    graph: Graph,
    choices: Iterable[BackendChoice],
    advisor: Callable[[str], Advisor],
    stages: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    optimization: Optimization | None = None,
) -> Plan:
    """`choices` is in order of preference. `advisor` is called by name, for those that may be needed."""
    backends = []
    for choice in choices:
        backends.append(choice.name)
        if choice.options:
            advisor(choice.name)  # a wrong option is an error, be its backend used or not
    input_shapes = check_shapes(graph, shapes or {})
    evaluator = Evaluator()
    graph = get_dialect(graph.dialect).expose_state(graph)
    graph = _complete_types(graph, backends, advisor)
    graph, rewrites = optimize(graph, evaluator, optimization or Optimization())

    refusals = _ask_support(graph, backends, advisor)
    carried = CarriedLayers(graph, refusals, evaluator)
    assignment = assign(graph, [layer for layer in graph.layers if layer not in carried], refusals)
    runs = group_by_backend(assignment.units, assignment.backends)
    wanted = stages or 1
    costs = estimate_costs(graph, input_shapes) if wanted > 1 or len(runs) > 1 else Costs.uniform(graph)
    pieces = cut_into_stages(graph, runs, costs, wanted)
    partitions = build_partitions(graph, pieces, carried)

    members: dict[int, list[int]] = {}
    for partition in partitions:
        members.setdefault(partition.stage, []).append(partition.index)
    work = [sum(map(costs.of_unit, piece.units)) for piece in pieces]
    total = sum(work)
    return Plan(
        graph=graph,
        partitions=partitions,
        stages=tuple(
            Stage(partitions[indices[0]].backend, tuple(indices), sum(work[i] for i in indices) / total)
            for indices in members.values()
        ),
        refusals=assignment.refusals,
        rewrites=rewrites,
        typical_bytes={c.name: costs.bytes[c.name] for partition in partitions for c in partition.copies},
        notes=_notes(stages, len(members), len({run.backend for run in runs}), assignment.bonds)
        + _precision_notes(graph, partitions),
    )


def check_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    checked = {}
    for given, shape in shapes.items():
        name = given if given in graph.inputs else graph.input_aliases.get(given)
        if name is None:
            raise UsageError(f"A shape is given for {given!r}, but the inputs are {listing(graph.inputs)}.")
        if isinstance(shape, str) or not all(isinstance(size, Integral) for size in shape):
            raise UsageError(f"The shape of {name!r} must be a sequence of whole numbers, not {shape!r}.")
        if min(shape, default=0) < 0 or not graph.tensors[name].admits(shape):
            raise UsageError(
                f"The shape {format_shape(shape)} does not fit the input {name!r}, "
                f"which is {format_shape(graph.tensors[name].shape)}."
            )
        checked[name] = tuple(shape)
    return checked


def _complete_types(graph: Graph, backends: Sequence[str], advisor: Callable[[str], Advisor]) -> Graph:
    """The format cannot type what follows an engine's own operator, and an untyped value cannot be cut."""
    for backend in backends:
        untyped = {name for name, info in graph.tensors.items() if info.dtype is None and not info.details}
        if not untyped:
            break
        learned = {
            name: replace(graph.tensors[name], dtype=dtype)
            for name, dtype in advisor(backend).infer_dtypes(graph).items()
            if name in untyped
        }
        if learned:
            graph = get_dialect(graph.dialect).infer(replace(graph, tensors={**graph.tensors, **learned}))
    return graph


def _ask_support(graph: Graph, backends: Sequence[str], advisor: Callable[[str], Advisor]) -> Refusals:
    refusals: dict[str, Mapping[str, str]] = {}
    hinted = {layer.hint for layer in graph.layers}
    for backend in backends:
        # Past a backend that takes every layer, only a hint can lead.
        if backend in hinted or all(refusals.values()):
            refusals[backend] = advisor(backend).support(graph)
    return refusals


def _notes(wanted: int | None, made: int, backends_in_use: int, bonds: Sequence[str]) -> tuple[str, ...]:
    if wanted is None or made == wanted:
        return ()
    if made > wanted:
        return (
            f"Made {made} stages, not {wanted}: each of the {backends_in_use} backends in use needs one.",
        )
    reason = (
        f"a cut would go through {' or '.join(bonds)}" if bonds else "the model has no more layers to run"
    )
    return (f"Made {made} of the {wanted} stages asked for: {reason}.",)


def _precision_notes(graph: Graph, partitions: Sequence[Partition]) -> tuple[str, ...]:
    copies = (copy.name for partition in partitions for copy in partition.copies)
    halves = dict.fromkeys(name for name in copies if graph.tensors[name].dtype == np.float16)
    if not halves:
        return ()
    return (
        f"Float16 tensors cross a boundary ({listing(halves, 3)}). An engine may keep them as float32 inside "
        f"a partition, so a value beyond ±65504 overflows only when the model is cut there.",
    )
