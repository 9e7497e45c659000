"""What the API's functions know of the one instance that this process has."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from dinfer import _core

batch: ContextVar[Sequence[_core.Exchange]] = ContextVar("batch", default=())
"""Set within `execute`, and in the tasks that it starts."""


class Context:
    def __init__(self) -> None:
        self.name = ""
        self.folder = ""
        """Its version's."""
        self.begin_call: Callable[..., Any] = _core.ModelCall
        self.running: dict[int, Sequence[_core.Exchange]] = {}
        """The batches whose `execute` has not returned."""
        self.loop: asyncio.AbstractEventLoop | None = None
        self.blocking_calls: weakref.WeakSet[object] = weakref.WeakSet()
        """Those for which the loop's own thread waits, or may come to wait."""
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.RLock()  # the collector may run a model's code at any moment

    def add_open(self, sender: Any) -> None:
        with self._lock:
            self._open.add(sender)

    def callers(self) -> Sequence[_core.Exchange]:
        """The requests that a call is made for. A model's own thread may be working for any that is open."""
        own = batch.get()
        if waiting := [each for each in own if not each.has_ended]:
            return waiting
        with self._lock:
            known = [sender.exchange for sender in self._open]
        known += [each for exchanges in list(self.running.values()) for each in exchanges]
        return [each for each in known if not each.has_ended] or own or known


context = Context()
