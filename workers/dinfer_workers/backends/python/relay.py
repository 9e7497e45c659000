"""An instance in a child process, for a worker whose own process is not free for it."""

import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from dinfer import _core
from dinfer.errors import BackendError, Error, TransientError, UnavailableError
from dinfer.ir.graph import Array
from dinfer.runtime.program import Program
from dinfer.runtime.settings import FINALIZE_SECONDS
from dinfer_workers.backends.python.folder import Model
from dinfer_workers.backends.python.pipe import Pipe, PipeClosed

logger = logging.getLogger(__name__)

_FIELDS = ("id", "sequence_id", "starts", "ends", "slot", "parameters", "timeout", "outputs", "leads_back")
_METRICS_SECONDS = 0.25


class RelayedInstance(Program):
    """A child that has died is started again for the next request."""

    def __init__(self, model: Model, python: str, hang_seconds: float, on_close: Callable[[], None]) -> None:
        self._start, self._on_close = partial(_Child, model, python, hang_seconds), on_close
        self._lock = threading.Lock()
        self._is_closed = False
        self._child = self._start()
        self.config, self.schedule = self._child.loaded

    def execute(self, requests: list[_core.Exchange]) -> None:
        with self._lock:
            if self._child.has_ended and not self._is_closed:
                self._child = self._start()
            child = self._child
        if self.schedule.slots:
            requests = child.with_their_state(requests)
        if requests:
            child.execute(requests)

    def metrics(self) -> list[dict[str, Any]]:
        return self._child.metrics()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._child.close()
        self._on_close()


class _Child:
    def __init__(self, model: Model, python: str, hang_seconds: float) -> None:
        self._hang_seconds = min(hang_seconds, threading.TIMEOUT_MAX / 2)
        self._label = f"The process of the Python model {model.name!r}"
        self._core = _Core()
        self._started_slots: set[int] = set()
        self._metrics: list[dict[str, Any]] = []
        self._reading: Future[Any] | None = None
        self._is_expected_to_end = True
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [python, "-P", "-u", "-m", f"{__package__}.child", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # the worker's own has its address, for a program to read
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # a Ctrl-C is for the worker, which has requests to finish
                )
            except OSError as error:
                ours.close()
                raise BackendError(
                    f"{self._label} cannot be started with {python}: {error.strerror}."
                ) from None
        self._pipe = Pipe(ours, self._core)
        self._pipe.start()
        self._watcher = threading.Thread(target=self._watch, name="dinfer-child", daemon=True)
        self._watcher.start()
        try:
            self.loaded = self._wait_for(self._pipe.begin("load", model), "Its load")
        except PipeClosed:
            raise BackendError(
                f"{self._label} {self._stop()} as it started, with {python}. The worker's log may say why."
            ) from None
        except BaseException:
            self._stop()
            raise
        self._is_expected_to_end = False

    @property
    def has_ended(self) -> bool:
        return self._pipe.closed.is_set()

    def with_their_state(self, requests: list[_core.Exchange]) -> list[_core.Exchange]:
        """Fails those whose sequences began in an earlier child."""
        self._started_slots.update(each.slot for each in requests if each.starts)
        for each in requests:
            if each.slot not in self._started_slots:
                each.fail(UnavailableError(f"{self._label} ended, and the sequence's state went with it."))
        return [each for each in requests if each.slot in self._started_slots]

    def execute(self, requests: list[_core.Exchange]) -> None:
        described = [
            (self._core.add(each), {field: getattr(each, field) for field in _FIELDS}, each.take_inputs())
            for each in requests
        ]
        try:
            running = self._pipe.begin("execute", described)
            del described  # and with it the inputs' shared memory
            self._wait_for(running, "A run")
        except PipeClosed:
            self._abandon()

    def metrics(self) -> list[dict[str, Any]]:
        """The last that were read, while the model keeps the GIL."""
        self._reading = reading = self._reading or self._pipe.begin("metrics")
        with contextlib.suppress(TimeoutError, PipeClosed):
            self._metrics, self._reading = reading.result(_METRICS_SECONDS), None
        return self._metrics

    def close(self) -> None:
        self._is_expected_to_end = True
        with contextlib.suppress(TimeoutError, PipeClosed):
            self._pipe.begin("close").result(FINALIZE_SECONDS)
        self._stop()

    def _wait_for(self, reply: Future[Any], what: str) -> Any:
        try:
            return reply.result(self._hang_seconds)
        except TimeoutError:
            error = BackendError(
                f"{self._label} was ended. {what} had passed --hang-timeout ({self._hang_seconds:g} s)."
            )
            self._core.abandon(error)  # or they would be tried again, and hang again
            self._process.kill()
            self._pipe.closed.wait()
            raise error from None

    def _stop(self) -> str:
        self._pipe.close()
        self._watcher.join(1)
        self._process.kill()
        self._watcher.join()
        return self._fate()

    def _watch(self) -> None:
        self._process.wait()
        with contextlib.suppress(ProcessLookupError):  # the processes that the model has started
            os.killpg(self._process.pid, signal.SIGKILL)
        self._pipe.close()
        self._pipe.closed.wait()
        if not self._is_expected_to_end:
            logger.error("%s %s.", self._label, self._fate())
        self._abandon()

    def _fate(self) -> str:
        status = self._process.returncode
        return f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"

    def _abandon(self) -> None:
        self._core.abandon(TransientError(f"{self._label} ended before it had answered."))


class _Core:
    """What the child asks of the core. It knows exchanges and calls by number."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._exchanges: dict[int, _core.Exchange] = {}
        self._calls: dict[int, _core.ModelCall] = {}

    def add(self, exchange: _core.Exchange) -> int:
        number = next(self._numbers)
        self._exchanges[number] = exchange
        return number

    def is_cancelled(self, number: int) -> bool:
        return (exchange := self._exchanges.get(number)) is None or exchange.is_cancelled

    def is_model_ready(self, number: int, model: str, version: str) -> bool:
        return self._exchanges[number].is_model_ready(model, version)

    def send(self, number: int, outputs: dict[str, Array]) -> None:
        if exchange := self._exchanges.get(number):
            exchange.send(outputs)

    def finish(self, number: int, outputs: dict[str, Array] | None) -> None:
        if exchange := self._exchanges.get(number):
            exchange.finish(outputs)

    def fail(self, number: int, error: Error) -> None:
        if exchange := self._exchanges.get(number):
            exchange.fail(error)

    def forget(self, number: int, error: Error | None) -> None:
        """The child has let go of it, and may have failed it just before."""
        if (exchange := self._exchanges.pop(number, None)) and error:
            exchange.fail(error)

    def begin_call(self, callers: list[int], *arguments: Any) -> int:
        number = next(self._numbers)
        self._calls[number] = _core.ModelCall([self._exchanges[each] for each in callers], *arguments)
        return number

    def next_part(self, number: int) -> dict[str, Array] | None:
        return self._calls[number].next()

    def cancel_call(self, number: int) -> None:
        if call := self._calls.get(number):
            call.cancel()

    def forget_call(self, number: int) -> None:
        self._calls.pop(number, None)

    def abandon(self, error: Error) -> None:
        for number in list(self._exchanges):
            self.forget(number, error)
        for number in list(self._calls):
            self.cancel_call(number)
        self._calls.clear()
