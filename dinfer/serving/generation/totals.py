"""What a model's streams have done so far."""

import bisect
import threading
from collections.abc import Sequence
from typing import NamedTuple


class Histogram(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[int]
    """The last is of what is over every bound."""
    total: float = 0.0

    @classmethod
    def of(cls, *bounds: float) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def with_one_more(self, value: float) -> "Histogram":
        counts = list(self.counts)
        counts[bisect.bisect_left(self.bounds, value)] += 1
        return Histogram(self.bounds, counts, self.total + value)

    @property
    def mean(self) -> float:
        return self.total / max(sum(self.counts), 1)


class Totals:
    """Any thread may add to them, or read one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.prompt_tokens = self.generated_tokens = 0
        self.first_token_seconds = Histogram.of(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
        self.tokens_per_second = Histogram.of(1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)

    def add_first_token(self, prompt_tokens: int, seconds: float) -> None:
        with self._lock:
            self.prompt_tokens += prompt_tokens
            self.first_token_seconds = self.first_token_seconds.with_one_more(seconds)

    def add_token(self) -> None:
        with self._lock:
            self.generated_tokens += 1

    def add_pace(self, tokens_per_second: float) -> None:
        with self._lock:
            self.tokens_per_second = self.tokens_per_second.with_one_more(tokens_per_second)
