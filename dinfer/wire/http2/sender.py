"""The way out of one connection, which its calls share."""

import asyncio
from collections.abc import Callable

from dinfer.wire.http2 import frames
from dinfer.wire.http2.frames import HEAD, WORD, Code, frame

_EMPTY_TABLE = b"\x20"  # HPACK's "my table's size is 0"


class Sender:
    def __init__(self, transport: asyncio.Transport, forget: Callable[[int], None]) -> None:
        self.loop = asyncio.get_running_loop()  # asked once, since asking is a system call
        self.forget = forget
        """It is given each stream that has ended."""
        self.window, self.frame_limit = frames.FIRST_WINDOW, frames.FIRST_FRAME_LIMIT
        self.paused = self.closed = False
        self.backlog = 0
        """How many writes there have been since it was paused. Messages wait, but other frames cannot."""
        self.table_resized = False
        """The peer has set the size of its table, and expects the next headers to answer that."""
        self._transport = transport
        self._waiting: asyncio.Event | None = None

    def write(self, data: bytes | memoryview) -> None:
        if not self.closed and not self._transport.is_closing():
            if self.paused:
                self.backlog += 1
            self._transport.write(data)

    def headers(self, stream: int, block: bytes, flags: int = 0) -> bytes:
        """The frame, which must be written before any other headers are."""
        if self.table_resized:
            self.table_resized, block = False, _EMPTY_TABLE + block
        return HEAD.pack(len(block) << 8 | frames.HEADERS, flags | frames.END_HEADERS, stream) + block

    def widen(self, stream: int, increment: int) -> None:
        self.write(frame(frames.WINDOW_UPDATE, 0, stream, WORD.pack(increment)))

    def reset(self, stream: int, code: Code) -> None:
        self.write(frame(frames.RST_STREAM, 0, stream, WORD.pack(code)))

    async def wait_for_room(self) -> None:
        """In the connection's window, or its socket."""
        self._waiting = self._waiting or asyncio.Event()
        await self._waiting.wait()

    def room_changed(self) -> None:
        if waiting := self._waiting:
            self._waiting = None
            waiting.set()
