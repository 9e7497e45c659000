"""What a coordinator does in the background while it serves."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from dinfer.errors import Error, brief
from dinfer.serving.coordinator.models.manager import ModelManager

if TYPE_CHECKING:
    from dinfer.serving.coordinator.front import Front

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
_DRAIN_SECONDS = 0.2
_TRIM_SECONDS = 5.0


class Upkeep:
    def __init__(self, manager: ModelManager, front: "Front", watch: bool, controlled: bool = False) -> None:
        """`controlled` if clients may load models."""
        self._manager, self._front = manager, front
        self._closed = threading.Event()
        self._repeat(self._obey, 0)
        self._repeat(manager.remove_drained, _DRAIN_SECONDS)
        self._repeat(manager.stop_idle_workers, _TRIM_SECONDS)
        if watch or controlled:
            self._repeat(manager.follow_repository if watch else manager.list_repository, WATCH_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._front.errands.put(None)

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

    def _obey(self) -> None:
        if (errand := self._front.errands.get()) is None:
            return
        (command, answer), failure = errand, None
        try:
            (self._manager.load if command.action == "load" else self._manager.unload)(command.model)
        except Exception as error:
            failure = error if isinstance(error, Error) else Error(brief(repr(error)))
        with contextlib.suppress(Error):
            answer(failure)


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="dinfer-upkeep", daemon=True).start()
