"""How many replicas a stage should have, from its load. It has no clock and starts nothing."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

# A stage grows when its replicas are this busy, and shrinks only if that leaves them this much less so.
_BUSY, _EASY = 0.7, 0.5
# Likewise for the runs that wait at each. They tell of the time that a worker spends outside its engine.
_LONG_QUEUE, _SHORT_QUEUE = 1.0, 0.25
_MOST_PATIENCE = 8


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    sample: float = 0.5
    up: float = 2.0
    """A load is judged by its mean over this long."""
    withdraw: float = 30.0
    """Replicas that have yet to come are given up after this long with no need of them."""
    down: float = 60.0
    """A replica goes when it has been of no use for this long."""
    step: float = 10.0
    """And the next no sooner than this."""


class StageLoad(NamedTuple):
    """One stage over some `seconds`, just ended."""

    seconds: float
    replicas: int
    utilisation: float
    """The share of that time for which its replicas were running, be it for other models."""
    queue: float
    """The mean number of its runs that were waiting, at the replica that had the fewest."""
    requests: int
    """The model's requests under way at the end, wherever they wait. No more replicas can be of use."""


class ScalingPolicy:
    def __init__(self, least: int, most: int, replicas: int, now: float, pace: Pace) -> None:
        self._least, self._most, self._pace = least, most, pace
        self._wanted = self._replicas = replicas
        self._recent: deque[StageLoad] = deque()
        self._last_needed = {replicas: now}  # for each number of replicas
        self._pressed_at = self._shrunk_at = -math.inf
        self._patience = 1

    def observe(self, now: float, sample: StageLoad, room: int | None = None) -> int:
        """The replicas that it should have. It does not grow past `room`."""
        replicas = sample.replicas
        if replicas != self._replicas:  # what was seen of another number says little of this one
            if replicas > self._replicas:
                self._last_needed[replicas] = now
            self._replicas = replicas
            self._recent.clear()
        if (load := self._mean(sample)) is None:
            return self._wanted
        if (load.utilisation >= _BUSY or load.queue >= _LONG_QUEUE) and load.requests > replicas:
            self._last_needed[replicas] = self._pressed_at = now
            self._grow(now, load, self._most if room is None else min(self._most, room))
        else:
            self._last_needed[_enough_for(load)] = now
            if now - self._pressed_at >= self._pace.withdraw:
                self._wanted = min(self._wanted, replicas)
            self._shrink(now, replicas)
        return self._wanted

    def _mean(self, sample: StageLoad) -> StageLoad | None:
        """None until there is enough to judge by."""
        recent = self._recent
        recent.append(sample)
        while (seconds := sum(each.seconds for each in recent)) - recent[0].seconds >= self._pace.up:
            recent.popleft()
        if seconds < self._pace.up:
            return None
        utilisation = sum(each.utilisation * each.seconds for each in recent) / seconds
        # One pause leaves a long queue for a moment, and is no reason to grow.
        queue = sorted(each.queue for each in recent)[(len(recent) - 1) // 2]
        return StageLoad(seconds, sample.replicas, utilisation, queue, max(each.requests for each in recent))

    def _grow(self, now: float, load: StageLoad, most: int) -> None:
        """By what is running and waiting, but to no more than double: a backlog overstates the load."""
        replicas = load.replicas
        present = math.ceil(replicas * (load.utilisation + load.queue))
        target = min(max(present, replicas + 1), 2 * replicas, load.requests, most)
        if target > self._wanted:
            if self._pressed_at > self._shrunk_at > -math.inf:
                # A load that is back so soon will come again, so the next calm has to last longer.
                soon = now - self._shrunk_at < 2 * self._pace.down * self._patience
                self._patience = min(2 * self._patience, _MOST_PATIENCE) if soon else 1
            self._wanted, self._shrunk_at = target, -math.inf

    def _shrink(self, now: float, replicas: int) -> None:
        since = now - self._pace.down * self._patience
        needed = max(count for count, when in self._last_needed.items() if when > since)
        if self._wanted == replicas > max(needed, self._least) and now - self._shrunk_at >= self._pace.step:
            self._wanted, self._shrunk_at = replicas - 1, now


def _enough_for(load: StageLoad) -> int:
    if load.queue > _SHORT_QUEUE:
        return load.replicas
    busy = load.utilisation * load.replicas
    return min(load.replicas, math.ceil(busy / _EASY), max(load.requests, math.ceil(busy)))
