"""A worker: the WorkloadService on a port, until it is closed."""

import asyncio
import contextlib
from functools import partial

from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.errors import TokenError
from dinfer.runtime.mesh import Mesh
from dinfer.runtime.settings import WorkerSettings
from dinfer.wire import rpc
from dinfer.wire.address import listen
from dinfer.wire.loop import Tasks, run_on_loop
from dinfer.wire.tokens import carries
from dinfer_workers.service import WorkloadService
from dinfer_workers.watchdog import watch

_QUIET_SECONDS = 0.2


class Worker:
    def __init__(
        self, choice: BackendChoice, host: str, port: int, token: str, settings: WorkerSettings
    ) -> None:
        self._choice, self._settings = choice, settings
        self._tasks = Tasks()
        self.address = run_on_loop(self._start(choice.create(), host, port, token))

    async def _start(self, backend: Backend, host: str, port: int, token: str) -> str:
        self._server = rpc.create_worker_server()
        address = listen(self._server, host, port, self._settings.tls)
        self._mesh = Mesh(token, self._settings.tls)
        service = WorkloadService(self._choice, backend, self._mesh, self._settings)
        self._host = service.host
        rpc.add_guard(self._server, partial(_refusal, token))
        rpc.add_service(self._server, rpc.WORKLOAD_SERVICE, service, raw=["Put"])
        self._mesh.start(self._host)
        self._tasks.spawn(watch(self._host, self._settings.hang_seconds))
        if self._settings.standalone:
            self._tasks.spawn(service.orphans.sweep())
        await self._server.start()
        return address

    def close(self, drain_seconds: float = 0) -> None:
        run_on_loop(self._stop(drain_seconds))

    async def _stop(self, drain_seconds: float) -> None:
        await self._tasks.cancel()
        self._host.stopping = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                await self._drain()
        await self._server.stop(grace=None)
        self._host.close()
        await self._mesh.close()

    async def _drain(self) -> None:
        """Until nothing has been queued, running or leased at two looks in a row."""
        quiet = 0
        while quiet < 2:
            busy = self._host.queued or self._host.oldest_run or self._mesh.store.live()
            quiet = 0 if busy else quiet + 1
            await asyncio.sleep(_QUIET_SECONDS / 2)


def _refusal(token: str, method: str, authorization: str) -> TokenError | None:
    """A client that took this for a server's port is better told that the call is absent."""
    if method.startswith(f"/{rpc.WORKLOAD_SERVICE}/") and not carries(authorization, token):
        return TokenError("The token is missing or wrong.")
    return None
