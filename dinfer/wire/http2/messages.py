"""gRPC's messages, gathered from the bytes of a stream."""

import struct
import zlib
from collections import deque

import numpy as np

from dinfer.errors import Error, LimitError, UnimplementedError

PREFIX = struct.Struct(">BI")
"""Whether it is compressed, and its length."""

ENCODINGS = {"deflate": zlib.MAX_WBITS, "gzip": zlib.MAX_WBITS | 16}

Message = bytes | memoryview

_NOTHING = memoryview(b"")


class MessageReader:
    __slots__ = ("_buffer", "_compressed", "_limit", "_prefix", "room", "whole")

    def __init__(self, limit: int) -> None:
        self.whole: deque[tuple[Message, bool]] = deque()
        """Each with whether it is compressed."""
        self.room = _NOTHING
        """What is still to be filled of the message under way."""
        self._limit, self._prefix = limit, b""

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
            self._prefix, data = self._prefix + data[:lacking], data[lacking:]
            if len(self._prefix) < PREFIX.size:
                return
            (flag, length), self._prefix = PREFIX.unpack(self._prefix), b""
            if flag > 1:
                raise Error("The stream does not hold gRPC messages.")
            _check_size(length, self._limit)
            if length <= len(data):
                self.whole.append((bytes(data[:length]), bool(flag)))
                data = data[length:]
            else:  # left untouched, this takes memory only as the bytes come
                self._buffer = self.room = np.empty(length, np.uint8).data
                self._compressed = bool(flag)

    def filled(self, size: int) -> None:
        """That much has been written to `room`."""
        self.room = self.room[size:]
        if not self.room:
            self.whole.append((self._buffer.toreadonly(), self._compressed))
            self._buffer = self.room = _NOTHING


def decompress(message: Message, encoding: str, limit: int) -> bytes:
    if encoding not in ENCODINGS:
        raise UnimplementedError(
            f"A message may be compressed by gzip or deflate, but not {encoding[:40]!r}."
        )
    engine = zlib.decompressobj(ENCODINGS[encoding])
    try:
        plain = engine.decompress(message, limit + 1)
    except zlib.error:
        plain = b""
    _check_size(len(plain), limit)
    if not engine.eof:
        raise Error("A compressed message is damaged.")
    return plain


def _check_size(length: int, limit: int) -> None:
    if length > limit:  # in gRPC's words, which clients look for
        raise LimitError(f"Received message larger than max ({length} vs. {limit})")
