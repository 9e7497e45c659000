"""The coordinator's calls to one gateway, which is a Ray actor."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from dinfer.errors import Error, UnavailableError
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.node_probe import Survey
from dinfer.serving.gateway.outbox import Command
from dinfer.serving.gateway.settings import Addresses

_POLL_SECONDS = 1.0
_LOG_SECONDS = 0.05  # lines gather meanwhile, as each call costs the gateway a millisecond


class GatewayClient:
    def __init__(self, actor: Any, node: str, survey: Survey, started: Callable[[], Addresses]) -> None:
        self.actor, self.node = actor, node
        self.lost = threading.Event()
        self._survey, self._started = survey, started

    @cached_property
    def addresses(self) -> Addresses:
        """It waits for the gateway to listen."""
        return self._started()

    def call(self, method: str, *arguments: Any, idle: bool = False) -> Any:
        who, check_node = f"The gateway at {self.addresses.grpc}", self._survey.watch(self.node)

        def check() -> None:
            check_node()
            if self.lost.is_set():
                raise UnavailableError(f"{who} cannot be reached.")

        try:
            return actors.call(self.actor, method, arguments, who, check, idle=idle)
        except actors.ActorLost:
            self.lost.set()
            raise

    def relay(self, on_command: Callable[["GatewayClient", Command], None]) -> None:
        """Passes on its log and its clients' commands while it lives, since it still logs while it drains."""

        def relay() -> None:
            items: list[Command | logging.LogRecord] = []
            with contextlib.suppress(Error):
                while True:
                    items = self.call("take_outbox", _POLL_SECONDS, idle=not items)
                    for item in items:
                        if isinstance(item, Command):
                            on_command(self, item)
                        else:
                            log_again(item)
                    if any(isinstance(item, logging.LogRecord) for item in items):
                        time.sleep(_LOG_SECONDS)
            self.lost.set()

        threading.Thread(target=relay, name="dinfer-relay", daemon=True).start()


def log_again(record: logging.LogRecord) -> None:
    """For one from another process."""
    if (destination := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        destination.handle(record)
