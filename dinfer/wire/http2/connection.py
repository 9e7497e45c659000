"""The server's end of one HTTP/2 connection: it reads frames, and hands each to its stream."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from dinfer.wire.http2 import frames
from dinfer.wire.http2.call import STREAM_WINDOW, Call, Heading
from dinfer.wire.http2.frames import HEAD, SETTING, WORD, Code, Setting, Violation, check_length, frame
from dinfer.wire.http2.headers import MAX_HEADER_BYTES, Fields, HeaderReader
from dinfer.wire.http2.sender import Sender

MAX_STREAMS = 16384
MAX_FRAME_BYTES = 4 << 20
GREETING_SECONDS = 60.0

_WINDOW = 1 << 30  # of the connection. Each stream's own is what holds a client back.
_DIRECT_BYTES = 32 << 10  # from this much, the system writes a message's bytes where they are to stay
_MOST_GATHERED = 2 * MAX_HEADER_BYTES  # of a frame that is acted on only when it is whole
_LINGER_SECONDS = 1.0

_SETTINGS = {
    Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    Setting.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    Setting.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
    Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
_GREETING = frame(frames.SETTINGS, 0, 0, b"".join(SETTING.pack(*item) for item in _SETTINGS.items())) + frame(
    frames.WINDOW_UPDATE, 0, 0, WORD.pack(_WINDOW - frames.FIRST_WINDOW)
)
_NOT_HTTP2 = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port speaks gRPC, over HTTP/2.\n"


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, interpret: Callable[[Fields], Heading], scratch: memoryview, peers: set["Connection"]
    ) -> None:
        """It shares `scratch` with its `peers`, and is among those while it is open."""
        self.lost = asyncio.Event()
        self._headers, self._scratch, self._peers = HeaderReader(interpret), scratch, peers
        self._calls: dict[int, Call] = {}
        self._greeted = self._has_settings = self._going_away = self._closed = self._direct = False
        self._last_stream = self._unacknowledged = 0
        self._first_window = frames.FIRST_WINDOW
        self._rest = b""  # the start of a frame
        self._block: tuple[int, int, bytes] | None = None  # the stream, flags and start of some headers
        # Of the DATA frame under way:
        self._data_left = self._data_flags = 0
        self._data_call: Call | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport, self._sender = transport, Sender(transport, self._forget)
        self._peers.add(self)
        self._timer = asyncio.get_running_loop().call_later(GREETING_SECONDS, transport.abort)
        if own := transport.get_extra_info("socket"):
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def connection_lost(self, _error: Exception | None) -> None:
        self._timer.cancel()
        self._drop_calls()
        self._peers.discard(self)
        self.lost.set()

    def pause_writing(self) -> None:
        """A client that reads no answers, be they only to its pings, is not read either."""
        self._sender.paused = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._sender.paused = False
        self._sender.room_changed()
        self._transport.resume_reading()

    def go_away(self) -> None:
        """It takes no more calls, and closes when those under way have ended."""
        if self._greeted and not self._going_away:
            self._say_goodbye(Code.NO_ERROR, "")
        self._going_away = True
        if not self._calls:
            self._close()

    def abort(self) -> None:
        self._transport.abort()

    def get_buffer(self, _hint: int) -> memoryview:
        call = self._data_call if self._data_left >= _DIRECT_BYTES else None
        self._direct = call is not None and call.is_open and len(call.reader.room) >= _DIRECT_BYTES
        return call.reader.room[: self._data_left] if call and self._direct else self._scratch

    def buffer_updated(self, size: int) -> None:
        if self._closed:
            return
        try:
            if self._direct and self._data_call:
                self._data_call.reader.filled(size)
                self._advance(size)
            else:
                self._read(
                    memoryview(self._rest + self._scratch[:size]) if self._rest else self._scratch[:size]
                )
        except Violation as violation:
            self._say_goodbye(violation.code, str(violation))
            self._close()

    def _read(self, data: memoryview) -> None:
        at, end = 0 if self._greeted else self._read_preface(data), len(data)
        while self._greeted and at < end and not self._closed:
            if self._data_left:
                size = min(self._data_left, end - at)
                if self._data_call:
                    self._data_call.feed(data[at : at + size])
                at += size
                self._advance(size)
                continue
            if end - at < HEAD.size:
                break
            word, flags, stream = HEAD.unpack_from(data, at)
            length, kind, start = word >> 8, word & 0xFF, at + HEAD.size
            self._check_order(kind, stream := stream & frames.LARGEST_WINDOW)
            if kind == frames.DATA and not flags & frames.PADDED:
                self._begin_data(stream, flags, length, length)
                at = start
            elif length > _MOST_GATHERED:
                raise Violation(f"a frame of {length} bytes is too long", Code.FRAME_SIZE_ERROR)
            elif start + length > end:
                break
            else:
                at = start + length
                self._act(kind, flags, stream, data[start:at])
        self._rest = bytes(data[at:]) if at < end else b""

    def _read_preface(self, data: memoryview) -> int:
        start = bytes(data[: len(frames.PREFACE)])
        if not frames.PREFACE.startswith(start):
            self._transport.write(_NOT_HTTP2)
            self._close()
        elif start == frames.PREFACE:
            self._greeted = True
            self._timer.cancel()
            self._sender.write(_GREETING)
            return len(start)
        return 0

    def _check_order(self, kind: int, stream: int) -> None:
        if not self._has_settings and kind != frames.SETTINGS:
            raise Violation("a connection begins with its settings")
        if (self._block or kind == frames.CONTINUATION) and not (
            self._block and kind == frames.CONTINUATION and stream == self._block[0]
        ):
            raise Violation("headers are interrupted, or continued without a start")

    def _act(self, kind: int, flags: int, stream: int, payload: memoryview) -> None:
        if kind == frames.HEADERS:
            block = frames.unpadded(payload, flags)[5 if flags & frames.HAS_PRIORITY else 0 :]
            self._gather_headers(stream, flags, bytes(block), flags)
        elif kind == frames.WINDOW_UPDATE:
            check_length(payload, WORD.size)
            self._widen(stream, WORD.unpack(payload)[0] & frames.LARGEST_WINDOW)
        elif kind == frames.RST_STREAM:
            check_length(payload, WORD.size)
            if call := self._call_of(stream):
                call.drop()
        elif kind == frames.CONTINUATION and self._block:
            self._gather_headers(stream, self._block[1], self._block[2] + payload, flags)
        elif kind == frames.DATA:
            content = frames.unpadded(payload, flags)
            self._begin_data(stream, flags, len(payload), len(content))
            if content:
                if self._data_call:
                    self._data_call.feed(content)
                self._advance(len(content))
        elif kind == frames.PUSH_PROMISE or (
            stream and kind in (frames.SETTINGS, frames.PING, frames.GOAWAY)
        ):
            raise Violation(f"a frame of type {kind} is out of place")
        elif kind == frames.SETTINGS and not flags & frames.ACK:
            self._take_settings(payload)
        elif kind == frames.PING:
            check_length(payload, 8)
            if not flags & frames.ACK:
                self._sender.write(frame(frames.PING, frames.ACK, 0, bytes(payload)))

    def _call_of(self, stream: int) -> Call | None:
        """None if it has ended, which its client may not know yet."""
        if not stream & 1 or stream > self._last_stream:
            raise Violation(f"stream {stream} was never opened")
        return self._calls.get(stream)

    def _gather_headers(self, stream: int, first_flags: int, block: bytes, flags: int) -> None:
        if len(block) > _MOST_GATHERED:
            raise Violation(f"headers take over {MAX_HEADER_BYTES} bytes", Code.ENHANCE_YOUR_CALM)
        self._block = None if flags & frames.END_HEADERS else (stream, first_flags, block)
        if self._block:
            return
        heading = self._headers.read(block)  # in any case, to keep the table in step
        if stream <= self._last_stream or not stream & 1:
            call = self._call_of(stream)
            if call and not first_flags & frames.END_STREAM:
                raise Violation("trailers do not end their stream")
        elif self._going_away or len(self._calls) >= MAX_STREAMS:
            self._last_stream, call = stream, None
            self._sender.reset(stream, Code.REFUSED_STREAM)
        else:
            self._last_stream = stream
            call = self._calls[stream] = Call(self._sender, stream, self._first_window, heading)
            call.begin()
        if call and first_flags & frames.END_STREAM:
            call.received(ended=True)

    def _begin_data(self, stream: int, flags: int, length: int, content: int) -> None:
        if length > MAX_FRAME_BYTES:
            raise Violation(f"a frame of {length} bytes is too long", Code.FRAME_SIZE_ERROR)
        self._data_call, self._data_left, self._data_flags = self._call_of(stream), content, flags
        if self._data_call:
            self._data_call.charge(length)
        self._unacknowledged += length
        if self._unacknowledged > _WINDOW // 2:
            self._sender.widen(0, self._unacknowledged)
            self._unacknowledged = 0
        if not content:
            self._advance(0)

    def _advance(self, size: int) -> None:
        self._data_left -= size
        if call := self._data_call:
            if not self._data_left:
                self._data_call = None
            call.received(ended=not self._data_left and bool(self._data_flags & frames.END_STREAM))

    def _widen(self, stream: int, increment: int) -> None:
        owner = self._call_of(stream) if stream else self._sender
        if not increment:
            raise Violation("a window is widened by nothing")
        if owner is not None:
            owner.window += increment
            _check_window(owner.window)
            self._sender.room_changed()

    def _take_settings(self, payload: memoryview) -> None:
        check_length(payload, len(payload) - len(payload) % SETTING.size)
        settings = dict(SETTING.iter_unpack(payload))
        limit = settings.get(Setting.MAX_FRAME_SIZE, self._sender.frame_limit)
        if (
            not frames.FIRST_FRAME_LIMIT <= limit <= frames.LARGEST_FRAME
            or settings.get(Setting.ENABLE_PUSH, 0) > 1
        ):
            raise Violation("a setting is out of range")
        _check_window(window := settings.get(Setting.INITIAL_WINDOW_SIZE, self._first_window))
        for call in self._calls.values() if window != self._first_window else ():
            call.window += window - self._first_window
        self._first_window, self._sender.frame_limit, self._has_settings = window, limit, True
        self._sender.table_resized |= Setting.HEADER_TABLE_SIZE in settings
        self._sender.write(frame(frames.SETTINGS, frames.ACK, 0))
        self._sender.room_changed()

    def _forget(self, stream: int) -> None:
        del self._calls[stream]
        if self._going_away and not self._calls:
            self._close()

    def _say_goodbye(self, code: Code, reason: str) -> None:
        self._sender.write(
            frame(frames.GOAWAY, 0, 0, WORD.pack(self._last_stream) + WORD.pack(code) + reason.encode())
        )

    def _drop_calls(self) -> None:
        self._closed = self._sender.closed = True
        self._data_call = None
        for call in list(self._calls.values()):
            call.drop()

    def _close(self) -> None:
        """Not at once: with bytes unread the system would reset it, and the last answer be lost."""
        if self._closed:
            return
        self._drop_calls()
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()


def _check_window(size: int) -> None:
    if size > frames.LARGEST_WINDOW:
        raise Violation("a window is too wide", Code.FLOW_CONTROL_ERROR)
