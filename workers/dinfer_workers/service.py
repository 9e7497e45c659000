"""The WorkloadService: a worker's control calls. The core serves Execute. It does not import Ray."""

import asyncio
import os
import socket
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, cast

import grpc

from dinfer import _core
from dinfer.backend import Backend
from dinfer.backend.discovery import discovered
from dinfer.backend.registry import BackendChoice
from dinfer.errors import ForbiddenError, InputError, LayersFailed, NotFoundError
from dinfer.ir.dialects.python import PYTHON
from dinfer.ir.graph import Weight
from dinfer.machine import available_memory, fingerprint
from dinfer.runtime.encoding import decode_partition, encode_key
from dinfer.runtime.faults.endpoint import FaultsEndpoint
from dinfer.runtime.faults.proxy import FaultyBackend
from dinfer.runtime.host import PartitionHost, Totals
from dinfer.runtime.local_hosts import replan
from dinfer.runtime.partition import LoadedPartition
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.arrays import dtype_name
from dinfer.runtime.wire.generated import workload_pb2 as pb
from dinfer.runtime.wire.generated.faults_pb2 import Device, FaultsReply, FaultsRequest
from dinfer.runtime.wire.generated.telemetry_pb2 import ClockReading, CounterDirectory
from dinfer.runtime.wire.graphs import GraphDecoder, chunks_of
from dinfer.runtime.wire.version import PROTOCOL_VERSION, check_versions
from dinfer_workers.captures import Captures
from dinfer_workers.huge_pages import collapse_after_loading
from dinfer_workers.orphans import Orphans
from dinfer_workers.usage import UsageMeter
from dinfer_workers.weights import WeightStore

if TYPE_CHECKING:
    from dinfer_workers.backends.python.backend import PythonBackend


class WorkloadService:
    def __init__(
        self, choice: BackendChoice, backend: Backend, mesh: _core.Mesh, settings: WorkerSettings, token: str
    ) -> None:
        self._faults = FaultsEndpoint() if settings.allow_fault_injection else None
        self._backend = FaultyBackend(backend, self._faults.faults) if self._faults else backend
        self._python = cast("PythonBackend", backend) if choice.kind == PYTHON else None
        self._choice = choice
        self._mesh, self._token, self._tls = mesh, token, settings.tls
        self._threads = settings.threads
        self._weights = WeightStore()
        self.host = PartitionHost(mesh.id, choice.name, self._backend, mesh.links)
        self.orphans = Orphans(self.host)
        self._captures = Captures(self.host)
        self.usage = UsageMeter()

    @property
    def _protocol_version(self) -> int:
        return self._faults.protocol_version if self._faults else PROTOCOL_VERSION

    async def faults(self, request: FaultsRequest, _context: Any) -> FaultsReply:
        if self._faults is None:
            raise ForbiddenError("This worker was not started with --allow-fault-injection.")
        return self._faults.handle(request)

    async def discover(self, _request: pb.DescribeRequest, _context: Any) -> Device:
        device = await asyncio.to_thread(self._backend.device)
        return Device(**asdict(replace(device, memory_bytes=device.memory_bytes or available_memory())))

    async def describe(self, request: pb.DescribeRequest, _context: Any) -> pb.WorkerInfo:
        expired = self.orphans.renew(request.plans_in_use)
        if request.brief:
            return pb.WorkerInfo(id=self._mesh.id, expired_plans=expired)
        return pb.WorkerInfo(
            id=self._mesh.id,
            backend=self._choice.name,
            kind=self._choice.kind,
            host=socket.gethostname(),
            pid=os.getpid(),
            fingerprint=fingerprint(),
            cpu_seconds=time.process_time(),
            usage=self.usage.latest,
            partitions=(_describe_partition(each, self.host.totals(each)) for each in self.host.partitions),
            expired_plans=expired,
            live_handles=self._mesh.live_handles,
            queued=self.host.core.queued,
            live_sequences=self.host.core.live_sequences,
            captures=self._captures.open,
            handles_sent=self._mesh.handles_sent,
            weight_bytes_received=self._weights.bytes_received,
            weight_bytes_fetched=self._weights.bytes_fetched,
            protocol_version=self._protocol_version,
            counters=[
                pb.CounterValue(category=counter.category, name=counter.name, values=values)
                for counter, values in self._backend.counters().items()
            ],
            metrics=await asyncio.to_thread(self._python.metrics) if self._python else (),
        )

    async def read_clock(self, _request: Any, _context: Any) -> ClockReading:
        return ClockReading(time_ns=time.time_ns())

    async def list_counters(self, _request: Any, _context: Any) -> CounterDirectory:
        return await self._captures.directory()

    async def capture(self, _requests: Any, context: Any) -> None:
        await self._captures.serve(context)

    async def support(self, request: pb.SupportRequest, _context: Any) -> pb.SupportReply:
        refusals = await asyncio.to_thread(
            lambda: discovered(self._backend).support(GraphDecoder().graph(request.graph))
        )
        return pb.SupportReply(refusals=refusals)

    async def infer_types(self, request: pb.SupportRequest, _context: Any) -> pb.InferTypesReply:
        dtypes = await asyncio.to_thread(
            lambda: discovered(self._backend).infer_dtypes(GraphDecoder().graph(request.graph))
        )
        return pb.InferTypesReply(dtypes={name: dtype_name(dtype) for name, dtype in dtypes.items()})

    async def load(self, _requests: Any, context: Any) -> None:
        first = await context.read()
        if first is grpc.aio.EOF or not first.HasField("partition"):
            raise InputError("A load begins with a partition.")
        check_versions(
            f"The worker on {socket.gethostname()}", self._protocol_version, first.protocol_version
        )
        if first.partition.subgraph.dialect == PYTHON and not self._python:
            raise ForbiddenError(
                f"This worker hosts {self._choice.kind}. Only one started with `-c python` runs code."
            )
        weights: dict[str, Weight] = {}
        missing: dict[str, int] = {}

        def look_up(digest: str, length: int) -> Weight:
            if known := self._weights.find(digest):
                return weights.setdefault(digest, known)
            missing[digest] = length
            return Weight(None, 0, length)

        async def next_chunk() -> bytes:
            request = await context.read()
            return b"" if request is grpc.aio.EOF else request.weight_chunk

        spec = await asyncio.to_thread(decode_partition, first.partition, GraphDecoder(look_up))
        if missing and first.source:
            weights |= await self._weights.fetch(missing, first.source, self._token, self._tls)
        wanted = {digest: length for digest, length in missing.items() if digest not in weights}
        await context.write(pb.LoadReply(missing_digests=wanted))
        if wanted:
            weights |= await self._weights.receive(wanted, next_chunk)
        if missing:
            complete = GraphDecoder(lambda digest, _length: weights[digest])
            spec = await asyncio.to_thread(decode_partition, first.partition, complete)
        fallbacks = await asyncio.to_thread(
            tuple, (x.limited_to(self._choice.options) for x in spec.fallbacks)
        )
        spec = replace(spec, fallbacks=fallbacks)
        threads = self._threads or first.partition.threads or 1
        try:
            await asyncio.to_thread(self.host.load, spec, threads, replan, first.partition.hand_back)
        except LayersFailed as failure:
            await context.write(pb.LoadReply(failed_layers=failure.reasons))
        else:
            collapse_after_loading(spec.subgraph)

    async def read_weights(self, request: pb.ReadWeightsRequest, context: Any) -> None:
        for digest in request.digests:
            if (weight := self._weights.find(digest)) is None:
                raise NotFoundError(f"This worker has no weight {digest[:12]!r}.")
            for chunk in chunks_of(weight):
                await context.write(pb.WeightChunk(data=chunk))

    async def read_config(self, request: pb.ReadConfigRequest, _context: Any) -> pb.ReadConfigReply:
        for loaded in self.host.partitions:
            if loaded.spec.key.plan_id == request.plan_id and loaded.program:
                return pb.ReadConfigReply(config=loaded.program.config)
        raise NotFoundError(f"This worker has no Python model with the plan {request.plan_id!r}.")

    async def unload(self, request: pb.UnloadRequest, _context: Any) -> pb.UnloadReply:
        self.host.unload(request.plan_id)
        return pb.UnloadReply()

    async def connect(self, request: pb.ConnectRequest, _context: Any) -> pb.ConnectReply:
        await asyncio.wrap_future((self._mesh.forget if request.forget else self._mesh.dial)(request.address))
        return pb.ConnectReply()


def _describe_partition(loaded: LoadedPartition, totals: Totals) -> pb.LoadedPartition:
    described = pb.LoadedPartition(key=encode_key(loaded.spec.key), **totals._asdict())
    if degradation := loaded.degradation:
        described.degraded_to, described.reason = degradation.backend, degradation.reason
    return described
