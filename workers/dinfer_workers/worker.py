"""A worker: the WorkloadService on a port, until it is closed."""

import asyncio
import contextlib
import threading
from functools import partial
from typing import TYPE_CHECKING, cast

from dinfer import _core
from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.python import PYTHON
from dinfer.runtime.notice import Notice
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import listen
from dinfer.runtime.wire.handlers import PATIENCE_SECONDS, Handlers
from dinfer.runtime.wire.loop import Tasks, run_on_loop
from dinfer_workers.departure import Departure
from dinfer_workers.service import WorkloadService
from dinfer_workers.watchdog import watch

if TYPE_CHECKING:
    from dinfer_workers.backends.python.backend import PythonBackend

_QUIET_SECONDS = 0.2


class Worker:
    def __init__(
        self,
        choice: BackendChoice,
        host: str,
        port: int,
        token: str,
        settings: WorkerSettings,
        owns_process: bool = False,
    ) -> None:
        """With `owns_process`, the process was started for this worker, and ends with it."""
        self._choice, self._settings = choice, settings
        self._tasks, self._departure = Tasks(), Departure()
        self._closing, self._is_closed = threading.Lock(), False
        # Python models that all run in children are watched there, and one must not end the others.
        self._is_watched = owns_process or choice.kind != PYTHON
        backend = choice.create()
        if choice.kind == PYTHON:
            cast("PythonBackend", backend).allow_code(owns_process, settings.hang_timeout)
        self.address = run_on_loop(self._start(backend, host, port, token))

    async def _start(self, backend: Backend, host: str, port: int, token: str) -> str:
        tls, handlers = self._settings.tls, Handlers()
        self._mesh = _core.Mesh(token, tls)
        service = WorkloadService(self._choice, backend, self._mesh, self._settings, token)
        self._host = service.host
        handlers.add_service(rpc.WORKLOAD_SERVICE, service)
        handlers.add_service(rpc.WORKLOAD_SERVICE, self._departure)
        self._server = _core.Server(token, None, rpc.MAX_MESSAGE_BYTES, PATIENCE_SECONDS)
        try:
            address = listen(
                host, port, partial(self._server.serve_peers, tls=tls, on_call=handlers, mesh=self._mesh)
            )
        except BaseException:
            self._mesh.close()
            raise
        self._mesh.start(self._host.core)
        self._tasks.spawn(service.usage.follow())
        if self._is_watched:
            self._tasks.spawn(watch(self._host, self._settings.hang_timeout))
        if self._settings.standalone:
            self._tasks.spawn(service.orphans.sweep())
        return address

    def close(self, drain_seconds: float = 0) -> None:
        with self._closing:
            if not self._is_closed:
                self._is_closed = True
                run_on_loop(self._stop(drain_seconds))

    def leave(self, notice: Notice) -> None:
        """Closes it in the notice's time, unless a coordinator does so first. Sequences may end meanwhile."""
        run_on_loop(self._departure.hand_over(notice))
        run_on_loop(self._drain(notice.drain_seconds, with_sequences=True))
        self.close()

    async def _stop(self, drain_seconds: float) -> None:
        await self._tasks.cancel()
        await self._drain(drain_seconds)
        await asyncio.wrap_future(self._server.stop(0))
        await asyncio.to_thread(self._host.close)
        self._mesh.close()

    async def _drain(self, seconds: float, with_sequences: bool = False) -> None:
        """Until nothing has been queued, running or leased at two looks in a row."""
        core, quiet = self._host.core, 0
        core.begin_stopping()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while quiet < 2:
                    busy = core.queued or core.blockage() or self._mesh.live_handles
                    quiet = 0 if busy or (with_sequences and core.live_sequences) else quiet + 1
                    await asyncio.sleep(_QUIET_SECONDS / 2)
