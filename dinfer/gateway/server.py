"""A gateway: the public port, and links to the workers."""

import asyncio
import contextlib

from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from dinfer.errors import Error
from dinfer.gateway.admission import Admission
from dinfer.gateway.control import ControlService
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.inference import InferenceService
from dinfer.gateway.settings import GatewaySettings
from dinfer.gateway.table import RoutingTable
from dinfer.runtime.driver import Driver
from dinfer.runtime.mesh import Mesh
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.wire import rpc
from dinfer.wire.address import listen
from dinfer.wire.generated.control_pb2 import StatusReply, StatusRequest
from dinfer.wire.loop import Tasks, run_on_loop
from dinfer.wire.pool import POOL

# Room in a message for what is not tensor data: names, shapes and parameters.
_ENVELOPE_BYTES = 1 << 19
_PERIOD_SECONDS = 0.5


class Gateway:
    """It runs as a Ray actor, so that it shares neither a GIL nor an event loop with its user's program."""

    def __init__(self) -> None:
        self._started = False
        self._was_ready: bool | None = None

    def start(self, settings: GatewaySettings, token: str) -> tuple[str, str | None]:
        """Gives its gRPC and metrics addresses. It is live from now, and ready once it has a table."""
        address = run_on_loop(self._start(settings, token))
        if settings.metrics_port is None:
            return address, None
        from dinfer.gateway.metrics import serve_metrics

        def read_status() -> StatusReply:
            return run_on_loop(self._control.status(StatusRequest(), None))

        return address, serve_metrics(settings.host, settings.metrics_port, read_status)

    def publish(self, table: RoutingTable) -> None:
        run_on_loop(self._publish(table))

    def stop(self) -> None:
        if self._started:
            run_on_loop(self._stop())

    async def _start(self, settings: GatewaySettings, token: str) -> str:
        self._server = rpc.create_server(settings.max_request_bytes + _ENVELOPE_BYTES)
        address = listen(self._server, settings.host, settings.grpc_port)
        self._mesh = Mesh(token)
        driver = self._driver = Driver(self._mesh.id, self._mesh.links)
        self._dispatcher = Dispatcher(driver, Admission(settings.max_queue, settings.max_queue_bytes))
        self._inference = InferenceService(self._dispatcher, settings.max_request_bytes)
        self._control = ControlService(self._dispatcher, self._mesh, settings.allow_fault_injection)
        self._health = health.aio.HealthServicer()
        self._tasks = Tasks()
        rpc.add_service(self._server, rpc.INFERENCE_SERVICE, self._inference)
        rpc.add_service(self._server, rpc.CONTROL_SERVICE, self._control)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._enable_reflection()
        self._mesh.start(driver, self._dispatcher.routes_changed)
        await self._update_health()
        self._tasks.spawn(self._keep_watch())
        await self._server.start()
        self._started = True
        return address

    def _enable_reflection(self) -> None:
        for module in (health_pb2, reflection_pb2):
            POOL.Add(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        services = [rpc.INFERENCE_SERVICE, rpc.CONTROL_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server, pool=POOL)

    async def _publish(self, table: RoutingTable) -> None:
        old, self._dispatcher.table = self._dispatcher.table, table
        for address in set(old.workers.values()) - set(table.workers.values()):
            await self._mesh.forget(address)
        new = [worker for worker in table.workers if worker not in old.workers]
        if old.version:
            for worker in new:
                self._tasks.spawn(self._link_when_possible(worker))
        else:  # at the start, a worker that cannot be reached is an error
            await asyncio.gather(*(self._link(table.workers[worker]) for worker in new))
        self._dispatcher.routes_changed()
        await self._update_health()

    async def _link(self, address: str) -> None:
        await self._control.meet(address)
        await self._mesh.dial(address)

    async def _link_when_possible(self, worker: str) -> None:
        while address := self._dispatcher.table.workers.get(worker):
            with contextlib.suppress(Error):
                return await self._link(address)
            await asyncio.sleep(_PERIOD_SECONDS)
        return None

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self._driver.ping()
            await self._update_health()

    async def _update_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        if self._inference.ready == self._was_ready:
            return
        self._was_ready = self._inference.ready
        for service in ("", rpc.INFERENCE_SERVICE):
            await self._health.set(
                service, statuses.SERVING if self._inference.ready else statuses.NOT_SERVING
            )

    async def _stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(DRAIN_SECONDS)
        await self._tasks.cancel()
        await self._mesh.close()
