"""A steady load, with every answer checked."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

from tests.support.processes import wait_until

_LONGEST_SECONDS = 180
_PERIOD_SECONDS = 0.04


@contextlib.contextmanager
def steady_load(ask_and_check, threads=4, flat_out=False):
    """Calls `ask_and_check(n)` with ever new numbers until the block ends. Any exception fails the test.

    Unless `flat_out`, it leaves the cores to the processes whose start the test is waiting for.
    """
    numbers, stop, end = itertools.count(), threading.Event(), time.monotonic() + _LONGEST_SECONDS
    answered, period = [], 0 if flat_out else _PERIOD_SECONDS

    def work(place):
        due = time.monotonic() + period * place / threads
        while not stop.wait(due - time.monotonic()) and time.monotonic() < end:
            due = time.monotonic() + period
            ask_and_check(number := next(numbers))
            answered.append(number)

    def goes_on(requests=20):
        target = len(answered) + requests
        wait_until(lambda: len(answered) >= target or any(call.done() for call in calls), 60)
        for call in calls:
            if call.done():
                call.result()

    def finish():
        if not stop.is_set():
            goes_on()
            stop.set()
            wait(calls)

    with ThreadPoolExecutor(threads) as pool:
        calls = [pool.submit(work, place) for place in range(threads)]
        try:
            goes_on()
            yield SimpleNamespace(goes_on=goes_on, end=finish)
            finish()
        finally:
            stop.set()
    for call in calls:
        call.result()
