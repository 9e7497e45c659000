"""One gRPC call, on one stream. It is also the context that its handler gets."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from dinfer.errors import MAX_TEXT_BYTES, Error, InputError, brief, from_code
from dinfer.wire.http2 import frames
from dinfer.wire.http2.frames import HEAD, Code, header_block
from dinfer.wire.http2.headers import Fields
from dinfer.wire.http2.messages import ENCODINGS, PREFIX, MessageReader, decompress
from dinfer.wire.http2.sender import Sender

logger = logging.getLogger(__name__)

STREAM_WINDOW = 16 << 20

_OK = grpc.StatusCode.OK
_OPENING = header_block(
    [(":status", "200"), ("content-type", "application/grpc"), ("grpc-accept-encoding", ",".join(ENCODINGS))]
)
_SUCCESS = header_block([("grpc-status", "0")])
_UNESCAPED = bytes(range(0x21, 0x7F)).replace(b"%", b"")
_JOINED_BYTES = 64 << 10  # a copy of this much costs less than another write
_YIELD_BYTES = 1 << 20


class Heading(NamedTuple):
    """What a call's headers come to."""

    handler: Any
    """grpcio's RpcMethodHandler."""
    metadata: Fields
    seconds: float | None
    encoding: str
    limit: int
    """For each message."""


class Call:
    def __init__(self, sender: Sender, stream: int, window: int, heading: Heading) -> None:
        self.is_open, self.window, self.reader = True, window, MessageReader(heading.limit)
        self._sender, self._stream, self._heading = sender, stream, heading
        self._opened = self._ended = self._partway = False
        self._unacknowledged = 0
        self._code, self._details = _OK, ""
        self._trailers: Iterable[tuple[str, str]] = ()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._arrival: asyncio.Future[None] | None = None

    # What its connection tells it

    def begin(self) -> None:
        if (seconds := self._heading.seconds) is not None:
            self._deadline = time.monotonic() + seconds
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)
        if self._heading.handler.request_streaming:
            self._task = asyncio.create_task(self._run())

    def charge(self, size: int) -> None:
        self._unacknowledged += size
        if self._ended or self._unacknowledged > STREAM_WINDOW:
            self._reset(Code.STREAM_CLOSED if self._ended else Code.FLOW_CONTROL_ERROR)

    def feed(self, data: memoryview) -> None:
        try:
            if self.is_open:
                self.reader.feed(data)
        except (Error, MemoryError) as error:
            self._interrupt(error.code if isinstance(error, Error) else "RESOURCE_EXHAUSTED", brief(error))

    def received(self, ended: bool) -> None:
        if not self.is_open:
            return
        self._ended |= ended
        if ended and self.reader.is_partway:
            self._interrupt(Error.code, "The request ends within a message.")
        elif self._task is not None:
            if self._arrival is not None and not self._arrival.done() and (ended or self.reader.whole):
                self._arrival.set_result(None)
            self._acknowledge()
        elif len(self.reader.whole) > 1 or (ended and not self.reader.whole):
            self._interrupt("UNIMPLEMENTED", "This call takes exactly one message.")
        elif ended:
            self._task = asyncio.create_task(self._run())
        else:
            self._acknowledge()

    def drop(self) -> None:
        """Nothing more is sent."""
        if self.is_open:
            self._release()
            if self._task is not None:
                self._task.cancel()

    # What its handler may use

    def time_remaining(self) -> float | None:
        return None if self._heading.seconds is None else max(self._deadline - time.monotonic(), 0.0)

    def invocation_metadata(self) -> Fields:
        return self._heading.metadata

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    def set_details(self, details: str) -> None:
        self._details = details

    def set_trailing_metadata(self, metadata: Iterable[tuple[str, str]]) -> None:
        self._trailers = metadata

    async def abort(self, code: grpc.StatusCode, details: str = "") -> NoReturn:
        raise from_code(code.name, details)

    async def read(self) -> Any:
        while not self.reader.whole:
            if self._ended:
                return grpc.aio.EOF
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        (message, compressed), heading = self.reader.whole.popleft(), self._heading
        self._acknowledge()
        if compressed:
            message = await asyncio.to_thread(decompress, message, heading.encoding, heading.limit)
        parse = heading.handler.request_deserializer
        return parse(message) if parse else message

    async def write(self, message: Any) -> None:
        self._sender.write(await self._frames_of(message))

    # The rest

    async def _run(self) -> None:
        handler, last = self._heading.handler, b""
        try:
            request = self._requests() if handler.request_streaming else await self.read()
            behave = (
                handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
            )
            if hasattr(running := behave(request, self), "__aiter__"):
                async for message in running:
                    await self.write(message)
            else:
                answer, request = (
                    await running,
                    None,
                )  # its tensors are not kept for a client that reads slowly
                if not handler.response_streaming and self._code is _OK:
                    last = await self._frames_of(answer)
        except DecodeError:
            self._code, self._details = (
                grpc.StatusCode[InputError.code],
                "The request is not a valid message.",
            )
        except Error as error:
            self._code, self._details = grpc.StatusCode[error.code], str(error)
        except Exception as error:
            logger.exception("A call failed")
            self._code, self._details = grpc.StatusCode.INTERNAL, type(error).__name__
        except asyncio.CancelledError:
            self._code = grpc.StatusCode.CANCELLED
        self._task = None
        self._finish(last)

    async def _requests(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not grpc.aio.EOF:
            yield message

    async def _frames_of(self, message: Any) -> bytes:
        """Sends a message, but for what it gives: that is to be written at once, and may go with more."""
        serialize, sender = self._heading.handler.response_serializer, self._sender
        body = serialize(message) if serialize else message
        while sender.paused:
            await sender.wait_for_room()
        if not self.is_open:
            raise asyncio.CancelledError
        opening = b"" if self._opened else sender.headers(self._stream, _OPENING)
        prefix, size, self._opened = PREFIX.pack(0, len(body)), PREFIX.size + len(body), True
        if size <= min(self.window, sender.window, sender.frame_limit, _JOINED_BYTES):
            self.window, sender.window = self.window - size, sender.window - size
            return b"".join((opening, HEAD.pack(size << 8, 0, self._stream), prefix, body))
        sender.write(opening)
        self._partway = True
        for part in (prefix, body):
            await self._send_in_frames(memoryview(part))
        self._partway = False
        return b""

    async def _send_in_frames(self, data: memoryview) -> None:
        sender, unbroken = self._sender, 0
        while data:
            size = min(len(data), self.window, sender.window, sender.frame_limit)
            if size <= 0 or sender.paused:
                await sender.wait_for_room()
                continue
            self.window, sender.window = self.window - size, sender.window - size
            sender.write(HEAD.pack(size << 8, 0, self._stream))
            sender.write(data[:size])
            data, unbroken = data[size:], unbroken + size
            if unbroken >= _YIELD_BYTES:  # to other calls
                unbroken = await asyncio.sleep(0, 0)

    def _acknowledge(self) -> None:
        """Only when the handler has caught up, so that one that lags holds its client back."""
        if self._unacknowledged >= STREAM_WINDOW // 2 and not self.reader.whole and not self._ended:
            self._sender.widen(self._stream, self._unacknowledged)
            self._unacknowledged = 0

    def _expire(self) -> None:
        self._interrupt("DEADLINE_EXCEEDED", "Deadline Exceeded")

    def _interrupt(self, code: str, details: str) -> None:
        task, self._code, self._details = self._task, grpc.StatusCode[code], details
        self._finish()
        if task is not None:
            task.cancel()

    def _finish(self, last: bytes = b"") -> None:
        if not self.is_open or self._partway:  # no status can follow a part of a message
            self._reset(Code.CANCEL)
            return
        block = _SUCCESS
        if self._code is not _OK or self._trailers:
            text = quote(self._details[:MAX_TEXT_BYTES].encode(errors="replace"), _UNESCAPED + b" ")
            status = (
                ("grpc-status", str(self._code.value[0])),
                ("grpc-message", text.strip()[: 4 * MAX_TEXT_BYTES]),
            )
            block = header_block([*status, *self._trailers])
        block = block if self._opened else _OPENING + block
        self._sender.write(last + self._sender.headers(self._stream, block, frames.END_STREAM))
        if not self._ended:  # so that its client sends no more
            self._sender.reset(self._stream, Code.NO_ERROR)
        self._release()

    def _reset(self, code: Code) -> None:
        if self.is_open:
            self._sender.reset(self._stream, code)
            self.drop()

    def _release(self) -> None:
        self.is_open = False
        if self._timer is not None:
            self._timer.cancel()
        self._sender.forget(self._stream)
