"""Cuts the backends' runs into stages of similar cost, at narrow places."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dinfer.compiler.planner.cuts.exact import exact_cuts
from dinfer.compiler.planner.estimates.costs import Costs
from dinfer.compiler.planner.estimates.memory import NoRoom, parts_from
from dinfer.compiler.planner.partition import Run
from dinfer.compiler.planner.units import Unit
from dinfer.ir.graph import Graph

# A cut is judged in shares of a stage's cost. It may stray this far from an even split...
_REACH = 0.35
# ...to halve the bytes that cross it, which is worth this much...
_PER_DOUBLING = 0.12
# ...or to come just before a heavy layer. Elsewhere it may break a pattern that the engine fuses.
_INSIDE_A_PATTERN = 0.3
# What sending a tensor costs apart from its size, as bytes.
_PER_TENSOR_BYTES = 4096


@dataclass(frozen=True)
class Piece:
    """The units of one partition."""

    backend: str
    stage: int
    units: Sequence[Unit]


def cut_into_stages(
    graph: Graph,
    runs: Sequence[Run | Piece],
    costs: Costs,
    wanted: int,
    find_reaches: Callable[[Sequence[Unit], str], Sequence[int]],
) -> list[Piece]:
    """Each backend gets the stages that its memory needs, and the costliest get more until there are `wanted`
    or no cut is left."""
    rows: dict[str, list[Unit]] = {}
    for run in runs:
        rows.setdefault(run.backend, []).extend(run.units)
    work = {backend: list(map(costs.of_unit, row)) for backend, row in rows.items()}
    reaches, shortages = {}, []
    for backend, row in rows.items():
        try:
            reaches[backend] = find_reaches(row, backend)
        except NoRoom as shortage:
            shortages.append(shortage)
    if shortages:
        raise max(shortages, key=lambda shortage: shortage.needed)
    places = {backend: _places(graph, runs, backend, reaches[backend], wanted) for backend in rows}
    for backend, found in places.items():  # from here on, the units between two places count as one
        work[backend] = [sum(work[backend][start:end]) for start, end in itertools.pairwise(found)]
        reaches[backend] = _reaches_among(found, reaches[backend])
    totals = {backend: sum(values) for backend, values in work.items()}
    counts = {backend: parts_from(reaches[backend])[0] for backend in rows}
    for _ in range(min(wanted, sum(map(len, work.values()))) - sum(counts.values())):
        divisible = (backend for backend in work if counts[backend] < len(work[backend]))
        counts[max(divisible, key=lambda backend: totals[backend] / counts[backend])] += 1

    part_of: dict[Unit, int] = {}
    for backend, count in counts.items():
        own = [run for run in runs if run.backend == backend]
        penalties = [p for run in own for p in _penalties(graph, run.units, costs)] if count > 1 else []
        penalties = [penalties[place] for place in places[backend][:-1]] if penalties else []
        cuts = {places[backend][i] for i in _choose_cuts(work[backend], penalties, count, reaches[backend])}
        part = 0
        for index, unit in enumerate(rows[backend]):
            part += index in cuts
            part_of[unit] = part

    stages: dict[tuple[str, int], int] = {}
    return [
        Piece(run.backend, stages.setdefault((run.backend, part), len(stages)), list(units))
        for run in runs
        for part, units in itertools.groupby(run.units, part_of.__getitem__)
    ]


def _places(
    graph: Graph, runs: Sequence[Run | Piece], backend: str, reaches: Sequence[int], wanted: int
) -> Sequence[int]:
    """Where a stage may begin among the backend's units, and their end. Only memory forces an inexact cut."""
    anywhere, most = range(len(reaches) + 1), max(wanted, parts_from(reaches)[0])
    if most == 1:
        return anywhere
    is_exact = [found for run in runs if run.backend == backend for found in exact_cuts(graph, run.units)]
    exact = list(itertools.compress(anywhere, [*is_exact, True]))
    among = _reaches_among(exact, reaches)
    fits = all(end > start for start, end in enumerate(among)) and parts_from(among)[0] <= most
    return exact if fits else anywhere


def _reaches_among(places: Sequence[int], reaches: Sequence[int]) -> list[int]:
    return [bisect.bisect_right(places, reaches[place]) - 1 for place in places[:-1]]


def _penalties(graph: Graph, units: Sequence[Unit], costs: Costs) -> list[float]:
    """How bad a cut just before each unit would be. Before the first there is a boundary anyway."""
    position = {layer: index for index, unit in enumerate(units) for layer in unit.layers}
    change = [0] * (len(units) + 1)
    before_heavy = [False] * (len(units) + 1)
    for layer, index in position.items():
        for name in layer.writes:
            readers = [
                reader for reader in graph.consumers.get(name, ()) if position.get(reader, index) > index
            ]
            if readers:
                size = costs.bytes[name] + _PER_TENSOR_BYTES
                change[index + 1] += size
                change[max(map(position.__getitem__, readers)) + 1] -= size
                before_heavy[index + 1] |= any(_has_heavy(units[position[r]], costs) for r in readers)
    return [
        _PER_DOUBLING * math.log2(width / _PER_TENSOR_BYTES) + _INSIDE_A_PATTERN * (not clean) if width else 0
        for width, clean in zip(itertools.accumulate(change[:-1]), before_heavy, strict=False)
    ]


def _has_heavy(unit: Unit, costs: Costs) -> bool:
    """A group of layers is a whole pattern in itself."""
    return len(unit.layers) > 1 or unit.layers[0] in costs.heavy


def _choose_cuts(
    work: Sequence[float], penalties: Sequence[float], count: int, reaches: Sequence[int]
) -> list[int]:
    """The index at which each part after the first begins. Each cut aims to split what is left evenly."""
    before = [0.0, *itertools.accumulate(work)]
    cuts, least_parts = [0], parts_from(reaches)
    for remaining in range(count, 1, -1):
        start = cuts[-1]
        share = (before[-1] - before[start]) / remaining
        errors = {}
        for index in range(start + 1, min(reaches[start], len(work) - remaining + 1) + 1):
            if least_parts[index] >= remaining:  # the rest would not fit
                continue
            error = (before[index] - before[start]) / share - 1
            errors[index] = abs(error)
            if error > _REACH:
                break
        reach = max(_REACH, min(errors.values()))
        cuts.append(min((error + penalties[i], i) for i, error in errors.items() if error <= reach)[1])
    return cuts[1:]
