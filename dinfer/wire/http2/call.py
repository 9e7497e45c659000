"""One gRPC call, on one stream. It is also the context that its handler gets."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from dinfer.errors import MAX_TEXT_BYTES, Error, InputError, brief, from_code
from dinfer.wire.http2 import frames
from dinfer.wire.http2.budget import Budget
from dinfer.wire.http2.frames import HEAD, Code, header_block
from dinfer.wire.http2.headers import Fields
from dinfer.wire.http2.messages import PREFIX, MessageReader
from dinfer.wire.http2.routing import Heading
from dinfer.wire.http2.sender import Sender

logger = logging.getLogger(__name__)

STREAM_WINDOW = 16 << 20

_OK = grpc.StatusCode.OK
_SUCCESS = header_block([("grpc-status", "0")])
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_MOST_TEXT_BYTES = MAX_TEXT_BYTES + len("...")  # as `brief` leaves it
_JOINED_BYTES = 64 << 10  # a copy of this much costs less than another write
_YIELD_BYTES = 1 << 20


class Call:
    def __init__(self, sender: Sender, budget: Budget, stream: int, window: int, heading: Heading) -> None:
        self.is_open, self.window, self.reader = True, window, MessageReader(heading.limit, budget)
        self._sender, self._budget, self._stream, self._heading = sender, budget, stream, heading
        self._opened = self._ended = self._partway = self._sending = self._stalled = False
        self._unacknowledged = self._weight = 0
        self._code, self._details = _OK, ""
        self._trailers: Iterable[tuple[str, str]] = ()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._widening: asyncio.Future[None] | None = None

    # What its connection tells it

    def begin(self) -> None:
        if weight := self._heading.weight:
            try:
                self._budget.take(weight)
            except Error as error:
                self._interrupt(error.code, str(error))
                return
            self._weight = weight
        if (seconds := self._heading.seconds) is not None:
            self._deadline = time.monotonic() + seconds
            self._timer = self._sender.loop.call_later(seconds, self._expire)
        if self._heading.handler.request_streaming:
            self._task = self._sender.loop.create_task(self._run())

    def charge(self, size: int) -> None:
        self._unacknowledged += size
        if self._ended or self._unacknowledged > STREAM_WINDOW:
            self.reset(Code.STREAM_CLOSED if self._ended else Code.FLOW_CONTROL_ERROR)

    def feed(self, data: memoryview) -> None:
        try:
            if self.is_open:
                self.reader.feed(data)
        except (Error, MemoryError) as error:
            self._interrupt(error.code if isinstance(error, Error) else "RESOURCE_EXHAUSTED", brief(error))

    def received(self, ended: bool) -> None:
        if not self.is_open:
            return
        self._ended, self._stalled = ended, False
        if ended and self.reader.is_partway:
            self._interrupt(Error.code, "The request ends within a message.")
        elif self._task is not None:
            if ended or self.reader.whole:
                _wake(self._arrival)
            self._acknowledge()
        elif len(self.reader.whole) > 1 or (ended and not self.reader.whole):
            self._interrupt("UNIMPLEMENTED", "This call takes exactly one message.")
        elif ended:
            self._task = self._sender.loop.create_task(self._run())
        else:
            self._acknowledge()

    def widen(self, increment: int) -> None:
        self.window += increment
        if self._widening:
            _wake(self._widening)

    def end_if_stalled(self) -> None:
        """If it has been owed bytes, and got none, since this was last called. A stream may well be idle."""
        is_owed = self._task is None or (self.reader.is_partway and not self.reader.whole)
        if is_owed and self._stalled:
            self._interrupt("DEADLINE_EXCEEDED", "The rest of the request did not come.")
        self._stalled = is_owed

    def reset(self, code: Code) -> None:
        if self.is_open:
            self._sender.reset(self._stream, code)
            self.drop()

    def drop(self) -> None:
        """Nothing more is sent."""
        if self.is_open:
            self._release()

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
        reader, heading = self.reader, self._heading
        while not reader.whole:
            if not self.is_open:
                raise asyncio.CancelledError
            if self._ended:
                return grpc.aio.EOF
            self._arrival = self._sender.loop.create_future()
            await self._arrival
        message = await reader.take_compressed(heading.encoding) if reader.whole[0][1] else reader.take()
        if not self._ended:
            self._acknowledge()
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
                request = None  # its tensors are not kept for a client that reads slowly
                answer = await running
                if not handler.response_streaming and self._code is _OK:
                    last = await self._frames_of(answer)
        except DecodeError:
            self._code = grpc.StatusCode[InputError.code]
            self._details = "The request is not a valid message."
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
        if self._sending or self._partway:
            raise RuntimeError("A message was written before the last one had been sent.")
        prefix, size = PREFIX.pack(0, len(body)), PREFIX.size + len(body)
        fits = size <= self.window and size <= sender.window and size <= sender.frame_limit
        if fits and size <= _JOINED_BYTES and self.is_open and not sender.paused:
            self.window, sender.window = self.window - size, sender.window - size
            opening = b"" if self._opened else sender.headers(self._stream, self._heading.opening)
            self._opened = True
            return b"".join((opening, HEAD.pack(size << 8, 0, self._stream), prefix, body))
        self._budget.take(size)
        self._sending = True
        try:
            for part in (prefix, body):
                await self._send_in_frames(memoryview(part))
        finally:
            self._budget.left, self._sending = self._budget.left + size, False
        self._partway = False
        return b""

    async def _send_in_frames(self, data: memoryview) -> None:
        sender, unbroken = self._sender, 0
        while data:
            if not self.is_open:
                raise asyncio.CancelledError
            if not self._opened and not sender.paused:  # a client may widen its window only on seeing this
                self._opened = True
                sender.write(sender.headers(self._stream, self._heading.opening))
            if sender.paused or sender.window <= 0:
                await sender.wait_for_room()
            elif self.window <= 0:
                self._widening = self._sender.loop.create_future()
                await self._widening
            else:
                size, self._partway = min(len(data), self.window, sender.window, sender.frame_limit), True
                self.window, sender.window = self.window - size, sender.window - size
                sender.write(HEAD.pack(size << 8, 0, self._stream))
                sender.write(data[:size])
                data, unbroken = data[size:], unbroken + size
                if data and unbroken >= _YIELD_BYTES:  # to other calls
                    unbroken = await asyncio.sleep(0, 0)

    def _acknowledge(self) -> None:
        """Only when the handler has caught up, so that one that lags holds its client back."""
        if self._unacknowledged >= STREAM_WINDOW // 2 and not self.reader.whole and not self._ended:
            self._sender.widen(self._stream, self._unacknowledged)
            self._unacknowledged = 0

    def _expire(self) -> None:
        self._interrupt("DEADLINE_EXCEEDED", "Deadline Exceeded")

    def _interrupt(self, code: str, details: str) -> None:
        self._code, self._details = grpc.StatusCode[code], details
        self._finish()

    def _finish(self, last: bytes = b"") -> None:
        if not self.is_open or self._partway:  # no status can follow a part of a message
            self.reset(Code.CANCEL)
            return
        block = _SUCCESS
        if self._code is not _OK or self._trailers:
            text = self._details.encode(errors="replace")[:_MOST_TEXT_BYTES].decode(errors="ignore")
            status = (
                ("grpc-status", str(self._code.value[0])),
                ("grpc-message", quote(text, _UNESCAPED).strip()),
            )
            block = header_block([*status, *self._trailers])
        block = block if self._opened else self._heading.opening + block
        self._sender.write(last + self._sender.headers(self._stream, block, frames.END_STREAM))
        if not self._ended:  # so that its client sends no more
            self._sender.reset(self._stream, Code.NO_ERROR)
        self._release()

    def _release(self) -> None:
        self.is_open, self._unacknowledged = False, 0
        if self.reader.held:
            self.reader.clear()
        if self._weight:
            self._budget.left += self._weight
        if self._timer is not None:
            self._timer.cancel()
        if self._task is not None:
            self._task.cancel()
            self._task = None  # or one that never started would form a cycle with this
        if self._arrival or self._widening:  # a handler may read or write in a task of its own
            _wake(self._arrival)
            _wake(self._widening)
        self._sender.forget(self._stream)


def _wake(waiting: asyncio.Future[None] | None) -> None:
    if waiting is not None and not waiting.done():
        waiting.set_result(None)
