"""What was measured in one step, in a form that adds up over processes and shards."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dinfer.tools.loadtest.latencies import Latencies

# Two statuses that are the generator's own, beside gRPC's.
WRONG_ANSWER, NOT_SENT = "WRONG_ANSWER", "NOT_SENT"

Window = tuple[float, float]
"""From and until, in Unix time."""


@dataclass(slots=True)
class Moment:
    """A slice of the timeline. Answers fall where they came, and the rest where the request was due."""

    answers: int = 0
    errors: int = 0
    timed: int = 0
    total_ms: float = 0.0
    longest_ms: float = 0.0

    def add(self, other: "Moment") -> None:
        self.answers += other.answers
        self.errors += other.errors
        self.timed += other.timed
        self.total_ms += other.total_ms
        self.longest_ms = max(self.longest_ms, other.longest_ms)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    windows: tuple[Window, ...]
    """When anything was measured. They are in order, and apart."""
    succeeded: int
    errors: dict[str, int]
    error_examples: dict[str, str]
    histogram: str
    timeline: dict[int, Moment]
    """By Unix time over a moment's length, so that the timelines of shards line up."""
    held_back: int
    """Requests that had to wait, because as many as allowed were outstanding."""
    cpu_share: float
    """Of a core, that the busiest event loop took."""
    lag_ms: float
    """How late the slowest event loop was with its timers or its requests, on average."""

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.windows)

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def throughput(self) -> float:
        """Answers that came after the end do not count, or a server could seem to keep any pace."""
        answers = sum(moment.answers for moment in self.timeline.values())
        return answers / self.seconds if self.seconds else 0.0


def combine(parts: Sequence[Measurement]) -> Measurement:
    errors: Counter[str] = Counter()
    timeline: dict[int, Moment] = {}
    for part in parts:
        errors.update(part.errors)
        for index, moment in part.timeline.items():
            timeline.setdefault(index, Moment()).add(moment)
    return Measurement(
        windows=_union(window for part in parts for window in part.windows),
        succeeded=sum(part.succeeded for part in parts),
        errors=dict(errors.most_common()),
        error_examples={status: text for part in parts for status, text in part.error_examples.items()},
        histogram=Latencies(part.histogram for part in parts).encode(),
        timeline=dict(sorted(timeline.items())),
        held_back=sum(part.held_back for part in parts),
        cpu_share=max(part.cpu_share for part in parts),
        lag_ms=max(part.lag_ms for part in parts),
    )


def _union(windows: Iterable[Window]) -> tuple[Window, ...]:
    joined: list[Window] = []
    for start, end in sorted(windows):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return tuple(joined)
