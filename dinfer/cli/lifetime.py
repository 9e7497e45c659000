"""For commands that run until they are told to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """The first signal unwinds the block, as an orderly stop. Later ones cannot interrupt the clean-up."""

    def stop(_number: int, _frame: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _heeded_signals():
        signal.signal(number, stop)
    with contextlib.suppress(KeyboardInterrupt):
        yield


@contextlib.contextmanager
def event_set_on_signals() -> Iterator[threading.Event]:
    """A signal only sets the event, and the block stops in its own time."""
    stop = threading.Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in _heeded_signals()}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _heeded_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


def wait_for_ever() -> None:
    # A signal that the kernel gives to another thread would not end a wait with no timeout.
    while not threading.Event().wait(0.5):
        pass
