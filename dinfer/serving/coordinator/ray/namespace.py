"""A deployment's place on a Ray. Named, its actors outlive their coordinator and can be found again."""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error, UnavailableError
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.coordinator.ray import actors, directory, portable
from dinfer.serving.coordinator.ray.actors import COORDINATOR, WORKER
from dinfer.serving.coordinator.ray.directory import NAME_LOCK, NAMESPACE
from dinfer.serving.coordinator.ray.node_probe import NodeProbe
from dinfer.serving.coordinator.threads import in_background

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_CRASH_SECONDS = 3.0  # for Ray to see that a lock's coordinator has died


class Namespace:
    def __init__(self, nodes: NodeProbe, name: str | None = None) -> None:
        """With no name, its actors end with this process."""
        self.nodes, self.name = nodes, name
        self.on_stop: Callable[[], None] = lambda: None
        """Another thread calls it when `dinfer stop` has asked for the deployment's end."""
        self.is_stopped = False

    def launch(
        self,
        role: str,
        choice: BackendChoice,
        resources: Resources | None,
        node: str = "",
        arguments: Sequence[Any] = (),
    ) -> Any:
        self.check_wanted()
        options = self.nodes.options(choice, node, pinned=role != WORKER)
        if self.name is not None:
            label = role if role == COORDINATOR else f"{role} {secrets.token_hex(4)}"
            options |= {"name": label, "namespace": NAMESPACE + self.name, "lifetime": "detached"}
        return actors.launch(role, resources, node, arguments, **options)

    def members(self, role: str) -> list[Any]:
        return [] if self.name is None else directory.members(self.name, role)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Meanwhile no other coordinator can have this name."""
        if self.name is None:
            yield
            return
        lock, released = _take_name(self.name), threading.Event()
        in_background("stop", partial(self._watch, lock, released))
        try:
            yield
        except Error:
            self.check_wanted()  # which is the cause of whatever else has failed
            raise
        finally:
            released.set()
            actors.kill(lock)

    def check_wanted(self) -> None:
        if self.is_stopped:
            raise UnavailableError(f"The deployment {self.name!r} has been stopped.") from None

    def _watch(self, lock: Any, released: threading.Event) -> None:
        while not self.is_stopped and not released.wait(_POLL_SECONDS):
            try:
                call = actors.submit(lock, "is_revoked")
                self.is_stopped = actors.result(call, "the name's lock", _CRASH_SECONDS)
            except Error as error:
                if released.is_set():
                    return
                self.is_stopped = actors.was_killed(error)  # `remove` has lost patience
                if not self.is_stopped and actors.has_lost_node():
                    # Another coordinator may now take the name. An orderly end would remove the deployment.
                    logger.error("This node has left its Ray. %s", directory.left_running(self.name))
                    os._exit(1)
        if self.is_stopped:
            self.nodes.abandoned.set()
            self.on_stop()


def _take_name(name: str) -> Any:
    start, said = time.monotonic(), False
    while True:
        with contextlib.suppress(ValueError):  # the name is taken
            return actors.launch_portable(portable.NameLock, name=NAME_LOCK, namespace=NAMESPACE + name)
        held = any(map(directory.answers, directory.members(name, NAME_LOCK)))
        if time.monotonic() - start > (_CRASH_SECONDS if held else directory.LOST_NODE_SECONDS):
            raise directory.already_running(name)
        said = said or (not held and directory.announce_wait(name))
        time.sleep(_POLL_SECONDS)
