"""gRPC's messages, gathered from the bytes of a stream."""

import asyncio
import struct
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dinfer.errors import Error, LimitError, UnimplementedError
from dinfer.wire.http2.budget import Budget

PREFIX = struct.Struct(">BI")
"""Whether it is compressed, and its length."""

ENCODINGS = {"deflate": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS | 16}

Message = bytes | memoryview

_NOTHING = memoryview(b"")
_KEEPING_BYTES = 128  # what even an empty message takes, in a queue
# Few, since each may swell a small message to the limit, and apart, so that no other work queues behind them.
_INFLATERS = ThreadPoolExecutor(4, "dinfer-inflate")


class MessageReader:
    __slots__ = ("_budget", "_buffer", "_compressed", "_limit", "_prefix", "held", "room", "whole")

    def __init__(self, limit: int, budget: Budget) -> None:
        self.whole: deque[tuple[Message, bool]] = deque()
        """Each with whether it is compressed."""
        self.room = _NOTHING
        """What is still to be filled of the message under way."""
        self.held = 0
        """How much of the budget they all take."""
        self._limit, self._prefix, self._budget = limit, b"", budget

    @property
    def is_partway(self) -> bool:
        return bool(self._prefix or self.room)

    def feed(self, data: memoryview) -> None:
        while data:
            if self.room:
                size = min(len(data), len(self.room))
                self.room[:size], data = data[:size], data[size:]
                self.filled(size)
                continue
            lacking = PREFIX.size - len(self._prefix)
            if len(data) < lacking:
                self._prefix += data
                return
            flag, length = PREFIX.unpack_from(self._prefix + data[:lacking] if self._prefix else data)
            self._prefix, data = b"", data[lacking:]
            if flag > 1:
                raise Error("The stream does not hold gRPC messages.")
            _check_size(length, self._limit)
            self._budget.take(cost := length + _KEEPING_BYTES)
            self.held += cost
            if length <= len(data):
                self.whole.append((data[:length].tobytes(), flag == 1))
                data = data[length:]
            else:
                self._buffer = self.room = np.empty(length, np.uint8).data
                self._compressed = flag == 1

    def filled(self, size: int) -> None:
        """That much has been written to `room`."""
        self.room = self.room[size:]
        if not self.room:
            self.whole.append((self._buffer.toreadonly(), self._compressed))
            self._buffer = self.room = _NOTHING

    def take(self) -> Message:
        """The first of the whole ones."""
        message = self.whole.popleft()[0]
        self.held -= (cost := len(message) + _KEEPING_BYTES)
        self._budget.left += cost
        return message

    async def take_compressed(self, encoding: str) -> bytes:
        """It stays within the budget while it waits for a thread."""
        if encoding in ("", "identity"):
            raise Error("A message is compressed, but its call has no grpc-encoding.")
        if encoding not in ENCODINGS:
            raise UnimplementedError(
                f"A message may be compressed by gzip or deflate, but not {encoding[:40]!r}."
            )
        plain = await asyncio.get_running_loop().run_in_executor(
            _INFLATERS, _inflate, self.whole[0][0], ENCODINGS[encoding], self._limit
        )
        if self.whole:  # unless its call has ended meanwhile
            self.take()
        if isinstance(plain, int):
            _check_size(plain, self._limit)
            raise Error("A compressed message is damaged.")
        return plain

    def clear(self) -> None:
        self.whole.clear()
        self._buffer = self.room = _NOTHING
        self._budget.left, self.held = self._budget.left + self.held, 0


def _inflate(message: Message, format_bits: int, limit: int) -> bytes | int:
    """Or only how far it got. An exception's traceback would keep all those bytes."""
    engine = zlib.decompressobj(format_bits)
    try:
        plain = engine.decompress(message, limit + 1)
    except zlib.error:
        return 0
    return plain if engine.eof and not engine.unused_data and len(plain) <= limit else len(plain)


def _check_size(length: int, limit: int) -> None:
    if length > limit:  # in gRPC's words, which clients look for
        raise LimitError(f"Received message larger than max ({length} vs. {limit})")
