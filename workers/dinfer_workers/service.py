"""The WorkloadService: it adapts one partition host to gRPC. It does not import Ray."""

import asyncio
import os
import socket
from typing import Any

import grpc

from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.errors import InputError
from dinfer.graph import Weight
from dinfer.planner.place import available_cores
from dinfer.runtime.encoding import decode_partition, encode_key
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.mesh import Mesh
from dinfer.transport import streams
from dinfer.wire import rpc
from dinfer.wire.address import listen
from dinfer.wire.arrays import dtype_name
from dinfer.wire.generated import workload_pb2 as pb
from dinfer.wire.graphs import GraphDecoder
from dinfer.wire.loop import run_on_loop
from dinfer_workers.weights import WeightStore


class WorkloadService:
    def __init__(self, choice: BackendChoice, backend: Backend, mesh: Mesh, threads: int | None) -> None:
        self._choice = choice
        self._backend = backend
        self._mesh = mesh
        self._threads = threads
        self._weights = WeightStore()
        self.host = PartitionHost(choice.name, backend, mesh.links)

    async def describe(self, _request: pb.DescribeRequest, _context: Any) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            id=self._mesh.id,
            backend=self._choice.name,
            kind=self._choice.kind,
            host=socket.gethostname(),
            pid=os.getpid(),
            partitions=map(encode_key, self.host.partitions),
            live_handles=self._mesh.store.live(),
            queued=self.host.queued,
            handles_sent=dict(self._mesh.store.sent),
            weight_bytes_received=self._weights.bytes_received,
        )

    async def support(self, request: pb.SupportRequest, _context: Any) -> pb.SupportReply:
        refusals = await asyncio.to_thread(lambda: self._backend.support(GraphDecoder().graph(request.graph)))
        return pb.SupportReply(refusals=refusals)

    async def infer_types(self, request: pb.SupportRequest, _context: Any) -> pb.InferTypesReply:
        dtypes = await asyncio.to_thread(
            lambda: self._backend.infer_dtypes(GraphDecoder().graph(request.graph))
        )
        return pb.InferTypesReply(dtypes={name: dtype_name(dtype) for name, dtype in dtypes.items()})

    async def load(self, _requests: Any, context: Any) -> None:
        first = await context.read()
        if first is grpc.aio.EOF or not first.HasField("partition"):
            raise InputError("A load begins with a partition.")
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
        await context.write(pb.LoadReply(missing_digests=missing))
        if missing:
            weights |= await self._weights.receive(missing, next_chunk)
            complete = GraphDecoder(lambda digest, _length: weights[digest])
            spec = await asyncio.to_thread(decode_partition, first.partition, complete)
        await asyncio.to_thread(
            self.host.load, spec, first.partition.threads or self._threads or available_cores()
        )

    async def unload(self, request: pb.UnloadRequest, _context: Any) -> pb.UnloadReply:
        self.host.unload(request.plan_id)
        return pb.UnloadReply()

    async def connect(self, request: pb.ConnectRequest, _context: Any) -> pb.ConnectReply:
        await self._mesh.dial(request.address)
        return pb.ConnectReply()

    async def execute(self, _requests: Any, context: Any) -> None:
        await self._mesh.accept(context)

    async def put(self, chunks: Any, context: Any) -> pb.PutReply:
        first = await anext(chunks, None)
        if first is None or not first.handle.stream:
            raise InputError("A put begins with a stream handle.")
        data = await streams.join(chunks, first.handle.length)
        self._mesh.store.hold(first.handle, data, first.handle.owner)
        return pb.PutReply()

    async def fetch(self, handle: pb.TensorHandle, context: Any) -> None:
        for part in streams.split(self._mesh.store.take(handle)):
            await context.write(pb.Chunk(data=part))

    async def release(self, handle: pb.TensorHandle, _context: Any) -> pb.ReleaseReply:
        self._mesh.store.release(handle)
        return pb.ReleaseReply()


class Worker:
    """The service on a port, until it is closed."""

    def __init__(
        self, choice: BackendChoice, host: str, port: int, token: str, threads: int | None = None
    ) -> None:
        self.address = run_on_loop(self._start(choice, choice.create(), host, port, token, threads))

    async def _start(
        self, choice: BackendChoice, backend: Backend, host: str, port: int, token: str, threads: int | None
    ) -> str:
        self._server = rpc.create_server()
        address = listen(self._server, host, port)
        self._mesh = Mesh(token)
        self._service = WorkloadService(choice, backend, self._mesh, threads)
        rpc.add_service(self._server, rpc.WORKLOAD_SERVICE, self._service, token)
        self._mesh.start(self._service.host)
        await self._server.start()
        return address

    def close(self) -> None:
        run_on_loop(self._stop())

    async def _stop(self) -> None:
        await self._server.stop(grace=None)
        self._service.host.close()
        await self._mesh.close()
