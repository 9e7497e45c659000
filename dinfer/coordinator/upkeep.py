"""What a coordinator does in the background while it serves."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from dinfer.coordinator.manager import ModelManager
from dinfer.errors import Error, brief
from dinfer.gateway.outbox import Command

if TYPE_CHECKING:
    from dinfer.coordinator.front import Front

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
_DRAIN_SECONDS = 0.2
_TRIM_SECONDS = 5.0
_LOG_SECONDS = 0.05  # lines gather meanwhile, as each call costs the gateway a millisecond


class Upkeep:
    def __init__(self, manager: ModelManager, front: "Front", watch: bool, controlled: bool = False) -> None:
        """`controlled` if clients may load models."""
        self._manager, self._front = manager, front
        self._closed = threading.Event()
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        _in_background(self._read_outbox)
        self._repeat(self._obey, 0)
        self._repeat(manager.remove_drained, _DRAIN_SECONDS)
        self._repeat(manager.stop_idle_workers, _TRIM_SECONDS)
        if watch or controlled:
            self._repeat(manager.follow_repository if watch else manager.list_repository, WATCH_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._commands.put(None)

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        def repeat() -> None:
            reported = ""
            while not self._closed.wait(seconds):
                try:
                    chore()
                    reported = ""
                except Exception as error:
                    # If the server is stopping, it has been closed by the end of this pause.
                    if not self._closed.wait(WATCH_SECONDS) and brief(error) != reported:
                        logger.warning("%s", reported := brief(error))

        _in_background(repeat)

    def _read_outbox(self) -> None:
        """For as long as the gateway lives, since it still logs while it drains."""
        with contextlib.suppress(Error):
            while True:
                items = self._front.take_outbox()
                for item in items:
                    if isinstance(item, Command):
                        self._commands.put(item)
                    elif (destination := logging.getLogger(item.name)).isEnabledFor(item.levelno):
                        destination.handle(item)
                if any(isinstance(item, logging.LogRecord) for item in items):
                    time.sleep(_LOG_SECONDS)

    def _obey(self) -> None:
        if (command := self._commands.get()) is None:
            return
        failure = None
        try:
            (self._manager.load if command.action == "load" else self._manager.unload)(command.model)
        except Exception as error:
            failure = error if isinstance(error, Error) else Error(brief(repr(error)))
        with contextlib.suppress(Error):
            self._front.answer(command, failure)


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="dinfer-upkeep", daemon=True).start()
