"""Ways to start a worker: as a Ray actor, or on a thread of this process."""

import math
import pkgutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dinfer.coordinator.resources import Cluster, Order, Resources, in_words
from dinfer.errors import BackendError
from dinfer.runtime.settings import WorkerSettings
from dinfer.wire.tls import Tls

# For an autoscaler to start a machine, and for that to fetch its image.
NEW_NODE_SECONDS = 600.0


class Traits(NamedTuple):
    """From a backend's class."""

    resources: Resources
    concurrency: int


class Started(NamedTuple):
    address: str
    node: str


class Launcher(Protocol):
    """A handle is whatever it likes."""

    def traits(self, kind: str) -> Traits: ...

    def cluster(self) -> Cluster | None:
        """None if it knows of no resources, and so lacks none."""

    def launch(self, order: Order, token: str) -> Any:
        """Begins to start a worker, so that several can start at once."""

    def wait_for(self, handle: Any, cancelled: threading.Event) -> Started:
        """Until the worker listens."""

    def stop(self, handles: Sequence[Any], gently: bool) -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class _Actor:
    actor: Any
    starting: Any
    order: Order
    listens: bool = False


class RayLauncher:
    def __init__(self, settings: WorkerSettings) -> None:
        from dinfer.coordinator import actors  # it imports Ray

        self._actors, self._settings = actors, settings
        self._traits: dict[str, Traits] = {}
        self._scouts: dict[str, Any] = {}  # by kind

    def traits(self, kind: str) -> Traits:
        """An actor reads them, so that no engine is imported here. Most then go on as the first worker."""
        if kind not in self._traits:
            scout = self._scouts[kind] = self._actors.launch(self._actors.WORKER)
            try:
                found = Traits(*self._actors.result(scout.traits.remote(kind), f"a worker for {kind!r}"))
            except BackendError:  # its library may be only on the nodes that the user's resources lead to
                found = Traits({}, 1)
            except BaseException:
                self._dismiss(kind)
                raise
            self._traits[kind] = found
            if found.resources:
                self._dismiss(kind)
        return self._traits[kind]

    def cluster(self) -> Cluster:
        return self._actors.cluster()

    def launch(self, order: Order, token: str) -> _Actor:
        if order.resources or order.node:
            self._dismiss(order.choice.kind)
        actor = self._scouts.pop(order.choice.kind, None)
        if actor is None:
            actor = self._actors.launch(self._actors.WORKER, resources=order.resources, node=order.node)
        return _Actor(actor, actor.start.remote(order.choice, token, self._settings), order)

    def wait_for(self, handle: _Actor, cancelled: threading.Event) -> Started:
        what, seconds = f"a worker for {handle.order.choice.name!r}", self._actors.START_SECONDS
        if resources := handle.order.resources:
            what += f" with {in_words(resources)}"
            seconds = NEW_NODE_SECONDS if self.cluster().may_grow else seconds
        started = Started(*self._actors.result(handle.starting, what, seconds, cancelled))
        handle.listens = True
        return started

    def stop(self, handles: Sequence[_Actor], gently: bool) -> None:
        for handle in handles:
            if not (gently and handle.listens):
                self._actors.kill(handle.actor)
        self._actors.stop([handle.actor for handle in handles if gently and handle.listens])

    def close(self) -> None:
        for kind in list(self._scouts):
            self._dismiss(kind)

    def _dismiss(self, kind: str) -> None:
        if (scout := self._scouts.pop(kind, None)) is not None:
            self._actors.kill(scout)


class ThreadLauncher:
    """For the backends that run beside standalone workers when there is no Ray."""

    def __init__(self, tls: Tls | None) -> None:
        self._settings = WorkerSettings(hang_seconds=math.inf, tls=tls)  # the process is not ours to end

    def traits(self, kind: str) -> Traits:
        return Traits({}, 1)

    def cluster(self) -> None:
        return None

    def launch(self, order: Order, token: str) -> Any:
        return pkgutil.resolve_name("dinfer_workers.worker:Worker")(
            order.choice, "127.0.0.1", 0, token, self._settings
        )

    def wait_for(self, handle: Any, cancelled: threading.Event) -> Started:
        return Started(handle.address, "")

    def stop(self, handles: Sequence[Any], gently: bool) -> None:
        for worker in handles:
            worker.close()

    def close(self) -> None:
        pass
