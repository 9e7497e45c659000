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

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    with contextlib.suppress(KeyboardInterrupt):
        yield


def wait_for_ever() -> None:
    # A signal that the kernel gives to another thread would not end a wait with no timeout.
    while not threading.Event().wait(0.5):
        pass
