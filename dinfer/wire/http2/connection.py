"""The server's end of one HTTP/2 connection: it reads frames, and hands each to its stream."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dinfer.wire.http2 import frames
from dinfer.wire.http2.budget import Budget
from dinfer.wire.http2.call import STREAM_WINDOW, Call
from dinfer.wire.http2.frames import HEAD, SETTING, WORD, Code, Setting, Violation, check_length, frame
from dinfer.wire.http2.headers import MAX_HEADER_BYTES, MOST_DECODED_BYTES, Fields, HeaderReader
from dinfer.wire.http2.link import LINGER_SECONDS, TURN, Link
from dinfer.wire.http2.routing import Heading

MAX_STREAMS = 16384
MAX_FRAME_BYTES = 4 << 20

_WINDOW = 1 << 30  # of the connection. Each stream's own is what holds a client back.
_DIRECT_BYTES = 32 << 10  # from this much, the system writes a message's bytes where they are to stay
_MOST_GATHERED = MOST_DECODED_BYTES  # of a frame that is acted on only when it is whole
_MOST_CONTINUATIONS = 64
_HEAD_BYTES = HEAD.size
_FRAME_EFFORT = 32
_LAST_PING = b"stopping"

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


@dataclass
class Port:
    """What a server's connections share."""

    interpret: Callable[[Fields], Heading | None]
    scratch: memoryview
    connections: set["Connection"] = field(default_factory=set)
    is_open: bool = True


class Connection(Link):
    def __init__(self, port: Port, budget: Budget) -> None:
        super().__init__()
        self._port, self._scratch, self._budget = port, port.scratch, budget
        self._headers = HeaderReader(port.interpret)
        self._calls: dict[int, Call] = {}
        self._greeted = self._has_settings = self._going_away = self._direct = False
        self._last_stream = self._last_taken = self._unacknowledged = self._continuations = 0
        self._first_window = frames.FIRST_WINDOW
        self._rest = b""  # the start of a frame, or what its last turn left
        self._block: tuple[int, int, bytes] | None = None  # the stream, flags and start of some headers
        # Of the DATA frame under way. Bytes that are for no call are passed over.
        self._data_left = self._data_flags = self._padding = 0
        self._data_call: Call | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._port.connections.add(self)
        if not self._port.is_open:  # its TLS handshake outlasted the server
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._port.connections.discard(self)
        super().connection_lost(error)

    def go_away(self) -> None:
        """It takes the calls that its client makes before hearing this, and closes when all have ended."""
        if not self._greeted:
            self.abort()
            return
        self._say_goodbye(frames.LAST_STREAM, Code.NO_ERROR)
        self._sender.write(frame(frames.PING, 0, 0, _LAST_PING))
        self._loop.call_later(LINGER_SECONDS, self._take_no_more)

    def get_buffer(self, _hint: int) -> memoryview:
        call = self._data_call if self._data_left >= _DIRECT_BYTES else None
        self._direct = call is not None and call.is_open and len(call.reader.room) >= _DIRECT_BYTES
        return call.reader.room[: self._data_left] if call and self._direct else self._scratch

    def buffer_updated(self, size: int) -> None:
        if self._closed:
            return
        if self._direct and self._data_call:
            self._data_call.reader.filled(size)
            self._advance(size)
            return
        self._read(memoryview(self._rest + self._scratch[:size]) if self._rest else self._scratch[:size])
        # After a read that it does not fill, the loop goes on to other work by itself.
        if size < len(self._scratch) and self._effort < TURN and not self._sender.paused:
            self._effort = 0

    def _read_rest(self) -> None:
        self._read(memoryview(self._rest))

    def _read(self, data: memoryview) -> None:
        try:
            at, end = 0 if self._greeted else self._read_preface(data), len(data)
            while self._greeted and at < end and self._effort < TURN and not self._closed:
                if self._data_left:
                    size = min(self._data_left, end - at)
                    if self._data_call:
                        self._data_call.feed(data[at : at + size])
                    self._advance(size)
                elif not (size := self._read_frame(data, at, end)):
                    break
                at += size
        except Violation as violation:
            self._say_goodbye(self._last_taken, violation.code, str(violation))
            self._close()
            return
        self._rest = bytes(data[at:]) if at < end else b""
        if self._effort >= TURN:
            self._give_way()

    def _read_frame(self, data: memoryview, at: int, end: int) -> int:
        """Gives how many bytes it took, which is none if it needs more."""
        if (start := at + _HEAD_BYTES) > end:
            return 0
        word, flags, stream = HEAD.unpack_from(data, at)
        length, kind, stream = word >> 8, word & 0xFF, stream & frames.LAST_STREAM
        if self._block or kind == frames.CONTINUATION or not self._has_settings:
            self._check_order(kind, stream)
        if length > (_MOST_GATHERED if frames.DATA < kind <= frames.CONTINUATION else MAX_FRAME_BYTES):
            raise Violation(f"a frame of {length} bytes is too long", Code.FRAME_SIZE_ERROR)
        taken = 0  # of its payload
        if kind == frames.DATA:
            if flags & frames.PADDED:
                if length and start == end:
                    return 0
                self._padding, taken = frames.padding_of(data[start:], length), 1
            self._begin_data(stream, flags, length, length - taken - self._padding)
        elif kind > frames.CONTINUATION:  # an extension's
            self._data_left = length
        elif start + length > end:
            return 0
        else:
            self._act(kind, flags, stream, data[start : start + length])
            taken = length
        self._effort += _FRAME_EFFORT + taken
        return _HEAD_BYTES + taken

    def _read_preface(self, data: memoryview) -> int:
        start = bytes(data[: len(frames.PREFACE)])
        if not frames.PREFACE.startswith(start):
            self._sender.write(_NOT_HTTP2)
            self._close()
        elif start == frames.PREFACE:
            self._greeted = True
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
            self._gather_headers(stream, flags, frames.fragment_of(payload, flags), flags)
        elif kind == frames.WINDOW_UPDATE:
            check_length(payload, WORD.size)
            self._widen(stream, WORD.unpack(payload)[0] & frames.LARGEST_WINDOW)
        elif kind == frames.RST_STREAM:
            check_length(payload, WORD.size)
            if call := self._call_of(stream):
                call.drop()
        elif kind == frames.CONTINUATION and self._block:
            self._continuations += 1
            self._gather_headers(stream, self._block[1], self._block[2] + payload, flags)
        elif kind == frames.PUSH_PROMISE or bool(stream) != (kind == frames.PRIORITY):
            raise Violation(f"a frame of type {kind} is out of place")
        elif kind == frames.PING:
            check_length(payload, frames.PING_BYTES)
            if not flags & frames.ACK:
                self._sender.write(frame(frames.PING, frames.ACK, 0, bytes(payload)))
            elif payload == _LAST_PING and not self._port.is_open:
                self._take_no_more()
        elif kind == frames.SETTINGS:
            if flags & frames.ACK:
                check_length(payload, 0)
            else:
                self._take_settings(frames.settings_of(payload))
        elif kind == frames.PRIORITY:
            check_length(payload, frames.PRIORITY_BYTES)
        else:  # GOAWAY, after which the client finishes its calls and closes
            check_length(payload[: 2 * WORD.size], 2 * WORD.size)

    def _call_of(self, stream: int) -> Call | None:
        """None if it has ended, which its client may not know yet."""
        if not stream & 1 or stream > self._last_stream:
            raise Violation(f"stream {stream} was never opened")
        return self._calls.get(stream)

    def _gather_headers(self, stream: int, first_flags: int, block: bytes, flags: int) -> None:
        if len(block) > _MOST_GATHERED or self._continuations > _MOST_CONTINUATIONS:
            raise Violation("headers are too long, or in too many pieces", Code.ENHANCE_YOUR_CALM)
        if not flags & frames.END_HEADERS:
            self._block = stream, first_flags, block
            return
        self._block, self._continuations = None, 0
        heading = self._headers.read(block)  # in any case, to keep the table in step
        if stream > self._last_stream and stream & 1:
            call = self._open(stream, heading)
        elif not first_flags & frames.END_STREAM:
            raise Violation(f"stream {stream} cannot be opened, and trailers would end it")
        elif call := self._call_of(stream):
            call.charge(0)
        if call and first_flags & frames.END_STREAM:
            call.received(ended=True)

    def _open(self, stream: int, heading: Heading | None) -> Call | None:
        self._last_stream = stream
        if heading is None or self._going_away or len(self._calls) >= MAX_STREAMS:
            self._sender.reset(stream, Code.REFUSED_STREAM if heading else Code.PROTOCOL_ERROR)
            return None
        self._last_taken = stream
        call = self._calls[stream] = Call(self._sender, self._budget, stream, self._first_window, heading)
        call.begin()
        if heading.handler.request_streaming:  # as a refusal is, which so comes before any message is read
            self._effort = TURN
        return call

    def _begin_data(self, stream: int, flags: int, length: int, content: int) -> None:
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
        call, ended = self._data_call, False
        self._data_left -= size
        if not self._data_left:
            ended = bool(self._data_flags & frames.END_STREAM)
            self._data_call, self._data_left, self._padding = None, self._padding, 0
        if call:
            call.received(ended)

    def _widen(self, stream: int, increment: int) -> None:
        if not stream:
            if not increment:
                raise Violation("a window is widened by nothing")
            self._sender.window += increment
            frames.check_window(self._sender.window)
            self._sender.room_changed()
        elif call := self._call_of(stream):
            if not increment or call.window + increment > frames.LARGEST_WINDOW:
                call.reset(Code.FLOW_CONTROL_ERROR if increment else Code.PROTOCOL_ERROR)
            else:
                call.widen(increment)

    def _take_settings(self, settings: dict[int, int]) -> None:
        if change := settings.get(Setting.INITIAL_WINDOW_SIZE, self._first_window) - self._first_window:
            self._first_window += change
            self._effort += len(self._calls)
            for call in self._calls.values():
                call.widen(change)
                frames.check_window(call.window)
        self._has_settings = True
        self._sender.frame_limit = settings.get(Setting.MAX_FRAME_SIZE, self._sender.frame_limit)
        self._sender.table_resized |= Setting.HEADER_TABLE_SIZE in settings
        self._sender.write(frame(frames.SETTINGS, frames.ACK, 0))

    def _take_no_more(self) -> None:
        if not self._going_away:
            self._going_away = True
            self._say_goodbye(self._last_taken, Code.NO_ERROR)
            if not self._calls:
                self._close()

    def _forget(self, stream: int) -> None:
        del self._calls[stream]
        if self._going_away and not self._calls:
            self._close()

    def _say_goodbye(self, last_stream: int, code: Code, reason: str = "") -> None:
        self._sender.write(
            frame(frames.GOAWAY, 0, 0, WORD.pack(last_stream) + WORD.pack(code) + reason.encode())
        )

    def _end_stalled(self) -> None:
        if not self._has_settings:
            self.abort()
        for call in list(self._calls.values()):
            call.end_if_stalled()

    def _drop_calls(self) -> None:
        self._data_call, self._rest = None, b""
        for call in list(self._calls.values()):
            call.drop()
