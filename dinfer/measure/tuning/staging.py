"""Cuts a chain into stages of equal measured time, on whatever workers each has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dinfer.compiler.planner.cuts.balance import balance
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.measure.tuning.segments import Course, Segment


@dataclass(frozen=True)
class Lane:
    """A stage's workers: some standalone ones, or else those that will be started for it."""

    backend: str
    sites: tuple[str, ...] = ()

    def seconds(self, segment: Segment) -> float:
        """For each request, when all of them work side by side."""
        outcomes = [segment.outcomes.get((self.backend, site)) for site in self.sites] or [
            segment.on(self.backend)
        ]
        times = [outcome.seconds if outcome and not outcome.error else math.inf for outcome in outcomes]
        return math.inf if math.inf in times else 1 / sum(1 / max(seconds, 1e-9) for seconds in times)


@dataclass(frozen=True)
class Staging:
    pieces: Sequence[Piece]
    lanes: Sequence[Lane]
    """By stage."""
    slowest: float


def stage_chain(course: Course, chain: Sequence[str], wanted: int) -> Staging | None:
    """Each backend keeps its segments, and the slowest get more stages until there are `wanted`."""
    rows = {name: [i for i, backend in enumerate(chain) if backend == name] for name in dict.fromkeys(chain)}
    units = {name: [unit for i in row for unit in course.segments[i].units] for name, row in rows.items()}
    totals = {name: sum(Lane(name).seconds(course.segments[i]) for i in row) for name, row in rows.items()}
    counts = {name: course.planner.room.least_stages(units[name], name) for name in rows}
    for _ in range(min(wanted, len(chain)) - sum(counts.values())):
        divisible = (name for name in rows if counts[name] < len(rows[name]))
        counts[max(divisible, key=lambda name: totals[name] / counts[name])] += 1
    keys: dict[int, tuple[str, int]] = {}
    lanes: dict[tuple[str, int], Lane] = {}
    slowest = 0.0
    for name, row in rows.items():
        own = _lanes(course, name, counts[name], row)
        seconds, places = _spread(course, own, row, lambda _segment, _backend: True, may_skip=False)
        if not places:
            return None
        slowest = max(slowest, seconds)
        keys.update((index, (name, place)) for index, place in zip(row, places, strict=True))
        lanes.update(((name, place), lane) for place, lane in enumerate(own))
    return _staging(course, [keys[index] for index in range(len(chain))], lanes, slowest)


def stage_across(
    course: Course, backends: Sequence[str], admits: Callable[[Segment, str], bool]
) -> Staging | None:
    """A stage for each backend that helps. That is the only way for unlike devices to work all at once."""
    options = []
    for order in (backends, backends[::-1]):
        lanes = [Lane(name, tuple(course.bench.sites(name))) for name in order]
        slowest, places = _spread(course, lanes, range(len(course.segments)), admits, may_skip=True)
        if places:
            keys = [(order[place], 0) for place in places]
            options.append(_staging(course, keys, {(lane.backend, 0): lane for lane in lanes}, slowest))
    return min(options, key=lambda staging: staging.slowest, default=None)


def _staging(
    course: Course, keys: Sequence[tuple[str, int]], lanes: Mapping[tuple[str, int], Lane], slowest: float
) -> Staging:
    return Staging(course.pieces(keys), [lanes[key] for key in dict.fromkeys(keys)], slowest)


def _lanes(course: Course, backend: str, count: int, row: Sequence[int]) -> list[Lane]:
    """The fastest standalone worker first, each to the lane that has the least speed so far."""
    speeds = {
        site: 1 / sum(Lane(backend, (site,)).seconds(course.segments[index]) for index in row)
        for site in course.bench.sites(backend)
    }
    able = sorted((site for site in speeds if speeds[site]), key=speeds.__getitem__, reverse=True)
    shares: list[list[str]] = [[] for _ in range(count)]
    for site in able if len(able) >= count else ():
        min(shares, key=lambda share: sum(map(speeds.__getitem__, share))).append(site)
    return [Lane(backend, tuple(share)) for share in shares]


def _spread(
    course: Course,
    lanes: Sequence[Lane],
    row: Sequence[int],
    admits: Callable[[Segment, str], bool],
    may_skip: bool,
) -> tuple[float, list[int]]:
    """The slowest lane's time, and the lane of each segment in the row. No lanes, if they cannot hold it."""
    segments = [course.segments[index] for index in row]
    link, sizes = course.bench.link(), course.bytes_before()

    def fits(lane: int, start: int, end: int) -> bool:
        room, backend = course.planner.room, lanes[lane].backend
        return room.is_roomy(backend) or room.fits(
            [u for each in segments[start:end] for u in each.units], backend
        )

    times = [[lane.seconds(s) if admits(s, lane.backend) else math.inf for s in segments] for lane in lanes]
    slowest, ends = balance(times, [link.carry(sizes[index]) / 2 for index in row], fits, may_skip)
    starts = [0, *ends]
    return slowest, [lane for lane, end in enumerate(ends) for _ in range(starts[lane], end)]
