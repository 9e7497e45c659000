"""Pauses that double after each failure."""

import math
from dataclasses import dataclass


@dataclass
class Backoff:
    """In seconds. It has no clock of its own."""

    first: float
    longest: float
    failures: int = 0
    due: float = -math.inf
    """When the next try may begin."""

    def fail(self, now: float = 0.0) -> float:
        """Gives the pause."""
        pause = min(math.ldexp(self.first, min(self.failures, 64)), self.longest)
        self.failures, self.due = self.failures + 1, now + pause
        return pause

    def reset(self) -> None:
        self.failures, self.due = 0, -math.inf
