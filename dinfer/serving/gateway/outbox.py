"""What a gateway has for its coordinator, which has no port and so comes to fetch it."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from dinfer.errors import Error, LimitError

Action = Literal["load", "unload"]

_MOST_COMMANDS = 64
_MOST_ITEMS = 10_000


class Command(NamedTuple):
    number: int
    action: Action
    model: str
    config: str = ""
    """Of a load: JSON to use in place of the model's config.pbtxt."""
    pins: Mapping[str, Any] = {}
    """Of a load: the fields of the model's `Pins` to change."""
    with_steps: bool = False
    """Of an unload: whether the models that were loaded only for this one go too."""


Commands = queue.SimpleQueue[tuple[Command, Callable[[Error | None], None]] | None]
"""Those that a coordinator has fetched, each with the way to answer it."""


class Outbox(logging.Handler):
    """Clients' commands, and the gateway's log."""

    def __init__(self) -> None:
        super().__init__()
        self._items: queue.SimpleQueue[Command | logging.LogRecord] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._asked: dict[int, tuple[Command, asyncio.Future[Error | None]]] = {}
        self._dropped = 0
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._polled = time.monotonic()

    def unpolled_seconds(self) -> float:
        return time.monotonic() - self._polled

    def emit(self, record: logging.LogRecord) -> None:
        if self._items.qsize() >= _MOST_ITEMS:
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped} lines are missing here: they came faster than they were written."
            self._items.put(logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None))
            self._dropped = 0
        where = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        plain = {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": where}
        self._items.put(logging.makeLogRecord(vars(record) | plain))
        self._caught_up.clear()

    def wait_until_taken(self, seconds: float) -> None:
        self._caught_up.wait(seconds)

    async def ask(self, action: Action, model: str, **details: Any) -> None:
        """The coordinator sees a command through even if its client gives up."""
        if len(self._asked) >= _MOST_COMMANDS:
            raise LimitError(f"{_MOST_COMMANDS} loads and unloads are waiting already. Try again later.")
        command = Command(next(self._numbers), action, model[:1000], **details)
        outcome: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self._asked[command.number] = command, outcome
        self._items.put(command)
        if error := await asyncio.shield(outcome):
            raise error

    async def answer(self, number: int, error: Error | None) -> None:
        if asked := self._asked.pop(number, None):
            asked[1].set_result(error)

    def ask_again(self) -> None:
        """To load or unload twice does no harm."""
        for command, _ in list(self._asked.values()):
            self._items.put(command)

    def take(self, seconds: float) -> list[Command | logging.LogRecord]:
        """From one thread, which is not the event loop's."""
        self._polled = time.monotonic()
        with self.lock:  # type: ignore[union-attr]
            if self._items.empty():  # and what the last call took has arrived, or there would not be this one
                self._caught_up.set()
        try:
            first = self._items.get(timeout=seconds)
        except queue.Empty:
            return []
        return [first, *(self._items.get() for _ in range(self._items.qsize()))]
