"""Choices over a chain of segments whose times have been measured."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence


def fastest_chain(
    times: Sequence[Mapping[str, float]], switch_seconds: Sequence[float], most_parts: int | None = None
) -> list[str]:
    """A backend for each segment, for the least time. A change before segment i costs the ith switch.

    It is empty if no chain has as few parts as `most_parts`.
    """
    # By the last backend and, if they are limited, the parts so far.
    best = {(backend, 1): (seconds, [backend]) for backend, seconds in times[0].items()}
    for options, switch in zip(times[1:], switch_seconds[1:], strict=True):
        found: dict[tuple[str, int], tuple[float, list[str]]] = {}
        for ((last, parts), (total, chain)), backend in itertools.product(best.items(), options):
            changes = last != backend
            key = backend, parts + changes if most_parts else 1
            option = total + options[backend] + switch * changes, [*chain, backend]
            if key[1] <= (most_parts or 1):
                found[key] = min(option, found.get(key, option))
        best = found
    return min(best.values())[1] if best else []


def balance(
    times: Sequence[Sequence[float]],
    cut_seconds: Sequence[float],
    fits: Callable[[int, int, int], bool],
    may_skip: bool = False,
) -> tuple[float, list[int]]:
    """Gives each lane in turn a row of segments, so that the slowest lane is as fast as can be.

    `times[lane][segment]` is infinite where the lane cannot run it. A cut before segment i costs the lanes on
    both sides the ith of `cut_seconds`. `fits(lane, start, end)` says whether the lane can hold that row.
    The result is the slowest lane's time, and where each lane's row ends.
    """
    count = len(cut_seconds)
    edge = [0.0, *cut_seconds[1:], 0.0]
    # By the segments covered so far: the slowest time, the sum of squares to break ties, and the ends.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
    for lane, own in enumerate(times):
        found = {
            end: (slowest, squares, [*ends, end])
            for end, (slowest, squares, ends) in best.items()
            if may_skip
        }
        for start, (slowest, squares, ends) in best.items():
            for end, work in enumerate(itertools.accumulate(own[start:]), start + 1):
                if work == math.inf or not fits(lane, start, end):
                    break
                seconds = edge[start] + work + edge[end]
                option = max(slowest, seconds), squares + seconds**2, [*ends, end]
                if end not in found or option < found[end]:
                    found[end] = option
        best = found
    slowest, _, ends = best.get(count, (math.inf, 0.0, []))
    return slowest, ends
