"""A deployment's place on a Ray. Named, its actors outlive their coordinator and can be found again."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error, UnavailableError
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.coordinator.ray import actors, directory, portable
from dinfer.serving.coordinator.ray.actors import COORDINATOR, WORKER
from dinfer.serving.coordinator.ray.directory import LEASE, NAMESPACE
from dinfer.serving.coordinator.ray.node_probe import Survey

_POLL_SECONDS = 0.5
_CRASH_SECONDS = 3.0  # for Ray to see that a lease's coordinator has died


class Site:
    def __init__(self, survey: Survey, name: str | None = None) -> None:
        """With no name, its actors end with this process."""
        self.survey, self.name = survey, name
        self.revoked = threading.Event()
        """Set when `dinfer stop` has asked for its end."""

    def launch(
        self,
        role: str,
        choice: BackendChoice,
        resources: Resources | None,
        node: str = "",
        arguments: Sequence[Any] = (),
    ) -> Any:
        self._check_wanted()
        options = self.survey.options(choice, node, pinned=role != WORKER)
        if self.name is not None:
            label = role if role == COORDINATOR else f"{role} {secrets.token_hex(4)}"
            options |= {"name": label, "namespace": NAMESPACE + self.name, "lifetime": "detached"}
        return actors.launch(role, resources, node, arguments, **options)

    def members(self, role: str) -> list[Any]:
        return [] if self.name is None else directory.members(self.name, role)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Meanwhile no other coordinator can have this name."""
        if self.name is None:
            yield
            return
        lease, released = _take_lease(self.name), threading.Event()
        threading.Thread(target=self._watch, args=(lease, released), name="dinfer-lease", daemon=True).start()
        try:
            yield
        except Error:
            self._check_wanted()  # which is the cause of whatever else has failed
            raise
        finally:
            released.set()
            actors.kill(lease)

    @contextlib.contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """If `dinfer stop` comes meanwhile, another thread calls `interrupt`, and the block raises."""
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_POLL_SECONDS):
                if self.revoked.is_set():
                    return interrupt()
            return None

        (watcher := threading.Thread(target=watch, name="dinfer-stop", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
        self._check_wanted()

    def _check_wanted(self) -> None:
        if self.revoked.is_set():
            raise UnavailableError(f"The deployment {self.name!r} has been stopped.") from None

    def _watch(self, lease: Any, released: threading.Event) -> None:
        while not released.wait(_POLL_SECONDS):
            with contextlib.suppress(Error):
                try:
                    revoked = actors.call(lease, "is_revoked", (), "The lease")
                except actors.ActorLost:  # it is being restarted, or `remove` has lost patience
                    revoked = not self.members(LEASE)
                if revoked:
                    self.revoked.set()
                    self.survey.abandoned.set()


def _take_lease(name: str) -> Any:
    start, said = time.monotonic(), False
    while True:
        with contextlib.suppress(ValueError):  # the name is taken
            return actors.launch_portable(portable.Lease, name=LEASE, namespace=NAMESPACE + name)
        held = any(map(directory.answers, directory.members(name, LEASE)))
        if time.monotonic() - start > (_CRASH_SECONDS if held else directory.LOST_NODE_SECONDS):
            raise directory.already_running(name)
        said = said or (not held and directory.announce_wait(name))
        time.sleep(_POLL_SECONDS)
