"""Lends a waiting thread to the hosts in its process."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from dinfer.errors import Error
from dinfer.graph import Array

Outcome = dict[str, Array] | Error


class Caller:
    """Handing a run to another thread and back costs as much as a small model.

    So the thread that asked runs each partition itself, unless it is busy with another branch.
    """

    __slots__ = ("_busy", "_inbox")

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Callable[[], None] | Outcome] = SimpleQueue()
        self._busy = threading.Lock()

    def offer(self, job: Callable[[], None]) -> bool:
        """Takes the job if the thread is free. The job calls `free` before it passes its results on."""
        if not self._busy.acquire(blocking=False):
            return False
        self._inbox.put(job)
        return True

    def free(self) -> None:
        self._busy.release()

    def finish(self, outcome: Outcome) -> None:
        self._inbox.put(outcome)

    def wait(self) -> Outcome:
        while callable(item := self._inbox.get()):
            item()
        return item
