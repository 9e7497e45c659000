"""The planner's steps, in order."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from dinfer.backend import Device
from dinfer.backend.evaluator import Evaluator
from dinfer.backend.registry import BackendChoice
from dinfer.compiler.passes import Optimization, optimize
from dinfer.compiler.planner.assign import Refusals, assign
from dinfer.compiler.planner.carried import CarriedLayers
from dinfer.compiler.planner.cuts.boundaries import build_partitions, cut_out
from dinfer.compiler.planner.cuts.exact import exact_cuts
from dinfer.compiler.planner.cuts.float16 import WideBoundaries
from dinfer.compiler.planner.cuts.slivers import merge_slivers
from dinfer.compiler.planner.cuts.stages import Piece, cut_into_stages
from dinfer.compiler.planner.estimates.costs import WORK_PER_SECOND, Costs, estimate_costs
from dinfer.compiler.planner.estimates.memory import Room
from dinfer.compiler.planner.estimates.steps import step_costs
from dinfer.compiler.planner.layout import pieces_as_saved
from dinfer.compiler.planner.partition import Run, group_by_backend
from dinfer.compiler.planner.pins import apply_pins, check_pins, pin_of
from dinfer.compiler.planner.plan import Plan, Stage
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.settings import Constraints
from dinfer.compiler.planner.units import Unit
from dinfer.errors import ModelError, UsageError, listing
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Graph, Shape, format_shape
from dinfer.ir.graph.decoder import decoder_of


class Advisor(Protocol):
    """The questions that the planner puts to a backend, be it in this process or behind gRPC."""

    def device(self) -> Device: ...

    def support(self, subgraph: Graph) -> Mapping[str, str]: ...

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]: ...


def make_plan(
    graph: Graph,
    choices: Iterable[BackendChoice],
    advisor: Callable[[str], Advisor],
    stages: int | None = None,
    optimization: Optimization | None = None,
) -> Plan:
    """Strictly by the order of `choices`."""
    planner = Planner(graph, choices, advisor, None, optimization, Constraints(keep_slivers=True))
    return planner.plan(planner.pieces(stages), stages)


class Planner:
    """One model, optimized and with the backends' answers, from which any number of plans can be made."""

    def __init__(
        self,
        graph: Graph,
        choices: Iterable[BackendChoice],
        advisor: Callable[[str], Advisor],
        shapes: Mapping[str, Sequence[int]] | None,
        optimization: Optimization | None,
        constraints: Constraints,
        also_ask: Collection[str] = (),
        reported_memory: Callable[[str], int | None] = lambda _backend: None,
    ) -> None:
        """`choices` is in order of preference. `advisor` is called by name, for those that may be needed."""
        self._choices, self._advisor, self.constraints = tuple(choices), advisor, constraints
        backends = [choice.name for choice in self._choices]
        for choice in self._choices:
            if choice.options:
                advisor(choice.name)  # a wrong option is an error, be its backend used or not
        self.shapes = check_shapes(graph, shapes or {})
        evaluator = Evaluator()
        dialect = get_dialect(graph.dialect)
        graph = _complete_types(dialect.expose_state(graph), backends, advisor)
        graph, self._rewrites = optimize(graph, evaluator, optimization or Optimization())
        self.graph = graph = apply_pins(dialect.isolate_state(graph), constraints.pins)

        self.refusals = _ask_support(graph, backends, advisor, also_ask)
        self._carried = CarriedLayers(graph, self.refusals, evaluator)
        self._boundaries = WideBoundaries(graph, lambda backend, probe: advisor(backend).support(probe))
        self._layers = [layer for layer in graph.layers if layer not in self._carried]
        self._assignment = assign(
            graph, self._layers, self.refusals, lambda layer: bool(pin_of(layer, constraints.pins))
        )
        check_pins(self._assignment, constraints.pins)

        self.room = Room(
            graph,
            self._carried,
            lambda: self.costs,
            constraints,
            reported_memory,
            lambda x: advisor(x).device(),
        )
        self._runs, self._merged = self._without_slivers()

    @cached_property
    def costs(self) -> Costs:
        decoder = decoder_of(self.graph)
        return step_costs(self.graph, decoder) if decoder else estimate_costs(self.graph, self.shapes)

    def supports(self, units: Iterable[Unit], backend: str) -> bool:
        return not any(layer.name in self.refusals[backend] for unit in units for layer in unit.layers)

    def can_hold(self, units: Sequence[Unit], backend: str) -> bool:
        """Whether one worker of that backend may have them all."""
        hints = {layer.hint for unit in units for layer in unit.layers} & self.refusals.keys()
        return hints <= {backend} and self.supports(units, backend) and self.room.fits(units, backend)

    def estimated_seconds(self, backend: str, work: float) -> float:
        return work / (WORK_PER_SECOND * self._advisor(backend).device().relative_speed)

    def subgraph(self, units: Sequence[Unit], backend: str) -> Graph:
        """It fits next to the subgraph of any other units, on any backend."""
        wide = self._boundaries.between(lambda _name: self._usable)
        return self._boundaries.applied(
            cut_out(self.graph, units, backend, self._carried, self.graph.name), wide
        )

    @cached_property
    def _usable(self) -> list[str]:
        return [name for name, refused in self.refusals.items() if len(refused) < len(self.graph.layers)]

    def pieces(self, stages: int | None, runs: Sequence[Run | Piece] | None = None) -> list[Piece]:
        """Those runs, or else the ones that the order gives, cut into stages by estimated cost and memory."""
        runs = self._runs if runs is None else runs
        is_whole = (stages or 1) == 1 and all(self.room.is_roomy(run.backend) for run in runs)
        costs = Costs.uniform(self.graph) if is_whole else self.costs
        return cut_into_stages(self.graph, runs, costs, stages or 1, self.room.reaches)

    def segments(self, count: int) -> list[Piece]:
        """To be timed. A device's time may go by the number of layers, so that counts as their work does."""
        mean = sum(self.costs.work.values()) / len(self.costs.work)
        even = replace(self.costs, work={layer: work + mean for layer, work in self.costs.work.items()})
        return cut_into_stages(self.graph, self._runs, even, count, self.room.reaches)

    def plan(self, pieces: Sequence[Piece], wanted: int | None = None, why_moved: str = "") -> Plan:
        """`why_moved` is said of the layers that are not where the order would have put them."""
        if len(pieces) > (most := self.constraints.max_partitions or len(pieces)):
            raise ModelError(
                f"The model's stages need {len(pieces)} partitions, but the most allowed is {most}."
            )
        partitions = build_partitions(self.graph, pieces, self._carried, self._boundaries)
        # Costs take a while, on a large graph.
        is_plain = len(pieces) < 2 and "costs" not in vars(self) and not decoder_of(self.graph)
        costs = Costs.uniform(self.graph) if is_plain else self.costs
        members: dict[int, list[int]] = {}
        for partition in partitions:
            members.setdefault(partition.stage, []).append(partition.index)
        work = [sum(map(costs.of_unit, piece.units)) for piece in pieces]
        stages = []
        for _, indices in sorted(members.items()):
            backend, units = pieces[indices[0]].backend, [unit for i in indices for unit in pieces[i].units]
            share = sum(work[index] for index in indices) / sum(work)
            need, limit = self.room.need(units, costs, backend), self.room.usable(backend)
            stage, held = Stage(backend, tuple(indices), share, need, limit), self.room.cache_bytes(units)
            stages.append(replace(stage, cache_bytes=held, copies_cache=self.room.copies_cache(backend)))
        crossing = dict.fromkeys(copy.name for partition in partitions for copy in partition.copies)
        halves = {single: name for name, single in self._boundaries.singles.items()}
        return Plan(
            graph=self.graph,
            partitions=partitions,
            stages=tuple(stages),
            refusals=self._reasons(pieces, why_moved),
            rewrites=self._rewrites,
            typical_bytes={
                n: 2 * costs.bytes[halves[n]] if n in halves else costs.bytes[n] for n in crossing
            },
            notes=self._notes(pieces, stages, wanted)
            + _precision_notes([n for n in crossing if n in self._boundaries.singles]),
            backends=self._choices,
        )

    def plan_as_saved(self, saved: SavedPlan) -> Plan:
        pieces = pieces_as_saved(self.graph, self._layers, self.refusals, saved)
        plan = self.plan(pieces, None, "the plan that was made earlier has it elsewhere")
        for index, stage in enumerate(plan.stages):
            if stage.memory_bytes > (stage.memory_limit or stage.memory_bytes):
                raise ModelError(
                    f"Stage {index} of the saved plan needs {stage.memory_bytes:,} bytes, but a worker for "
                    f"{stage.backend} has {stage.memory_limit:,} for models. Make the plan again."
                )
        stages = (
            replace(
                then,
                partitions=now.partitions,
                memory_bytes=now.memory_bytes,
                memory_limit=now.memory_limit,
                cache_bytes=now.cache_bytes,
                copies_cache=now.copies_cache,
            )
            for then, now in zip(saved.stages, plan.stages, strict=True)
        )
        by_name = {choice.name: choice for choice in self._choices}
        backends = tuple(by_name[each.name] for each in saved.backends if each.name in by_name)
        return replace(
            plan, stages=tuple(stages), notes=saved.notes, findings=saved.findings, backends=backends
        )

    def _without_slivers(self) -> tuple[Sequence[Run], Mapping[Unit, str]]:
        runs = group_by_backend(self._assignment.units, self._assignment.backends)
        keep, most = self.constraints.keep_slivers, self.constraints.max_partitions
        if len(runs) < 2 or (keep and most is None):
            return runs, {}
        return merge_slivers(self.graph, runs, self.refusals, self.costs, self.estimated_seconds, keep, most)

    def _reasons(self, pieces: Sequence[Piece], why_moved: str) -> Refusals:
        reasons, assigned = dict(self._assignment.refusals), self._assignment.backends
        now = {layer: piece.backend for piece in pieces for unit in piece.units for layer in unit.layers}
        for run in self._runs:
            for unit in run.units:
                for layer in unit.layers:
                    passed_over = {assigned[unit]: self._merged.get(unit, ""), run.backend: why_moved}
                    if more := {name: why for name, why in passed_over.items() if name != now[layer]}:
                        reasons[layer.name] = {**reasons.get(layer.name, {}), **more}
        return reasons

    def _notes(self, pieces: Sequence[Piece], stages: Sequence[Stage], wanted: int | None) -> tuple[str, ...]:
        notes = []
        now = {unit: piece.backend for piece in pieces for unit in piece.units}
        if moved := [unit for unit in self._merged if now.get(unit) != self._assignment.backends[unit]]:
            names = [layer.name for unit in moved for layer in unit.layers]
            way = "--keep-slivers keeps them"
            if self.constraints.keep_slivers:
                way = "--max-partitions allows no more"
            elif self.constraints.max_partitions:
                way += ", as far as --max-partitions allows"
            notes.append(
                f"Slivers were merged away, so {len(names)} of the layers ({listing(names, 3)}) are not on "
                f"the first backend that supports them; {way}."
            )
        made, in_use, bonds = len(stages), len({stage.backend for stage in stages}), self._assignment.bonds
        if made > max(wanted or 1, in_use) and any(stage.memory_limit for stage in stages):
            notes.append(f"Made {made} stages, so that each fits in a worker's memory.")
        elif wanted is not None and made > wanted:
            notes.append(f"Made {made} stages, not {wanted}: each of the {in_use} backends in use needs one.")
        elif wanted is not None and made < wanted:
            if not all(all(exact_cuts(self.graph, piece.units)) for piece in pieces):
                bonds = [*bonds, "a fused pattern whose result is quantized"]
            why = (
                f"a cut would go through {' or '.join(bonds)}"
                if bonds
                else "the model has no more layers to run"
            )
            notes.append(f"Made {made} of the {wanted} stages asked for: {why}.")
        return tuple(notes)


def check_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    checked, known = {}, {*graph.inputs, *(state.before for state in graph.state)}
    for given, shape in shapes.items():
        name = given if given in known else graph.input_aliases.get(given)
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


def _ask_support(
    graph: Graph, backends: Sequence[str], advisor: Callable[[str], Advisor], also: Collection[str]
) -> Refusals:
    refusals: dict[str, Mapping[str, str]] = {}
    hinted = {*also, *(layer.hint for layer in graph.layers)}
    for backend in backends:
        # Past a backend that takes every layer, only a hint or a measurement can lead.
        if backend in hinted or all(refusals.values()):
            refusals[backend] = advisor(backend).support(graph)
    return refusals


def _precision_notes(rounded: Sequence[str]) -> tuple[str, ...]:
    if not rounded:
        return ()
    return (
        f"Float16 tensors cross a boundary ({listing(rounded, 3)}) beside a backend that cannot convert them "
        f"to float32. A value beyond ±65504 overflows there.",
    )
