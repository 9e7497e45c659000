"""The time that tuning may take, and its progress."""

import logging
import time

logger = logging.getLogger(__name__)

_BAR_CELLS = 20


class OutOfTime(Exception):
    pass


class Budget:
    """A run or a compilation that has begun cannot be cut short, so the last one may overrun it."""

    def __init__(self, seconds: float, quiet: bool = False) -> None:
        self.seconds, self._quiet = seconds, quiet
        self._start = time.monotonic()
        self._phase_end = self._start + seconds
        self._shown = -2
        self.ran_out = False
        """Whether anything was left undone for want of time."""

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """Of this phase."""
        return self._phase_end - time.monotonic()

    def allow_until(self, share: float) -> None:
        """Begins a phase, which must leave the rest of the time to those after it."""
        self._phase_end = self._start + share * self.seconds

    def check(self) -> None:
        if self.left <= 0:
            self.ran_out = True
            raise OutOfTime

    def show(self, done: float, doing: str) -> None:
        cells = int(_BAR_CELLS * min(max(done, self.spent / (self.seconds or 1)), 1))
        if cells > self._shown + 1 and not self._quiet:  # in a log, each is a line
            self._shown = cells
            logger.info("Tuning [%s] %s", ("#" * cells).ljust(_BAR_CELLS, "-"), doing)
