"""Bounds what a gateway takes on, so that an overload is refused at once and the rest is served in time."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass

from dinfer.errors import LimitError

_SAMPLES = 16
# A request is taken only if it should need less than this share of its deadline, since waits vary.
_SHARE_OF_DEADLINE = 0.7


@dataclass(slots=True)
class Ticket:
    model: str
    size: int
    place: int
    """How many requests' worth of time it can expect to take."""
    since: float


class Admission:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.requests = self.bytes = self.refused = 0
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self.in_flight: Counter[str] = Counter()
        self._seconds_per_place: dict[str, deque[float]] = {}

    def enter(self, model: str, size: int, at_once: int, deadline: float | None) -> Ticket:
        """`at_once` is how many of the model's requests can make progress together."""
        now, ahead = time.monotonic(), self.in_flight[model]
        if self.requests >= self._max_requests:
            raise self._refusal(f"it has its limit of {self._max_requests} requests")
        if self.requests and self.bytes + size > self._max_bytes:
            raise self._refusal(f"its requests would hold over its limit of {self._max_bytes} bytes")
        # Run in order, a long queue would spend all its time on requests that are about to expire.
        if (
            deadline is not None
            and ahead >= 2 * at_once
            and len(samples := self._seconds_per_place.get(model, ())) == _SAMPLES
        ):
            expected = (ahead + 1) * statistics.median_low(samples)
            if expected > _SHARE_OF_DEADLINE * (deadline - now):
                raise self._refusal(f"the wait would be about {expected:.3g} s, too near the deadline")
        self.requests += 1
        self.bytes += size
        self.in_flight[model] += 1
        return Ticket(model, size, max(ahead + 1, at_once), now)

    def leave(self, ticket: Ticket, typical: bool) -> None:
        """`typical` if it was answered at the first attempt, so that its time tells of the queue."""
        self.requests -= 1
        self.bytes -= ticket.size
        self.in_flight[ticket.model] -= 1
        if typical:
            if ticket.model not in self._seconds_per_place:
                self._seconds_per_place[ticket.model] = deque(maxlen=_SAMPLES)
            self._seconds_per_place[ticket.model].append((time.monotonic() - ticket.since) / ticket.place)

    def keep_only(self, models: Container[str]) -> None:
        self.in_flight = +self.in_flight
        self._seconds_per_place = {
            key: kept for key, kept in self._seconds_per_place.items() if key in models
        }

    def _refusal(self, reason: str) -> LimitError:
        self.refused += 1
        return LimitError(f"The server is overloaded: {reason}. Try again later.")
