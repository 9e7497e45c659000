"""The one thread that owns a deployment's state. It waits for nothing but its own queue."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dinfer.errors import UnavailableError, as_error
from dinfer.serving.coordinator.control.calls import Call, Stop
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Observed
from dinfer.serving.coordinator.control.reconcile import reconcile
from dinfer.serving.coordinator.threads import in_background

logger = logging.getLogger(__name__)

_Answer = TypeVar("_Answer")

_TICK_SECONDS = 0.2
_STANDSTILL_SECONDS = 2.0


class ControlLoop:
    def __init__(
        self,
        desired: Desired,
        observed: Observed,
        perform: Callable[[Call, threading.Event], Any],
        before_each_pass: Callable[[Desired, Observed, float], None],
    ) -> None:
        """`perform` makes a call, on a thread of its own, and should give up when the event is set."""
        self._desired, self._observed = desired, observed
        self._perform, self._before_each_pass = perform, before_each_pass
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._under_way: dict[Call, tuple[float, threading.Event]] = {}
        self._waits: dict[Future[Any], Callable[[Desired, Observed], Any]] = {}
        self._is_closed, self._now = False, time.monotonic()
        self._thread = in_background("loop", self._run)

    def change(self, edit: Callable[[Desired, Observed], object]) -> None:
        """It is made before any later `wait` looks."""
        self._events.put(lambda: edit(self._desired, self._observed))

    def wait(self, look: Callable[[Desired, Observed], _Answer | None]) -> _Answer:
        """Until `look` gives something or raises. It is called after each pass."""
        answer: Future[_Answer] = Future()
        self._events.put(partial(self._waits.setdefault, answer, look))
        try:
            while not self._is_closed:
                with contextlib.suppress(TimeoutError):
                    return answer.result(_TICK_SECONDS)
            raise UnavailableError("The server is stopping.")
        finally:
            self._events.put(partial(self._waits.pop, answer, None))
            del answer  # or its error's traceback would keep the caller's frames, and with them a model

    def close(self) -> None:
        self._is_closed = True
        self._events.put(lambda: None)
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed:
            for step in (*self._next_events(), self._end_overdue, self._act, self._answer):
                try:
                    step()
                except Exception:
                    logger.exception("The coordinator has met a fault of its own, and goes on.")
        for _, cancelled in self._under_way.values():
            cancelled.set()

    def _next_events(self) -> list[Callable[[], object]]:
        events = []
        with contextlib.suppress(Empty):
            events.append(self._events.get(timeout=_TICK_SECONDS))
        events += [self._events.get() for _ in range(self._events.qsize())]
        before, self._now = self._now, time.monotonic()
        if self._now - before > _STANDSTILL_SECONDS:
            self._observed.awake_since = self._now
        return events

    def _end_overdue(self) -> None:
        for call, (deadline, cancelled) in list(self._under_way.items()):
            if self._now > deadline:
                cancelled.set()
                self._end(call, UnavailableError(f"There was no answer within {call.seconds:.0f} s."))

    def _act(self) -> None:
        self._before_each_pass(self._desired, self._observed, self._now)
        while not self._is_closed and (actions := reconcile(self._desired, self._observed, self._now)):
            for action in actions:
                action.begin(self._observed, self._now)
                if isinstance(action, Call):
                    self._launch(action)

    def _launch(self, call: Call) -> None:
        if isinstance(call, Stop):
            for other, (_, event) in self._under_way.items():
                if other.number == call.unwanted.number:
                    event.set()

        def perform() -> None:
            try:
                outcome = self._perform(call, cancelled)
            except Exception as error:
                outcome = as_error(error)
            self._events.put(lambda: self._end(call, outcome))

        self._under_way[call] = self._now + call.seconds, (cancelled := threading.Event())
        in_background(type(call).__name__.lower(), perform)

    def _end(self, call: Call, outcome: Any) -> None:
        if self._under_way.pop(call, None):
            call.end(self._observed, outcome, self._now)

    def _answer(self) -> None:
        for answer, look in list(self._waits.items()):
            try:
                if (found := look(self._desired, self._observed)) is None:
                    continue
                answer.set_result(found)
            except Exception as error:
                answer.set_exception(error)
            del self._waits[answer]
