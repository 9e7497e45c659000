"""The process of a RelayedInstance. It lasts for as long as its socket is open."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from dinfer.errors import Error
from dinfer.ir.graph import Array
from dinfer.runtime.program import Schedule
from dinfer_workers.backends.python.api.context import context
from dinfer_workers.backends.python.folder import Model
from dinfer_workers.backends.python.instance import Instance
from dinfer_workers.backends.python.pipe import Pipe


class _Exchange:
    """It stands for one of the worker's, as the next does for a ModelCall."""

    def __init__(self, pipe: Pipe, number: int, fields: dict[str, Any], inputs: dict[str, Array]) -> None:
        vars(self).update(fields)
        self.number, self.has_ended = number, False
        self._pipe, self._inputs = pipe, inputs
        self._error: Error | None = None

    @property
    def is_cancelled(self) -> bool:
        return bool(self._pipe.call("is_cancelled", self.number))

    def is_model_ready(self, model: str, version: str) -> bool:
        return bool(self._pipe.call("is_model_ready", self.number, model, version))

    def take_inputs(self) -> dict[str, Array]:
        return vars(self).pop("_inputs")  # type: ignore[no-any-return]

    def send(self, outputs: dict[str, Array]) -> None:
        if not self.has_ended:
            self._pipe.call("send", self.number, outputs)

    def finish(self, outputs: dict[str, Array] | None) -> None:
        if not self.has_ended:
            self._pipe.call("finish", self.number, outputs)
            self.has_ended = True

    def fail(self, error: Error) -> None:
        if not self.has_ended:
            self.has_ended, self._error = True, error
            self._pipe.tell("fail", self.number, error)

    def __del__(self) -> None:
        self._pipe.tell("forget", self.number, self._error)


class _Call:
    _number: int | None = None

    def __init__(self, pipe: Pipe, callers: Sequence[_Exchange], *arguments: Any) -> None:
        self._pipe = pipe
        self._number = pipe.call("begin_call", [each.number for each in callers], *arguments)

    def next(self) -> Any:
        return self._pipe.call("next_part", self._number)

    def cancel(self) -> None:
        self._pipe.tell("cancel_call", self._number)

    def __del__(self) -> None:
        self._pipe.tell("forget_call", self._number)


class _Server:
    def __init__(self, connected: socket.socket) -> None:
        self.pipe = Pipe(connected, self)
        self._turn = threading.Lock()
        context.begin_call = partial(_Call, self.pipe)

    def load(self, model: Model) -> tuple[str, Schedule]:
        self._instance = Instance(model, lambda: None)
        return self._instance.config, self._instance.schedule

    def execute(self, requests: list[tuple[Any, ...]]) -> None:
        exchanges: list[Any] = [_Exchange(self.pipe, *each) for each in requests]
        if not self._turn.acquire(blocking=False):
            self._instance.execute(exchanges)  # the model's thread is waiting for these very requests
            return
        try:
            self._instance.model_thread.call(self._instance.execute, exchanges)
        finally:
            self._turn.release()

    def metrics(self) -> list[dict[str, Any]]:
        return self._instance.metrics()

    def close(self) -> None:
        self._instance.close()


def main(descriptor: str) -> None:
    connected = socket.socket(fileno=int(descriptor))
    connected.set_inheritable(False)
    pipe = _Server(connected).pipe
    pipe.start()
    pipe.closed.wait()
    os.killpg(os.getpid(), signal.SIGKILL)  # with the threads and processes that the model has started


if __name__ == "__main__":
    main(sys.argv.pop())
