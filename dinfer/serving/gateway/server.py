"""A gateway: the public ports, and links to the workers."""

import asyncio
import contextlib
import logging
import pickle
import socket
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from dinfer import _core, timers
from dinfer.errors import Error
from dinfer.ir.graph.decoder import Decoder
from dinfer.machine import available_cores
from dinfer.runtime.notice import Notice
from dinfer.runtime.peers import ask
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.runtime.wire import handlers, rpc
from dinfer.runtime.wire.address import UsualPort, check_port_is_free, split_address
from dinfer.runtime.wire.allocator import keep_freed_memory
from dinfer.runtime.wire.generated.workload_pb2 import DescribeRequest
from dinfer.runtime.wire.loop import Tasks, run_on_loop
from dinfer.runtime.wire.pool import POOL
from dinfer.serving.gateway.catalogue import Catalogue, Offer
from dinfer.serving.gateway.changes import Announcement, Changes
from dinfer.serving.gateway.control import ControlService
from dinfer.serving.gateway.http import Routes
from dinfer.serving.gateway.models import Models
from dinfer.serving.gateway.monitoring.metrics import metrics_route
from dinfer.serving.gateway.monitoring.request_log import Ended, RequestLog
from dinfer.serving.gateway.openai import openai_routes
from dinfer.serving.gateway.outbox import Command, Outbox
from dinfer.serving.gateway.page import page_routes
from dinfer.serving.gateway.rest import Rest
from dinfer.serving.gateway.routing import Routing
from dinfer.serving.gateway.service import UNIMPLEMENTED, InferenceService
from dinfer.serving.gateway.settings import ENVELOPE_BYTES, Addresses, GatewaySettings
from dinfer.serving.gateway.sockets import ListeningSockets
from dinfer.serving.gateway.table import Report, RoutingTable, Traffic
from dinfer.serving.gateway.trials.batching import batching_problem
from dinfer.serving.gateway.trials.version import Trials, VersionTrial

if TYPE_CHECKING:
    from dinfer.serving.gateway.monitoring.otel import Tracer
    from dinfer.serving.generation.steps import Abilities

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5
_LINK_SECONDS = 5.0
_FIRST_ROUTES_SECONDS = 15.0
_REMOVAL_SECONDS = 3.0  # for a coordinator to hear of a stop, which it would otherwise take for a crash
_SUCCESSOR_SHARE = 0.4  # of a drain, for a successor to start
_LEAVING_SHARE = 0.6  # of the rest, for clients to end their streams by themselves


class GatewayState(NamedTuple):
    addresses: Addresses
    table: RoutingTable
    catalogue: Catalogue | None


class Gateway:
    """It runs as a Ray actor, so that it shares neither a GIL nor an event loop with its user's program.

    Its methods are for the coordinator. None may be a coroutine, even a private one: Ray would then run them
    all on one thread, and new routes would wait behind a warm-up that needs them.
    """

    def __init__(self, awaits_routes: bool = False) -> None:
        """With `awaits_routes`, connections wait for the first, or a successor would refuse requests."""
        self._addresses: Addresses | None = None
        self._outbox = Outbox()
        self._server = _Server(self._outbox, awaits_routes)

    def start(self, settings: GatewaySettings, worker_token: str = "", record: object = None) -> Addresses:
        """It is live from now, and ready once it has a catalogue. `record` is for the next coordinator."""
        keep_freed_memory()
        logging.getLogger("dinfer").setLevel(logging.INFO)
        for name in ("dinfer", "opentelemetry") if settings.trace_variables else ("dinfer",):
            logging.getLogger(name).addHandler(self._outbox)
            logging.getLogger(name).propagate = False
        self._addresses, self._record = run_on_loop(self._server.start(settings, worker_token)), record
        return self._addresses

    def snapshot(self) -> tuple[object, bytes] | None:
        """For a new coordinator, which is also given the commands that the last one left unanswered."""
        if self._addresses is None:
            return None
        self._outbox.ask_again()
        return self._record, pickle.dumps(GatewayState(self._addresses, *self._server.announced))

    def update(self, changes: Changes) -> dict[str, Error]:
        """Gives the new plans of which it cannot reach a stage."""
        return run_on_loop(self._server.update(changes))

    def try_version(
        self, offer: Offer, others: Sequence[Offer], trials: Trials, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self._server.trial(offer, others).run(trials, shapes)

    def batching_problem(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> str:
        return batching_problem(self._server.routing, plan_id, shapes)

    def find_abilities(self, plan_id: str, decoder: Decoder) -> "Abilities":
        from dinfer.serving.generation.reading import check_libraries
        from dinfer.serving.generation.steps import find_abilities

        check_libraries()  # its node may lack what the coordinator's has
        routing = self._server.routing
        return find_abilities(routing.executor, routing.plans[plan_id], decoder)

    def report(self) -> Report:
        return run_on_loop(self._server.report())

    def poll(self, seconds: float) -> tuple[list[Command | logging.LogRecord], Report]:
        return self._outbox.take(seconds), self.report()

    def answer(self, number: int, error: Error | None) -> None:
        run_on_loop(self._outbox.answer(number, error))

    def stop(self) -> None:
        if self._addresses is not None:
            run_on_loop(self._server.stop())
            self._outbox.wait_until_taken(_PERIOD_SECONDS)

    def leave(self, notice: Notice) -> None:
        """A stop in which other gateways take its clients."""
        if self._addresses is not None:
            logger.warning("The gateway on %s is stopping, since %s.", socket.gethostname(), notice.reason)
            run_on_loop(self._server.leave(notice))
            time.sleep(_REMOVAL_SECONDS)


class _Server:
    """It lives on the event loop."""

    def __init__(self, outbox: Outbox, awaits_routes: bool) -> None:
        self._outbox, self._awaits_routes = outbox, awaits_routes
        self._has_left = False
        self._closing: asyncio.Task[None] | None = None
        self._was_ready: bool | None = None
        self.announced: Announcement = RoutingTable(version=-1), None

    async def report(self) -> Report:
        executor = self.routing.executor
        hosts_in_use, with_state = (
            executor.hosts_in_use,
            self._core.sequence_hosts() + executor.sequence_hosts(),
        )
        traffic = {
            plan_id: Traffic(requests, {*hosts_in_use(plan), *(with_state if plan.sequences else ())})
            for plan_id, plan in self.routing.plans.items()
            if (requests := self.routing.requests(plan_id)) or plan.sequences
        }
        return Report(self.routing.table.version, traffic, is_leaving=self._has_left)

    async def start(self, settings: GatewaySettings, worker_token: str) -> Addresses:
        # Beside busy workers, further threads only wake each other.
        _core.start_threads(max(available_cores() // 2, 1) if settings.shares_cores else available_cores())
        self._tasks, self._settings = Tasks(), settings
        mesh = self._mesh = _core.Mesh(worker_token, settings.worker_tls)
        self.routing = Routing(_core.Executor(mesh.id, mesh.links, served=True), mesh)
        core = self._core = _core.Gateway(self.routing.executor, settings)
        models = self._models = Models(core, self.routing, settings.strict_readiness)
        self._log = RequestLog(settings.log_requests, self._tracer(settings))
        coordinator = self._outbox if settings.allow_model_control else None
        self._service = InferenceService(models, core, settings.allow_client_shm, coordinator)
        self._control = ControlService(
            models, self.routing, core, mesh, settings.allow_fault_injection, self._outbox.unpolled_seconds
        )
        mesh.start()

        access, limit = settings.access, settings.max_request_bytes + ENVELOPE_BYTES
        self._ports = _core.Server(access.token, access.control_token, limit, handlers.PATIENCE_SECONDS)
        self._ports.limit_age(timers.CONNECTION_AGE.seconds)
        self._ports.set_accepting(not self._awaits_routes)
        asyncio.get_running_loop().call_later(_FIRST_ROUTES_SECONDS, self._ports.set_accepting, True)
        self._sockets = ListeningSockets(settings.host, worker_token)
        self._sockets.take_over(settings.grpc_port)
        metrics = metrics_route(self._control.reading)
        routes = [*Rest(self._service).routes(), *openai_routes(models), *page_routes(self._control), metrics]
        addresses = Addresses(
            await self._start_grpc(),
            self._start_http(settings.http_port, Routes(routes)),
            self._start_http(settings.metrics_port, Routes([metrics])),
        )
        self._grpc_port = split_address(addresses.grpc)[1]
        self._tasks.spawn(self._keep_watch())
        self._tasks.spawn(self._renew_plans())
        return addresses

    def trial(self, offer: Offer, others: Sequence[Offer]) -> VersionTrial:
        return VersionTrial(self._core, self.routing, self._models, offer, others)

    def _tracer(self, settings: GatewaySettings) -> "Tracer | None":
        if not settings.trace_variables:
            return None
        from dinfer.serving.gateway.monitoring.otel import Tracer

        return Tracer(settings.trace_variables, lambda worker: self.routing.table.workers.get(worker))

    def _start_http(self, port: int | None, routes: Routes) -> str | None:
        if port is None:
            return None
        host, tls = self._settings.host, self._settings.tls
        if isinstance(port, UsualPort) and port not in self._sockets:
            try:
                check_port_is_free(host, port)
            except Error:
                logger.warning("Port %d is not free, so another is used in its place.", port)
                port = 0
        return self._sockets.listen(
            port, lambda at: self._ports.serve_http(at, tls, routes, self._core, routes.table)
        )

    async def _start_grpc(self) -> str:
        server = handlers.Handlers()
        server.add_service(rpc.INFERENCE_SERVICE, self._service)
        server.add_unimplemented(rpc.INFERENCE_SERVICE, UNIMPLEMENTED)
        server.add_service(rpc.CONTROL_SERVICE, self._control)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for module in (health_pb2, reflection_pb2):
            POOL.Add(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        services = [rpc.INFERENCE_SERVICE, rpc.CONTROL_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
            reflection.aio.ReflectionServicer(services, POOL), server
        )
        await self._update_health()
        port, tls = self._settings.grpc_port, self._settings.tls
        return self._sockets.listen(port, lambda at: self._ports.serve_clients(at, tls, server, self._core))

    async def update(self, changes: Changes) -> dict[str, Error]:
        old, old_catalogue = self.announced
        if changes.table.version < old.version:  # the coordinator gave it up, and has sent a later one
            return {}
        table, catalogue = self.announced = changes.applied_to(self.announced)
        self.routing.update(table)
        if catalogue is not None and self._models.loaded and catalogue != old_catalogue:
            self._models.update(catalogue)
        for address in set(old.workers.values()) - set(table.workers.values()):
            await asyncio.wrap_future(self._mesh.forget(address))
        failures: dict[str, Error] = {}
        new = [
            worker for worker in table.workers.keys() - old.workers.keys() if worker not in self._mesh.links
        ]
        tried = {worker: asyncio.Event() for worker in new}
        for worker in new:
            self._tasks.spawn(self._link_when_possible(worker, failures, tried[worker]))
        with contextlib.suppress(TimeoutError):  # a worker that is frozen must not hold up later routes
            async with asyncio.timeout(_LINK_SECONDS):
                for event in tried.values():
                    await event.wait()
        if not self._models.loaded and (first := self.announced[1]):  # a new gateway offers what it can serve
            self._models.update(first)
        await self._update_health()
        self._ports.set_accepting(True)
        return {
            plan_id: failures[stage[0]]
            for plan_id in table.plans.keys() - old.plans.keys()
            for stage in table.plans[plan_id].replicas
            if stage and all(worker in failures for worker in stage)
        }

    async def _link_when_possible(
        self, worker: str, failures: dict[str, Error], tried: asyncio.Event
    ) -> None:
        while (address := self.routing.table.workers.get(worker)) and worker not in self._mesh.links:
            try:
                await self._control.meet(address)
                await asyncio.wrap_future(self._mesh.dial(address))
                break
            except Error as error:
                failures[worker] = error
                tried.set()
            await asyncio.sleep(_PERIOD_SECONDS)
        failures.pop(worker, None)
        tried.set()

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self._write_log()
            await self._update_health()

    def _write_log(self, closing: bool = False) -> None:
        ended, left_out = self._core.take_ended()
        for fields in ended:
            self._log.record(Ended(*fields))
        if left_out:
            logger.warning(
                "%d requests are missing here: they ended faster than they were written.", left_out
            )
        self._log.tick(closing)

    async def _renew_plans(self) -> None:
        """Workers must keep them while the deployment has no coordinator."""
        while True:
            await asyncio.sleep(timers.RENEWAL.seconds)
            table = self.routing.table
            request = DescribeRequest(plans_in_use=table.plans, brief=True)
            calls = (ask(self._mesh, address, "Describe", request) for address in table.workers.values())
            await asyncio.gather(*calls, return_exceptions=True)

    async def _update_health(self) -> None:
        statuses, ready = health_pb2.HealthCheckResponse, self._service.ready
        if ready != self._was_ready:
            self._was_ready = ready
            for service in ("", rpc.INFERENCE_SERVICE):
                await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def leave(self, notice: Notice) -> None:
        """It serves on while balancers see that it is not ready, and while sequences end."""
        self._service.is_leaving = True
        await self._update_health()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(notice.handover_seconds, DRAIN_SECONDS)):
                await asyncio.sleep(timers.UNREADY.seconds)
                while self._core.sequence_hosts() and not self._closing:
                    await asyncio.sleep(_PERIOD_SECONDS)
        has_coordinator = self._outbox.unpolled_seconds() < timers.NO_COORDINATOR.seconds
        self._closing = self._closing or asyncio.create_task(
            self._leave(notice.drain_seconds, notice.node_stays and has_coordinator)
        )
        await self._closing

    async def stop(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close(DRAIN_SECONDS))
        await self._closing

    async def _leave(self, seconds: float, expects_successor: bool) -> None:
        def ask_for_successor() -> None:
            self._has_left = True

        end = time.monotonic() + seconds
        if expects_successor:
            patience = seconds * _SUCCESSOR_SHARE
            await asyncio.to_thread(self._sockets.hand_over, self._grpc_port, patience, ask_for_successor)
        self._sockets.close()
        ask_for_successor()
        await asyncio.wrap_future(self._ports.leave((end - time.monotonic()) * _LEAVING_SHARE))
        await self._close(end - time.monotonic())

    async def _close(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._sockets.close()
        await self._health.enter_graceful_shutdown()
        await asyncio.wrap_future(self._ports.stop(max(end - time.monotonic(), 0)))
        await self._tasks.cancel()
        self._mesh.close()
        self._write_log(closing=True)
        if self._log.tracer:
            await asyncio.to_thread(self._log.tracer.close)
