"""A gateway: the public ports, and links to the workers."""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from dinfer.errors import Error
from dinfer.gateway.access import Access
from dinfer.gateway.admission import Admission
from dinfer.gateway.catalogue import Catalogue
from dinfer.gateway.control import ControlService
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.http import HttpPort, Route
from dinfer.gateway.inference import Inference
from dinfer.gateway.metrics import metrics_route
from dinfer.gateway.models import Models
from dinfer.gateway.outbox import Command, Outbox
from dinfer.gateway.page import page_routes
from dinfer.gateway.regions import Regions
from dinfer.gateway.request_log import RequestLog
from dinfer.gateway.rest import Rest
from dinfer.gateway.scheduler import Scheduler
from dinfer.gateway.sequences import Sequences
from dinfer.gateway.service import UNIMPLEMENTED, InferenceService
from dinfer.gateway.settings import ENVELOPE_BYTES, Addresses, GatewaySettings
from dinfer.gateway.table import RoutingTable, Traffic
from dinfer.gateway.trials import Trials
from dinfer.runtime.driver import Driver
from dinfer.runtime.mesh import Mesh
from dinfer.runtime.settings import DRAIN_SECONDS, RENEWAL_SECONDS
from dinfer.wire import http2, rpc
from dinfer.wire.address import UsualPort, check_port_is_free
from dinfer.wire.allocator import keep_freed_memory
from dinfer.wire.generated.workload_pb2 import DescribeRequest
from dinfer.wire.loop import Tasks, run_on_loop
from dinfer.wire.pool import POOL

if TYPE_CHECKING:
    from dinfer.gateway.otel import Tracer

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5


class Gateway:
    """It runs as a Ray actor, so that it shares neither a GIL nor an event loop with its user's program.

    Its methods are for the coordinator. None may be a coroutine, even a private one: Ray would then run them
    all on one thread, and new routes would wait behind a warm-up that needs them.
    """

    def __init__(self) -> None:
        self._addresses: Addresses | None = None
        self._table = RoutingTable()
        self._catalogue: Catalogue | None = None
        self._outbox = Outbox()
        self._server = _Server(self._outbox)

    def start(self, settings: GatewaySettings, worker_token: str = "", deed: object = None) -> Addresses:
        """It is live from now, and ready once it has a catalogue. `deed` is for the next coordinator."""
        keep_freed_memory()
        logging.getLogger("dinfer").setLevel(logging.INFO)
        for name in ("dinfer", "opentelemetry") if settings.trace_variables else ("dinfer",):
            logging.getLogger(name).addHandler(self._outbox)
            logging.getLogger(name).propagate = False
        self._addresses, self._deed = run_on_loop(self._server.start(settings, worker_token)), deed
        return self._addresses

    def papers(self) -> tuple[object, bytes] | None:
        """For a new coordinator, which is also given the commands that the last one left unanswered."""
        if self._addresses is None:
            return None
        self._outbox.ask_again()
        return self._deed, pickle.dumps((self._addresses, self._table, self._catalogue))

    def publish(self, table: RoutingTable) -> None:
        self._table = table
        run_on_loop(self._server.publish(table))

    def offer(self, catalogue: Catalogue) -> None:
        run_on_loop(self._server.offer(catalogue))
        self._catalogue = catalogue

    def warm(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> None:
        run_on_loop(self._server.trials(plan_id, shapes).warm())

    def batching_problem(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> str:
        return run_on_loop(self._server.trials(plan_id, shapes).batching_problem())

    def drained(self, plan_ids: Sequence[str]) -> list[str]:
        """Those that have no request and no sequence left."""
        return run_on_loop(self._server.drained(plan_ids))

    def traffic(self) -> dict[str, Traffic]:
        return run_on_loop(self._server.traffic())

    def take_outbox(self, seconds: float) -> list[Command | logging.LogRecord]:
        return self._outbox.take(seconds)

    def answer(self, number: int, error: Error | None) -> None:
        run_on_loop(self._outbox.answer(number, error))

    def stop(self) -> None:
        if self._addresses is not None:
            run_on_loop(self._server.stop())
            self._outbox.wait_until_taken(_PERIOD_SECONDS)


class _Server:
    """It lives on the event loop."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._was_ready: bool | None = None

    def trials(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> Trials:
        return Trials(self._dispatcher, self._dispatcher.table.plans[plan_id].wiring, shapes)

    async def drained(self, plan_ids: Sequence[str]) -> list[str]:
        return list(filter(self._scheduler.is_idle, plan_ids))

    async def traffic(self) -> dict[str, Traffic]:
        sequences, requests = self._scheduler.sequences, self._scheduler.admission.in_flight
        return {
            plan_id: Traffic(
                requests[plan_id],
                self._dispatcher.workers_in_use(plan_id).union(
                    sequences.by_host if sequences.by_plan[plan_id] else ()
                ),
            )
            for plan_id in self._dispatcher.table.plans
        }

    async def start(self, settings: GatewaySettings, worker_token: str) -> Addresses:
        self._tasks = Tasks()
        mesh = self._mesh = Mesh(worker_token, settings.worker_tls)
        driver = self._driver = Driver(mesh.id, mesh.links)
        dispatcher = self._dispatcher = Dispatcher(driver, mesh.links)
        models = self._models = Models(dispatcher)
        admission = Admission(settings.max_queue, settings.max_queue_bytes)
        scheduler = self._scheduler = Scheduler(dispatcher, admission, Sequences(dispatcher, driver, models))
        regions = Regions(settings.allow_client_shm)
        self._log = RequestLog(settings.log_requests, self._tracer(settings))
        inference = Inference(models, scheduler, regions, self._log, settings.max_request_bytes)
        coordinator = self._outbox if settings.allow_model_control else None
        self._service = InferenceService(models, dispatcher, inference, regions, coordinator)
        self._control = ControlService(
            models, dispatcher, scheduler, mesh, inference.unserved, settings.allow_fault_injection
        )
        mesh.start(driver, dispatcher.routes_changed)

        metrics = metrics_route(self._control)
        rest = Rest(self._service, inference, settings.max_request_bytes + ENVELOPE_BYTES)
        self._http_ports: list[HttpPort] = []
        addresses = Addresses(
            await self._start_grpc(settings),
            await self._start_http(
                settings, settings.http_port, [*rest.routes(), *page_routes(self._control), metrics]
            ),
            await self._start_http(settings, settings.metrics_port, [metrics]),
        )
        self._tasks.spawn(self._keep_watch())
        self._tasks.spawn(self._renew_plans())
        return addresses

    def _tracer(self, settings: GatewaySettings) -> "Tracer | None":
        if not settings.trace_variables:
            return None
        from dinfer.gateway.otel import Tracer

        return Tracer(settings.trace_variables, lambda worker: self._dispatcher.table.workers.get(worker))

    async def _start_http(
        self, settings: GatewaySettings, port: int | None, routes: list[Route]
    ) -> str | None:
        if port is None:
            return None
        if isinstance(port, UsualPort):
            try:
                check_port_is_free(settings.host, port)
            except Error:
                logger.warning("Port %d is not free, so another is used in its place.", port)
                port = 0
        self._http_ports.append(HttpPort(settings, routes))
        return await self._http_ports[-1].start(port)

    async def _start_grpc(self, settings: GatewaySettings) -> str:
        server = self._server = http2.Server(settings.max_request_bytes + ENVELOPE_BYTES)
        if settings.access != Access():
            rpc.add_guard(server, settings.access.refusal)
        rpc.add_service(server, rpc.INFERENCE_SERVICE, self._service, raw=["ModelInfer", "ModelStreamInfer"])
        rpc.add_unimplemented(server, rpc.INFERENCE_SERVICE, UNIMPLEMENTED)
        rpc.add_service(server, rpc.CONTROL_SERVICE, self._control)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for module in (health_pb2, reflection_pb2):
            POOL.Add(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        services = [rpc.INFERENCE_SERVICE, rpc.CONTROL_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
            reflection.aio.ReflectionServicer(services, POOL), server
        )
        await self._update_health()
        return await server.start(settings.host, settings.grpc_port, settings.tls)

    async def publish(self, table: RoutingTable) -> None:
        old = self._dispatcher.table
        self._dispatcher.update(table)
        self._scheduler.admission.keep_only(table.plans)
        for address in set(old.workers.values()) - set(table.workers.values()):
            await self._mesh.forget(address)
        new_plans = [routes for plan_id, routes in table.plans.items() if plan_id not in old.plans]
        needed = {worker for routes in new_plans for workers in routes.replicas for worker in workers}
        links = (self._link(table.workers[worker]) for worker in needed if worker not in self._mesh.links)
        failures = [error for error in await asyncio.gather(*links, return_exceptions=True) if error]
        for worker in table.workers.keys() - old.workers.keys() - self._mesh.links.keys():
            self._tasks.spawn(self._link_when_possible(worker))
        if failures and not all(self._driver.router.can_route(routes.replicas) for routes in new_plans):
            raise failures[0]
        await self._update_health()

    async def offer(self, catalogue: Catalogue) -> None:
        self._models.update(catalogue)
        self._scheduler.sequences.expire()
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
            self._log.tick()
            self._scheduler.sequences.expire()
            await self._update_health()

    async def _renew_plans(self) -> None:
        """Workers must keep them while the deployment has no coordinator."""
        while True:
            await asyncio.sleep(RENEWAL_SECONDS)
            table = self._dispatcher.table
            request = DescribeRequest(plans_in_use=table.plans)
            calls = (self._mesh.call(address, "Describe", request) for address in table.workers.values())
            await asyncio.gather(*calls, return_exceptions=True)

    async def _update_health(self) -> None:
        statuses, ready = health_pb2.HealthCheckResponse, self._service.ready
        if ready != self._was_ready:
            self._was_ready = ready
            for service in ("", rpc.INFERENCE_SERVICE):
                await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        self._service.streams.stop()
        await asyncio.gather(self._server.stop(DRAIN_SECONDS), *(port.stop() for port in self._http_ports))
        await self._tasks.cancel()
        await self._mesh.close()
        self._log.tick(closing=True)
        if self._log.tracer:
            await asyncio.to_thread(self._log.tracer.close)
