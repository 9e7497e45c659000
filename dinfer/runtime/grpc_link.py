"""A link over one long-lived gRPC stream."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from dinfer.errors import Error, UnavailableError, brief
from dinfer.graph import Array
from dinfer.runtime.encoding import decode_message, encode_message, handles_of, id_of
from dinfer.runtime.messages import Failure, Link, Links, Message, RequestId
from dinfer.transport import streams
from dinfer.transport.handles import HandleStore
from dinfer.transport.memcopy import MemCopyWorkload
from dinfer.transport.shared_memory import is_shared_with
from dinfer.wire.generated import workload_pb2 as pb
from dinfer.wire.loop import Tasks
from dinfer.wire.rpc import CHUNK_BYTES, Metadata, Stub


class Receiver(Link, Protocol):
    """The host or driver at this end of a process's links."""

    def wants(self, request: RequestId) -> bool: ...

    def peer_lost(self, peer: str) -> None: ...


@dataclass(frozen=True)
class Dialled:
    """The means for further calls, which only the side that opened the stream has."""

    channel: grpc.aio.Channel
    stub: Stub
    metadata: Metadata


class GrpcLink:
    def __init__(
        self,
        peer: str,
        stream: Any,
        dialled: Dialled | None,
        store: HandleStore,
        receiver: Receiver,
        links: Links,
    ) -> None:
        self._peer = peer
        self._stream = stream
        self._dialled = dialled
        self._store = store
        self._receiver = receiver
        self._links = links
        self._memcopy = MemCopyWorkload(store)
        self._shares_memory = is_shared_with(peer) and is_shared_with(store.owner)
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._outbox: deque[bytes] = deque()
        self._writing = False
        self._tasks = Tasks()

    def send(self, message: Message) -> None:
        """Tensors are exported on the calling thread, which keeps a worker's copies off its event loop."""
        frame = pb.Frame()
        encode_message(message, frame.messages.add(), self._export)
        if threading.get_ident() == self._loop_thread:
            self._post(frame)
        else:
            self._loop.call_soon_threadsafe(self._post, frame)

    async def run(self) -> None:
        """Delivers what arrives, until the stream ends."""
        try:
            while (frame := await self._stream.read()) is not grpc.aio.EOF:
                for message in frame.messages:
                    if self._dialled and (handles := _streamed(message)):
                        self._tasks.spawn(self._fetch_then_deliver(self._dialled, message, handles))
                    else:
                        self._deliver(message)
        finally:
            await self._tasks.cancel()

    def _export(self, array: Array, handle: pb.TensorHandle) -> None:
        self._store.export(array, handle, self._peer, self._shares_memory)

    def _post(self, frame: pb.Frame) -> None:
        if self._dialled and (handles := _streamed(frame.messages[0])):
            self._tasks.spawn(self._put_then_write(self._dialled, frame, handles))
        else:
            self._write(frame)

    def _write(self, frame: pb.Frame) -> None:
        self._outbox.append(frame.SerializeToString())
        if not self._writing:
            self._writing = True
            self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        """Frames that piled up go as one: joined, serialized frames are a frame with all their messages."""
        with contextlib.suppress(
            grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
        ):  # `run` sees it too
            while self._outbox:
                batch, size = [], 0
                while self._outbox and size < CHUNK_BYTES:
                    batch.append(self._outbox.popleft())
                    size += len(batch[-1])
                await self._stream.write(b"".join(batch))
            self._writing = False

    def _deliver(self, message: pb.Message) -> None:
        try:
            self._receiver.send(decode_message(message, self._memcopy))
        except Error as error:
            self._abandon(message, error)

    async def _put_then_write(
        self, dialled: Dialled, frame: pb.Frame, handles: list[pb.TensorHandle]
    ) -> None:
        def chunks(handle: pb.TensorHandle, data: memoryview) -> Iterator[pb.Chunk]:
            yield pb.Chunk(handle=handle)
            yield from (pb.Chunk(data=part) for part in streams.split(data))

        try:
            for handle in handles:
                await dialled.stub.Put(chunks(handle, self._store.take(handle)), metadata=dialled.metadata)
        except (grpc.RpcError, Error) as error:
            self._abandon(frame.messages[0], _not_transferred(error))
        else:
            self._write(frame)

    async def _fetch_then_deliver(
        self, dialled: Dialled, message: pb.Message, handles: list[pb.TensorHandle]
    ) -> None:
        try:
            if not self._receiver.wants(id_of(message)):
                for handle in handles:
                    await dialled.stub.Release(handle, metadata=dialled.metadata)
                self._discard(message)
                return
            for handle in handles:
                data = await streams.join(
                    dialled.stub.Fetch(handle, metadata=dialled.metadata), handle.length
                )
                self._store.hold(handle, data, self._peer)
        except (grpc.RpcError, Error, MemoryError) as error:
            self._abandon(message, _not_transferred(error))
        else:
            self._deliver(message)

    def _abandon(self, message: pb.Message, error: Error) -> None:
        self._discard(message)
        request = id_of(message)
        if driver := self._links.get(request.driver):
            driver.send(Failure(request, error))

    def _discard(self, message: pb.Message) -> None:
        """Ends the leases of a message that goes no further: an array that nobody keeps releases its handle."""
        for name, handle in handles_of(message).items():
            with contextlib.suppress(Error):
                self._memcopy.run(name, handle)


def _streamed(message: pb.Message) -> list[pb.TensorHandle]:
    return [handle for handle in handles_of(message).values() if handle.stream]


def _not_transferred(error: BaseException) -> Error:
    reason = error.details() if isinstance(error, grpc.RpcError) else error
    return UnavailableError(f"A tensor could not be sent between workers: {brief(reason, 300)}")
