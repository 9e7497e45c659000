"""How often a transient error is tried again."""

import time
from collections.abc import Callable
from typing import TypeVar

from dinfer.errors import TransientError

Answer = TypeVar("Answer")

MAX_ATTEMPTS = 6


def backoff_seconds(failures: int) -> float:
    """The first retry is immediate, since it goes elsewhere if it can."""
    return 0.0 if failures <= 1 else min(0.005 * 2.0**failures, 0.5)


def with_retries(call: Callable[[], Answer]) -> Answer:
    for failures in range(1, MAX_ATTEMPTS):
        try:
            return call()
        except TransientError:
            time.sleep(backoff_seconds(failures))
    return call()


class RetryBudget:
    """Keeps retries from multiplying the load on a backend that is already failing."""

    BURST = 100.0
    PER_SUCCESS = 1.0
    PER_SECOND = 10.0

    def __init__(self) -> None:
        self._tokens = self.BURST
        self._refilled = time.monotonic()

    def succeeded(self) -> None:
        self._tokens = min(self.BURST, self._tokens + self.PER_SUCCESS)

    def spend(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self.BURST, self._tokens + (now - self._refilled) * self.PER_SECOND)
        self._refilled = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
