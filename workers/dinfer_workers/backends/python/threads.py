"""The threads on which a model's code runs."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from dinfer_workers.backends.python.api.log import logger

Result = TypeVar("Result")


class ModelThread:
    """A model may count on what `initialize` leaves in its thread, such as a connection or PyTorch's mode."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="dinfer-model", daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        # A Future would cost several times as much, for each batch.
        outcome: list[Any] = [None, None]
        done = threading.Lock()
        done.acquire()
        self._jobs.put((function, arguments, outcome, done))
        done.acquire()
        if outcome[1] is not None:
            raise outcome.pop()
        result: Result = outcome[0]
        return result

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        asyncio.set_event_loop(asyncio.new_event_loop())  # as a main thread would have
        while job := self._jobs.get():
            _do(*job)
            del job  # or it would keep requests that the model has dropped


def _do(function: Callable[..., Any], arguments: tuple[Any, ...], outcome: list[Any], done: Any) -> None:
    try:
        outcome[0] = function(*arguments)
    except BaseException as problem:
        outcome[1] = problem
    done.release()


def start_loop() -> asyncio.AbstractEventLoop:
    """For an `execute` that is async. It runs until it is stopped."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            try:
                return loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task
                logger.exception("A task asked to end the process.")

    threading.Thread(target=serve, name="dinfer-model-loop", daemon=True).start()
    return loop
