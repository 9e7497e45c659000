"""Cuts a chain into stages of equal measured time, on whatever workers each has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dinfer.compiler.planner.cuts.balance import balance
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.measure.tuning.segments import Segment, SegmentedModel


@dataclass(frozen=True)
class StageWorkers:
    """A stage's workers: some standalone ones, or else those that will be started for it."""

    backend: str
    addresses: tuple[str, ...] = ()

    def seconds(self, segment: Segment) -> float:
        """For each request, when all of them work side by side."""
        outcomes = [segment.outcomes.get((self.backend, address)) for address in self.addresses] or [
            segment.on(self.backend)
        ]
        times = [outcome.seconds if outcome and not outcome.error else math.inf for outcome in outcomes]
        return math.inf if math.inf in times else 1 / sum(1 / max(seconds, 1e-9) for seconds in times)


@dataclass(frozen=True)
class Staging:
    pieces: Sequence[Piece]
    groups: Sequence[StageWorkers]
    """By stage."""
    slowest: float


def stage_chain(model: SegmentedModel, chain: Sequence[str], wanted: int) -> Staging | None:
    """Each backend keeps its segments, and the slowest get more stages until there are `wanted`."""
    rows = {name: [i for i, backend in enumerate(chain) if backend == name] for name in dict.fromkeys(chain)}
    units = {name: [unit for i in row for unit in model.segments[i].units] for name, row in rows.items()}
    totals = {
        name: sum(StageWorkers(name).seconds(model.segments[i]) for i in row) for name, row in rows.items()
    }
    counts = {name: model.planner.room.least_stages(units[name], name) for name in rows}
    for _ in range(min(wanted, len(chain)) - sum(counts.values())):
        divisible = (name for name in rows if counts[name] < len(rows[name]))
        counts[max(divisible, key=lambda name: totals[name] / counts[name])] += 1
    keys: dict[int, tuple[str, int]] = {}
    groups: dict[tuple[str, int], StageWorkers] = {}
    slowest = 0.0
    for name, row in rows.items():
        own = _groups(model, name, counts[name], row)
        seconds, places = _spread(model, own, row, lambda _segment, _backend: True, may_skip=False)
        if not places:
            return None
        slowest = max(slowest, seconds)
        keys.update((index, (name, place)) for index, place in zip(row, places, strict=True))
        groups.update(((name, place), group) for place, group in enumerate(own))
    return _staging(model, [keys[index] for index in range(len(chain))], groups, slowest)


def stage_across(
    model: SegmentedModel, backends: Sequence[str], admits: Callable[[Segment, str], bool]
) -> Staging | None:
    """A stage for each backend that helps. That is the only way for unlike devices to work all at once."""
    options = []
    for order in (backends, backends[::-1]):
        groups = [StageWorkers(name, tuple(model.bench.addresses(name))) for name in order]
        slowest, places = _spread(model, groups, range(len(model.segments)), admits, may_skip=True)
        if places:
            keys = [(order[place], 0) for place in places]
            options.append(_staging(model, keys, {(group.backend, 0): group for group in groups}, slowest))
    return min(options, key=lambda staging: staging.slowest, default=None)


def _staging(
    model: SegmentedModel,
    keys: Sequence[tuple[str, int]],
    groups: Mapping[tuple[str, int], StageWorkers],
    slowest: float,
) -> Staging:
    return Staging(model.pieces(keys), [groups[key] for key in dict.fromkeys(keys)], slowest)


def _groups(model: SegmentedModel, backend: str, count: int, row: Sequence[int]) -> list[StageWorkers]:
    """The fastest standalone worker first, each to the stage that has the least speed so far."""
    speeds = {
        address: 1 / sum(StageWorkers(backend, (address,)).seconds(model.segments[index]) for index in row)
        for address in model.bench.addresses(backend)
    }
    able = sorted((address for address in speeds if speeds[address]), key=speeds.__getitem__, reverse=True)
    shares: list[list[str]] = [[] for _ in range(count)]
    for address in able if len(able) >= count else ():
        min(shares, key=lambda share: sum(map(speeds.__getitem__, share))).append(address)
    return [StageWorkers(backend, tuple(share)) for share in shares]


def _spread(
    model: SegmentedModel,
    groups: Sequence[StageWorkers],
    row: Sequence[int],
    admits: Callable[[Segment, str], bool],
    may_skip: bool,
) -> tuple[float, list[int]]:
    """The slowest stage's time, and the stage of each segment in the row, or none if it does not fit."""
    segments = [model.segments[index] for index in row]
    link, sizes = model.bench.link(), model.bytes_before()

    def fits(group: int, start: int, end: int) -> bool:
        room, backend = model.planner.room, groups[group].backend
        return room.is_roomy(backend) or room.fits(
            [u for each in segments[start:end] for u in each.units], backend
        )

    times = [
        [group.seconds(s) if admits(s, group.backend) else math.inf for s in segments] for group in groups
    ]
    slowest, ends = balance(times, [link.carry(sizes[index]) / 2 for index in row], fits, may_skip)
    starts = [0, *ends]
    return slowest, [group for group, end in enumerate(ends) for _ in range(starts[group], end)]
