"""What it takes to start workers, and the way that needs no Ray."""

import math
import pkgutil
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from dinfer.backend.registry import BackendChoice
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.tls import Tls
from dinfer.serving.coordinator.placement.resources import Cluster, Order, Traits


class Started(NamedTuple):
    address: str
    node: str


class Launcher(Protocol):
    """A handle is whatever it likes."""

    def traits(self, choice: BackendChoice) -> Traits: ...

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> Cluster | None:
        """With the nodes that cannot run these. None if it knows of no resources, and so lacks none."""

    def left_running(self) -> Sequence[tuple[Any, Order, Started]]:
        """The workers of an earlier coordinator, each with its handle."""

    def launch(self, order: Order, token: str) -> Any:
        """Begins to start a worker, so that several can start at once."""

    def wait_for(self, handle: Any, cancelled: threading.Event) -> Started:
        """Until the worker listens."""

    def stop(self, handles: Sequence[Any], gently: bool) -> None: ...

    def close(self) -> None: ...


class ThreadLauncher:
    """For the backends that run beside standalone workers when there is no Ray."""

    def __init__(self, tls: Tls | None) -> None:
        self._settings = WorkerSettings(hang_timeout=math.inf, tls=tls)  # the process is not ours to end

    def traits(self, choice: BackendChoice) -> Traits:
        return Traits({}, 1)

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> None:
        return None

    def left_running(self) -> tuple[()]:
        return ()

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
