"""An event loop on a thread of its own, for code that is itself synchronous."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")

_finding_loop = threading.Lock()


@cache
def _process_loop() -> asyncio.AbstractEventLoop:
    """grpc.aio wants one loop per process."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dinfer-grpc", daemon=True).start()
    return loop


def run_on_loop(coroutine: Coroutine[Any, Any, Result]) -> Result:
    with _finding_loop:  # `cache` alone gives a loop each to threads that come at once
        loop = _process_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


class Tasks:
    """Background tasks. asyncio holds a task only weakly, so something has to keep it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
