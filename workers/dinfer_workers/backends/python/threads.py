"""The threads on which a model's code runs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from dinfer_workers.backends.python.api.log import logger

Result = TypeVar("Result")


class ModelThread:
    """A model may count on what `initialize` leaves in its thread, such as a connection or PyTorch's mode.

    It is a daemon, as an executor's thread is not, so a model that hangs cannot keep its process.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="dinfer-model", daemon=True).start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.begin(function, *arguments).result()

    def begin(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        outcome: Future[Result] = Future()
        self._jobs.put((outcome, function, arguments))
        return outcome

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        asyncio.set_event_loop(asyncio.new_event_loop())  # as a main thread would have
        while job := self._jobs.get():
            _do(*job)
            del job  # or it would keep requests that the model has dropped


def _do(outcome: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        outcome.set_result(function(*arguments))
    except BaseException as problem:
        outcome.set_exception(problem)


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
