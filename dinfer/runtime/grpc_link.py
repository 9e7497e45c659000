"""A link over one long-lived gRPC stream."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from dinfer.errors import Error, UnavailableError, brief
from dinfer.graph import Array
from dinfer.runtime.encoding import encode_message, handles_of, id_of
from dinfer.runtime.inbox import Inbox
from dinfer.runtime.messages import Message
from dinfer.transport import streams
from dinfer.transport.handles import HandleStore
from dinfer.transport.mailbox import MailSlot
from dinfer.transport.shared_memory import is_shared_with
from dinfer.wire.generated import workload_pb2 as pb
from dinfer.wire.loop import Tasks
from dinfer.wire.rpc import CHUNK_BYTES, Metadata, Stub

_FLUSH_SECONDS = 0.1


@dataclass(frozen=True)
class Dialled:
    """The means for further calls, which only the side that opened the stream has."""

    channel: grpc.aio.Channel
    stub: Stub
    metadata: Metadata


class GrpcLink:
    """Messages may overtake each other: some go by the peer's mailbox, and some wait for a transfer."""

    def __init__(
        self, peer: str, stream: Any, dialled: Dialled | None, store: HandleStore, inbox: Inbox
    ) -> None:
        self._peer = peer
        self._stream = stream
        self._dialled = dialled
        self._store = store
        self._inbox = inbox
        self._slot = MailSlot(peer) if is_shared_with(peer) and is_shared_with(store.owner) else None
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[bytes] = deque()
        self._writing = False
        self._on_written: list[Callable[[], None]] = []
        self._tasks = Tasks()

    def send(self, message: Message) -> None:
        """Tensors are exported on the calling thread, which keeps a worker's copies off its event loop."""
        frame = pb.Frame()
        encode_message(message, proto := frame.messages.add(), self._export)
        data, handles = frame.SerializeToString(), self._store.holds_streams and _streamed(proto)
        if handles and self._dialled:
            self._loop.call_soon_threadsafe(
                self._tasks.spawn, self._put_then_write(self._dialled, proto, data)
            )
        elif handles or self._slot is None or not self._slot.post(data):
            self._loop.call_soon_threadsafe(self.write, data)

    def flush(self) -> None:
        if self._slot is None or self._writing:  # a datagram is with the peer as soon as it is posted
            self._loop.call_soon_threadsafe(self._when_written, (written := threading.Event()).set)
            written.wait(_FLUSH_SECONDS)

    def _when_written(self, callback: Callable[[], None]) -> None:
        if self._writing:
            self._on_written.append(callback)
        else:
            callback()

    def write(self, frame: bytes) -> None:
        self._outbox.append(frame)
        if not self._writing:
            self._writing = True
            self._tasks.spawn(self._drain())

    async def run(self) -> None:
        """Delivers what arrives, until the stream ends."""
        try:
            while (frame := await self._stream.read()) is not grpc.aio.EOF:
                for message in frame.messages:
                    if self._dialled and _streamed(message):
                        self._tasks.spawn(self._fetch_then_deliver(self._dialled, message))
                    else:
                        self._inbox.deliver(message)
        finally:
            if self._slot is not None:
                self._slot.close()
            await self._tasks.cancel()

    def _export(self, array: Array, handle: pb.TensorHandle) -> None:
        self._store.export(array, handle, self._peer, shares_memory=self._slot is not None)

    async def _drain(self) -> None:
        """Frames that piled up go as one: joined, serialized frames are a frame with all their messages."""
        with contextlib.suppress(
            grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
        ):  # `run` ends too
            while self._outbox:
                batch, size = [], 0
                while self._outbox and size < CHUNK_BYTES:
                    batch.append(self._outbox.popleft())
                    size += len(batch[-1])
                await self._stream.write(b"".join(batch))
            self._writing = False
            while self._on_written:
                self._on_written.pop()()

    async def _put_then_write(self, dialled: Dialled, message: pb.Message, frame: bytes) -> None:
        def chunks(handle: pb.TensorHandle, data: memoryview) -> Iterator[pb.Chunk | bytes]:
            yield pb.Chunk(handle=handle)
            yield from streams.chunks_of(data)

        try:
            for handle in _streamed(message):
                await dialled.stub.Put(chunks(handle, self._store.take(handle)), metadata=dialled.metadata)
        except (grpc.RpcError, Error) as error:
            self._inbox.abandon(message, _not_transferred(error))
        else:
            self.write(frame)

    async def _fetch_then_deliver(self, dialled: Dialled, message: pb.Message) -> None:
        try:
            if not self._inbox.receiver.wants(id_of(message)):
                self._inbox.discard(message)
                for handle in _streamed(message):
                    await dialled.stub.Release(handle, metadata=dialled.metadata)
                return
            for handle in _streamed(message):
                data = await streams.join(
                    dialled.stub.Fetch(handle, metadata=dialled.metadata), handle.length
                )
                self._store.hold(handle, data, self._peer)
        except (grpc.RpcError, Error, MemoryError) as error:
            self._inbox.abandon(message, _not_transferred(error))
        else:
            self._inbox.deliver(message)


def _streamed(message: pb.Message) -> list[pb.TensorHandle]:
    return [handle for handle in handles_of(message).values() if handle.stream]


def _not_transferred(error: BaseException) -> Error:
    reason = error.details() if isinstance(error, grpc.RpcError) else error
    return UnavailableError(f"A tensor could not be sent between workers: {brief(reason, 300)}")
