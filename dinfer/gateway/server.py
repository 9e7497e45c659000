"""A gateway: the public port, and links to the workers."""

import asyncio

from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from dinfer.gateway.inference import InferenceService
from dinfer.gateway.status import ControlService
from dinfer.gateway.table import RoutingTable
from dinfer.runtime.driver import Driver
from dinfer.runtime.mesh import Mesh
from dinfer.wire import rpc
from dinfer.wire.address import listen
from dinfer.wire.generated.control_pb2 import StatusRequest
from dinfer.wire.loop import Tasks, run_on_loop
from dinfer.wire.pool import POOL

# Room in a message for what is not tensor data: names, shapes and parameters.
_ENVELOPE_BYTES = 1 << 19
_DRAIN_SECONDS = 5.0


class Gateway:
    """It runs as a Ray actor, so that it shares neither a GIL nor an event loop with its user's program."""

    def __init__(self) -> None:
        self._started = False

    def start(self, host: str, port: int, token: str, max_request_bytes: int) -> str:
        """Gives the address that it listens on. It is live from now, and ready once it has a table."""
        return run_on_loop(self._start(host, port, token, max_request_bytes))

    def publish(self, table: RoutingTable) -> None:
        run_on_loop(self._publish(table))

    def stop(self) -> None:
        if self._started:
            run_on_loop(self._stop())

    async def _start(self, host: str, port: int, token: str, max_request_bytes: int) -> str:
        self._server = rpc.create_server(max_request_bytes + _ENVELOPE_BYTES)
        address = listen(self._server, host, port)
        self._mesh = Mesh(token)
        driver = Driver(self._mesh.id, self._mesh.links)
        self._inference = InferenceService(driver, max_request_bytes)
        self._control = ControlService(self._inference, driver, self._mesh)
        self._health = health.aio.HealthServicer()
        self._tasks = Tasks()
        rpc.add_service(self._server, rpc.INFERENCE_SERVICE, self._inference)
        rpc.add_service(self._server, rpc.CONTROL_SERVICE, self._control)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._enable_reflection()
        self._mesh.start(driver, lambda: self._tasks.spawn(self._update_health()))
        await self._update_health()
        await self._server.start()
        self._started = True
        return address

    def _enable_reflection(self) -> None:
        for module in (health_pb2, reflection_pb2):
            POOL.Add(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        services = [rpc.INFERENCE_SERVICE, rpc.CONTROL_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server, pool=POOL)

    async def _publish(self, table: RoutingTable) -> None:
        await asyncio.gather(*map(self._mesh.dial, table.workers.values()))
        self._inference.table = table
        await self._control.status(StatusRequest(), None)  # so that a worker that dies can still be named
        await self._update_health()

    async def _update_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", rpc.INFERENCE_SERVICE):
            await self._health.set(
                service, statuses.SERVING if self._inference.ready else statuses.NOT_SERVING
            )

    async def _stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_DRAIN_SECONDS)
        await self._mesh.close()
