"""Moves workers to a node that has joined, or come back, while others are crowded."""

import logging
import threading
from collections.abc import Callable, Mapping

from dinfer.errors import brief
from dinfer.serving.coordinator.replicas import Replicas
from dinfer.serving.gateway.table import Traffic

logger = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 300.0


class Rebalancer:
    """One worker at a time. The new one serves before the old one drains."""

    def __init__(self, replicas: Replicas, traffic: Callable[[], Mapping[str, Traffic]]) -> None:
        self._replicas, self._traffic = replicas, traffic
        self._closed = threading.Event()
        self._moving = threading.Event()
        threading.Thread(target=self._keep_balanced, name="dinfer-balancing", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._moving.set()

    def _keep_balanced(self) -> None:
        pause = CHECK_SECONDS
        while not self._closed.wait(pause):
            try:
                self._replicas.drop_drained(self._traffic)
                if move := self._replicas.best_move():
                    self._moving = threading.Event()  # which another load may set, to get the resources
                    old, new = move[0].worker, self._replicas.move(*move, self._moving).worker
                    logger.info(
                        "Moved a worker for %r from %s to %s.", old.info.backend, old.address, new.address
                    )
                pause = CHECK_SECONDS
            except Exception as error:
                if not self._closed.wait(pause):
                    logger.warning("Cannot move a worker: %s", brief(error))
                pause = min(4 * pause, _LONGEST_RETRY_SECONDS)
