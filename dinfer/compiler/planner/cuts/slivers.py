"""Merges away the runs that cost more in boundaries than they can gain."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dinfer.compiler.planner.assign import Refusals
from dinfer.compiler.planner.estimates.costs import Costs
from dinfer.compiler.planner.partition import Run
from dinfer.compiler.planner.units import Unit
from dinfer.errors import ModelError
from dinfer.ir.graph import Graph

# Between workers on one host.
_BOUNDARY_SECONDS, _BYTES_PER_SECOND = 1e-4, 4e9
# A backend with this share of the work keeps its largest run, whatever that costs: the user asked for it.
_SHARE_THAT_STAYS = 0.05


@dataclass(eq=False)
class _Group:
    backend: str
    span: slice
    """Of the runs."""
    work: float
    bytes_in: int
    bytes_out: int
    able: frozenset[str]
    """The backends that could have all of it."""
    stays: bool = False
    before: "_Group | None" = field(default=None, repr=False)
    after: "_Group | None" = field(default=None, repr=False)
    merged: bool = False


@dataclass(frozen=True)
class _Move:
    group: _Group
    to: str
    extra_seconds: float
    """What its layers take there. All of that counts, as its own backend might have needed no time at all."""
    saved_seconds: float


def merge_slivers(
    graph: Graph,
    runs: Sequence[Run],
    refusals: Refusals,
    costs: Costs,
    seconds_for: Callable[[str, float], float],
    keep_slivers: bool,
    most: int | None,
) -> tuple[list[Run], dict[Unit, str]]:
    """Gives at most `most` runs, and why each unit that moved did. `seconds_for(backend, work)` estimates."""
    groups = [_group(graph, run, index, refusals, costs) for index, run in enumerate(runs)]
    for first, second in itertools.pairwise(groups):
        first.after, second.before = second, first
    _mark_those_that_stay(groups)
    heap: list[tuple[bool, float, int, _Move]] = []
    order, count = itertools.count(), len(groups)
    reasons: dict[Unit, str] = {}

    def consider(group: _Group | None) -> None:
        for move in _moves(group, seconds_for) if group else ():
            loss = move.extra_seconds - move.saved_seconds
            heapq.heappush(heap, (move.group.stays or loss >= 0, loss, next(order), move))

    for group in groups:
        consider(group)
    head = groups[0]
    while heap:
        unwanted, _, _, move = heapq.heappop(heap)
        if move.group.merged or move not in _moves(move.group, seconds_for):  # its neighbours have changed
            continue
        if (unwanted or keep_slivers) and count <= (most or count):
            break
        reason = (
            f"{_cap(most)}, and this one cost the least to give up"
            if unwanted or keep_slivers
            else f"it would be a sliver, whose boundaries cost about {move.saved_seconds * 1000:.2g} ms "
            f"where its layers take about {move.extra_seconds * 1000:.2g} ms on {move.to}"
        )
        reasons.update((unit, reason) for run in runs[move.group.span] for unit in run.units)
        joined, absorbed = _join(move)
        count -= absorbed
        head = head if joined.before else joined
        for changed in (joined.before, joined, joined.after):
            consider(changed)
    merged = [Run(g.backend, [unit for run in runs[g.span] for unit in run.units]) for g in _from(head)]
    if most is not None and count > most:
        return _as_one(merged, head, list(refusals), most, reasons), reasons
    return merged, reasons


def _group(graph: Graph, run: Run, index: int, refusals: Refusals, costs: Costs) -> _Group:
    layers = {layer for unit in run.units for layer in unit.layers}
    read = {
        n
        for layer in layers
        for n in layer.reads
        if n in graph.producers and graph.producers[n] not in layers
    }
    sent = {n for layer in layers for n in layer.writes if not layers.issuperset(graph.consumers.get(n, ()))}
    hinted = any(layer.hint == run.backend for layer in layers)
    able = (b for b, refused in refusals.items() if not any(layer.name in refused for layer in layers))
    return _Group(
        run.backend,
        slice(index, index + 1),
        sum(map(costs.of_unit, run.units)),
        sum(costs.bytes[name] for name in read),
        sum(costs.bytes[name] for name in sent),
        frozenset([run.backend] if hinted else able),
    )


def _mark_those_that_stay(groups: Sequence[_Group]) -> None:
    work: Counter[str] = Counter()
    for group in groups:
        work[group.backend] += round(group.work)
    for backend in work:
        own = (group for group in groups if group.backend == backend)
        max(own, key=lambda group: group.work).stays = work[backend] >= _SHARE_THAT_STAYS * work.total()


def _moves(group: _Group, seconds_for: Callable[[str, float], float]) -> list[_Move]:
    saved: dict[str, float] = {}
    for neighbour, size in ((group.before, group.bytes_in), (group.after, group.bytes_out)):
        if neighbour is not None and neighbour.backend in group.able:
            saved[neighbour.backend] = (
                saved.get(neighbour.backend, 0) + _BOUNDARY_SECONDS + size / _BYTES_PER_SECOND
            )
    return [_Move(group, to, seconds_for(to, group.work), seconds) for to, seconds in saved.items()]


def _join(move: _Move) -> tuple[_Group, int]:
    """Also gives how many fewer groups there are."""
    group = move.group
    parts = [g for g in (group.before, group, group.after) if g is group or (g and g.backend == move.to) if g]
    first, last = parts[0], parts[-1]
    joined = _Group(
        move.to,
        slice(first.span.start, last.span.stop),
        sum(part.work for part in parts),
        first.bytes_in,
        last.bytes_out,
        frozenset.intersection(*(part.able for part in parts)),
        any(part.stays for part in parts if part is not group),
        first.before,
        last.after,
    )
    for part in parts:
        part.merged = True
    if joined.before:
        joined.before.after = joined
    if joined.after:
        joined.after.before = joined
    return joined, len(parts) - 1


def _cap(most: int | None) -> str:
    return f"the plan may have only {most} partition{'s' * (most != 1)}"


def _from(group: _Group | None) -> Iterator[_Group]:
    while group is not None:
        yield group
        group = group.after


def _as_one(
    runs: Sequence[Run], head: _Group, order: Sequence[str], most: int, reasons: dict[Unit, str]
) -> list[Run]:
    """No neighbour can take another, but a backend that comes later may take them all."""
    able = frozenset.intersection(*(group.able for group in _from(head)))
    if not able:
        raise ModelError(
            f"The model needs {len(runs)} partitions, not {most}: no backend can take both of two "
            f"neighbours. Allow more, pin fewer layers, or add one that runs every layer, such as reference."
        )
    units = [unit for run in runs for unit in run.units]
    reasons.update(dict.fromkeys(units, _cap(most)))
    return [Run(min(able, key=order.index), units)]
