"""Ways to start a worker: as a Ray actor, or on a thread of this process."""

import pkgutil
from collections.abc import Sequence
from typing import Any, Protocol

from dinfer.backend.registry import BackendChoice
from dinfer.runtime.settings import WorkerSettings
from dinfer.wire.tls import Tls


class Launcher(Protocol):
    """A handle is whatever it likes."""

    def launch(self, choice: BackendChoice, token: str) -> Any:
        """Begins to start a worker, so that several can start at once."""

    def address_of(self, handle: Any) -> str:
        """Waits until the worker listens."""

    def stop(self, handles: Sequence[Any], gently: bool) -> None: ...


class RayLauncher:
    def __init__(self, settings: WorkerSettings) -> None:
        from dinfer.coordinator import actors  # it imports Ray

        self._actors, self._settings = actors, settings

    def launch(self, choice: BackendChoice, token: str) -> Any:
        actor = self._actors.launch(self._actors.WORKER)
        return actor, actor.start.remote(choice, token, self._settings), choice.name

    def address_of(self, handle: Any) -> str:
        _, started, name = handle
        return str(self._actors.result(started, f"a worker for {name!r}"))

    def stop(self, handles: Sequence[Any], gently: bool) -> None:
        if gently:
            self._actors.stop([actor for actor, _, _ in handles])
        else:
            for actor, _, _ in handles:
                self._actors.kill(actor)


class ThreadLauncher:
    """For the backends that run beside standalone workers when there is no Ray."""

    def __init__(self, tls: Tls | None) -> None:
        self._settings = WorkerSettings(hang_seconds=float("inf"), tls=tls)  # the process is not ours to end

    def launch(self, choice: BackendChoice, token: str) -> Any:
        return pkgutil.resolve_name("dinfer_workers.worker:Worker")(
            choice, "127.0.0.1", 0, token, self._settings
        )

    def address_of(self, handle: Any) -> str:
        return str(handle.address)

    def stop(self, handles: Sequence[Any], gently: bool) -> None:
        for worker in handles:
            worker.close()
