"""Word that a worker's or a gateway's process is to end soon."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dinfer import timers
from dinfer.runtime.settings import DRAIN_SECONDS


class Notice(NamedTuple):
    reason: str
    """It follows "since" in the log."""
    handover_seconds: float
    """For so long it may go on as before, while another takes over."""
    drain_seconds: float
    """It then has so long to finish its requests."""
    node_stays: bool = True


def notice_of(reason: str, seconds: float | None = None) -> Notice:
    """`seconds` is all the time that the process has left, if there is such a limit."""
    if seconds is None:
        return Notice(reason, timers.HANDOVER.seconds, DRAIN_SECONDS)
    drain = min(max(seconds, 0) / 2, DRAIN_SECONDS)
    return Notice(reason, max(seconds, 0) - drain, drain)


class Notices:
    """Calls `leave` with the first that is given, on a thread of its own. SIGTERM gives one.

    It must be made on the main thread.
    """

    def __init__(self, leave: Callable[[Notice], None]) -> None:
        self._leave, self._first = leave, threading.Lock()
        _handle_sigterm(lambda *_: self.give(notice_of("it got SIGTERM")))

    def give(self, notice: Notice) -> None:
        if self._first.acquire(blocking=False):
            threading.Thread(target=self._leave, args=(notice,), name="dinfer-leave", daemon=True).start()


def _handle_sigterm(handler: Callable[..., None]) -> None:
    """In this process alone: a child that a model forks must end when it is terminated."""

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    # Python would forget one that reached the child before `restore`.
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
