"""The control service: what `dinfer status`, the metrics and the page are told, and fault injection."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from dinfer import _core, timers
from dinfer.errors import Error, ForbiddenError, NotFoundError, UnavailableError
from dinfer.runtime.peers import ask
from dinfer.runtime.wire.generated import control_pb2 as pb
from dinfer.runtime.wire.generated.faults_pb2 import FaultsReply, FaultsRequest
from dinfer.runtime.wire.generated.workload_pb2 import WorkerInfo
from dinfer.serving.gateway.catalogue import Step
from dinfer.serving.gateway.models import Models, Served, Version
from dinfer.serving.gateway.monitoring.failures import LastError, Recent, masked
from dinfer.serving.gateway.monitoring.readings import ModelReading, Reading
from dinfer.serving.gateway.routing import Routing

_ANSWER_SECONDS = 2.0


class ControlService:
    def __init__(
        self,
        models: Models,
        routing: Routing,
        core: _core.Gateway,
        mesh: _core.Mesh,
        allow_fault_injection: bool,
        unpolled_seconds: Callable[[], float],
    ) -> None:
        """`unpolled_seconds` gives the time since the coordinator last called."""
        self._models, self._routing, self._core, self._mesh = models, routing, core, mesh
        self._allow_fault_injection, self._unpolled_seconds = allow_fault_injection, unpolled_seconds
        self._last_heard: dict[str, WorkerInfo] = {}
        self._standing_faults: list[FaultsRequest] = []

    async def meet(self, address: str) -> None:
        """Notes who a new worker is, in case it dies, and gives it the faults that its predecessor had."""
        info = await ask(self._mesh, address, "Describe")
        if info.id not in self._last_heard:
            for request in self._standing_faults:
                if request.backend in ("", info.backend):
                    await ask(self._mesh, address, "Faults", request)
        known = self._routing.table.workers
        self._last_heard = {key: last for key, last in self._last_heard.items() if key in known} | {
            info.id: info
        }

    async def status(self, _request: pb.StatusRequest, _context: Any) -> pb.StatusReply:
        table = self._routing.table
        reply = pb.StatusReply(routing_version=table.version, replacements=table.replacements)
        reply.workers.extend(await asyncio.gather(*(self._worker(*entry) for entry in table.workers.items())))
        reply.models.extend(map(self._model, self._models))
        for name, version, reason in self._models.absences:
            reply.models.add(name=name, version=version, problem=reason)
        for removed, when in self._models.removed:
            reply.removed.append(_history(removed))
            reply.removed[-1].removed_at = when
        reply.events.extend(pb.StatusReply.Event(**event._asdict()) for event in table.events)
        reply.problem = self._problem()
        gateway = reply.gateway
        gateway.pid, gateway.live_handles = os.getpid(), self._mesh.live_handles
        gateway.requests_in_flight, gateway.refused = self._core.admission()
        gateway.retries = self._routing.executor.retries
        return reply

    async def reading(self) -> Reading:
        status = await self.status(pb.StatusRequest(), None)
        models = [
            ModelReading(
                entry,
                each.offer,
                each.signature,
                each.statistics,
                self._routing.requests(each.offer.plan_id),
                each.front.totals if each.front else None,
            )
            for entry, each in zip(status.models, self._models, strict=False)  # the absent come last
        ]
        failed_loads = [absence for absence in self._models.absences if absence.failed]
        totals = {(each.status.name, each.status.version): each.statistics for each in models}
        totals |= {version.key: version.statistics for version, _ in self._models.removed}
        return Reading(status, models, failed_loads, self._core.unserved(), totals)

    async def faults(self, request: FaultsRequest, _context: Any) -> FaultsReply:
        if not self._allow_fault_injection:
            raise ForbiddenError("This server was not started with --allow-fault-injection.")
        addresses = [
            self._routing.table.workers[key]
            for key, info in self._last_heard.items()
            if key in self._routing.table.workers
            and request.worker_id in ("", key)
            and request.backend in ("", info.backend)
        ]
        if not addresses and not request.HasField("reset") and (request.backend or request.worker_id):
            raise NotFoundError("No worker has that backend or id.")
        if request.HasField("reset") and not request.worker_id:
            self._standing_faults = [
                f for f in self._standing_faults if request.backend not in ("", f.backend)
            ]
        reply = FaultsReply()
        for address in addresses:
            with contextlib.suppress(UnavailableError):
                reply.MergeFrom(await ask(self._mesh, address, "Faults", request))
        if request.WhichOneof("change") not in (None, "reset") and not request.worker_id:
            self._standing_faults.append(request)
        return reply

    def _problem(self) -> str:
        if not self._models.loaded:
            return "It is still loading its models."
        if (seconds := self._unpolled_seconds()) > timers.NO_COORDINATOR.seconds:
            return f"Its coordinator has been away for {seconds:.0f} s, so nothing is loaded or repaired."
        return ""

    def _model(self, served: Served) -> pb.StatusReply.Model:
        model, offer, statistics = served.wiring, served.offer, served.statistics
        is_ready, problem = self._models.readiness(served)
        stages = zip(model.stage_backends, self._routing.table.plans[model.plan_id].replicas, strict=True)
        window = timers.FAILING.seconds
        recent = Recent(*served.core.counters.lately(window))
        described = pb.StatusReply.Model(
            loaded=True,
            ready=is_ready,
            problem=problem,
            stages=[pb.StatusReply.Stage(backend=backend, workers=workers) for backend, workers in stages],
            max_batch=offer.batch_rows or 0,
            notes=offer.notes,
            sequences=0 if served.front else served.routed.sequences,
            steps=map(_step, offer.policy.steps, itertools.chain(statistics.steps, itertools.repeat((0, 0)))),
            generation=_generation(served),
            plan_notes=offer.outline.get("notes", ()),
            recent=pb.StatusReply.Recent(seconds=window, **recent._asdict()),
            error_rate=recent.error_rate,
            failing=recent.is_failing,
        )
        described.MergeFrom(_history(served.version))
        return described

    async def _worker(self, worker_id: str, address: str) -> pb.StatusReply.Worker:
        info, reachable = self._last_heard.get(worker_id, WorkerInfo(id=worker_id)), False
        if worker_id in self._mesh.links:
            with contextlib.suppress(Error):
                info, reachable = await ask(self._mesh, address, "Describe", seconds=_ANSWER_SECONDS), True
        problem = self._routing.table.unreplaced.get(worker_id, "")
        described = pb.StatusReply.Worker(address=address, reachable=reachable, info=info, problem=problem)
        for partition in (each for each in described.info.partitions if each.reason):
            plan_id = partition.key.plan_id
            privacy = (each.version.privacy for each in self._models if each.offer.plan_id == plan_id)
            partition.reason = masked(partition.reason, next(privacy, "text"))
        return described


def _history(version: Version) -> pb.StatusReply.Model:
    totals = version.statistics
    described = pb.StatusReply.Model(
        name=version.name,
        version=version.number,
        succeeded=totals.successes,
        failed=totals.failure_count,
        **version.origin._asdict(),
    )
    if found := version.counters.last_error():
        last, shown = LastError(*found), described.last_error
        shown.time, shown.status, shown.text = last.time, last.status, last.shown(version.privacy)
    return described


def _generation(served: Served) -> pb.StatusReply.Generation | None:
    if served.front is None or (generation := served.offer.generation) is None:
        return None
    scheduler, totals = served.front.scheduler, served.front.totals
    cached = scheduler.cached_tokens
    return pb.StatusReply.Generation(
        max_context=generation.decoder.max_context,
        max_streams=generation.decoder.max_streams,
        running=scheduler.running,
        waiting=scheduler.waiting,
        cached_tokens=cached,
        cached_bytes=cached * generation.token_bytes,
        prompt_tokens=totals.prompt_tokens,
        generated_tokens=totals.generated_tokens,
        mean_first_token_seconds=totals.first_token_seconds.mean,
        mean_tokens_per_second=totals.tokens_per_second.mean,
    )


def _step(step: Step, totals: tuple[int, int]) -> pb.StatusReply.Step:
    runs, nanoseconds = totals
    return pb.StatusReply.Step(
        model=step.model,
        version=step.version,
        inputs=dict.fromkeys(step.inputs.values()),
        outputs=step.outputs.values(),
        runs=runs,
        mean_seconds=nanoseconds / 1e9 / max(runs, 1),
    )
