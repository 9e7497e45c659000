"""What `dinfer status` is told."""

import asyncio
import contextlib
import os
from typing import Any

from dinfer.errors import Error
from dinfer.gateway.inference import InferenceService
from dinfer.runtime.driver import Driver
from dinfer.runtime.mesh import Mesh
from dinfer.wire.generated import control_pb2 as pb
from dinfer.wire.generated.workload_pb2 import WorkerInfo

_ANSWER_SECONDS = 2.0


class ControlService:
    def __init__(self, inference: InferenceService, driver: Driver, mesh: Mesh) -> None:
        self._inference = inference
        self._driver = driver
        self._mesh = mesh
        self._last_heard: dict[str, WorkerInfo] = {}

    async def status(self, _request: pb.StatusRequest, _context: Any) -> pb.StatusReply:
        table = self._inference.table
        reply = pb.StatusReply(routing_version=table.version)
        reply.workers.extend(await asyncio.gather(*(self._worker(*entry) for entry in table.workers.items())))
        for routes in table.models.values():
            model = routes.wiring
            entry = reply.models.add(name=model.name, version=model.version)
            entry.ready = self._driver.can_route(routes.replicas)
            for backend, workers in zip(model.stage_backends, routes.replicas, strict=True):
                entry.stages.add(backend=backend, workers=workers)
        reply.gateway.pid = os.getpid()
        reply.gateway.requests_in_flight = self._driver.in_flight
        reply.gateway.live_handles = self._mesh.store.live()
        return reply

    async def _worker(self, worker_id: str, address: str) -> pb.StatusReply.Worker:
        reachable = False
        with contextlib.suppress(Error):
            info = await self._mesh.describe(address, _ANSWER_SECONDS)
            if reachable := info.id == worker_id:
                self._last_heard[worker_id] = info
        return pb.StatusReply.Worker(
            address=address, reachable=reachable, info=self._last_heard.get(worker_id)
        )
