"""The life of one client's socket: when it is read, when it is given up, and how it is closed."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from dinfer.wire.http2.sender import Sender

STALL_SECONDS = 60.0
"""Whatever has not moved between two looks, this far apart, is given up."""
TURN = 32 << 10
"""The effort, counted as bytes of headers, after which the loop's other work gets its turn."""
LINGER_SECONDS = 1.0

_MOST_BACKLOG = 4096


class Link(asyncio.BufferedProtocol, ABC):
    def __init__(self) -> None:
        self.lost = asyncio.Event()
        self._closed = self._choked = False
        self._effort = self._drains = 0
        self._progress: tuple[int, int] | None = None
        self._lingering: asyncio.TimerHandle | None = None

    @abstractmethod
    def _read_rest(self) -> None:
        """Goes on from where its last turn ended."""

    @abstractmethod
    def _end_stalled(self) -> None: ...

    @abstractmethod
    def _drop_calls(self) -> None: ...

    @abstractmethod
    def _forget(self, stream: int) -> None: ...

    def connection_made(self, transport: Any) -> None:
        self._transport, self._sender = transport, Sender(transport, self._forget)
        self._loop = self._sender.loop
        self._watching = self._loop.call_later(STALL_SECONDS, self._watch)

    def eof_received(self) -> None:
        self._end()  # `connection_lost` waits until all that was written has gone

    def connection_lost(self, _error: Exception | None) -> None:
        self._end()
        self._watching.cancel()
        if self._lingering:
            self._lingering.cancel()
        self.lost.set()

    def pause_writing(self) -> None:
        """Reading goes on, since a client may well finish its writing before it reads."""
        self._sender.paused = True

    def resume_writing(self) -> None:
        self._sender.paused, self._sender.backlog = False, 0
        self._sender.room_changed()
        self._drains += 1
        if self._choked:
            self._choked = False
            self._loop.call_soon(self._take_turn)

    def abort(self) -> None:
        self._end()
        self._transport.abort()

    def _give_way(self) -> None:
        self._transport.pause_reading()
        self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        if self._sender.backlog > _MOST_BACKLOG:  # it asks for replies, as pings do, and takes none
            self._choked = True
            return
        self._effort = 0
        if not self._closed:
            self._read_rest()
        if self._effort < TURN and not self._transport.is_closing():
            self._transport.resume_reading()

    def _watch(self) -> None:
        self._watching = self._loop.call_later(STALL_SECONDS, self._watch)
        before, waits = self._progress, self._sender.paused or self._closed
        self._progress = (self._drains, self._transport.get_write_buffer_size()) if waits else None
        if waits and self._progress == before:
            self.abort()
        else:
            self._end_stalled()

    def _end(self) -> None:
        self._closed = self._sender.closed = True
        self._drop_calls()
        self._sender.room_changed()

    def _close(self) -> None:
        """Not at once: with bytes unread the system would reset it, and the last answer be lost."""
        if self._closed:
            return
        self._end()
        self._lingering = self._loop.call_later(LINGER_SECONDS, self._linger)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def _linger(self) -> None:
        if self._transport.get_write_buffer_size():
            self._lingering = self._loop.call_later(LINGER_SECONDS, self._linger)
        else:
            self._transport.close()
