"""A weight is a reference to bytes, which are read only when something needs them.

A mapped page counts as the process's memory from when it is read until it is released. Releasing one is
always safe: it stays in the system's cache, or in its file, and comes back if it is read again.
"""

import copy
import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import BinaryIO

from dinfer.ir.graph.scratch import scratch_file
from dinfer.ir.graph.tensor import Array

# Up to this size a constant travels inside its graph, since it may be a shape or a list of axes.
SMALL_WEIGHT_BYTES = 4096
# Of the weights that were read, and of those that were computed, a process holds about this much each.
RESIDENT_BYTES = 64 << 20

_PIECE_BYTES = 8 << 20
_HUGE_PAGE_BYTES = 2 << 20  # reading one byte may map this much around it
_SPILL_FILE_BYTES = 256 << 20  # a file for each weight would run out of descriptors
_ALIGNMENT = 64


class MappedFile:
    """One of dinfer's own temporary files, mapped read-only. A user's file is never mapped."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.size = os.fstat(file.fileno()).st_size
        self.bytes = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b"")
        self._start = 0

    def part(self, offset: int, size: int, name: str) -> "MappedFile":
        """It shares this one's mapping, and so takes no further descriptor."""
        part = copy.copy(self)
        part.name, part.size, part.bytes = name, size, self.bytes[offset : offset + size]
        part._start += offset
        return part

    def release(self, offset: int, length: int) -> None:
        offset += self._start
        start = offset - offset % _HUGE_PAGE_BYTES
        if isinstance(mapping := self.bytes.obj, mmap.mmap) and start < len(mapping):
            end = offset + length + -(offset + length) % _HUGE_PAGE_BYTES
            mapping.madvise(mmap.MADV_DONTNEED, start, min(end, len(mapping)) - start)


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant's bytes, encoded as its dialect encodes them."""

    source: MappedFile | bytes | None = field(repr=False)
    """None in a support query, which carries no large weights."""
    offset: int
    length: int

    @classmethod
    def of(cls, value: bytes | Array) -> "Weight":
        data = value if isinstance(value, bytes) else value.tobytes()
        return cls(data, 0, len(data))

    @classmethod
    def computed(cls, value: Array) -> "Weight":
        """For what is worked out from a model's weights, and may be as large. The excess goes to files."""
        return _computed.store(value.tobytes())

    @property
    def is_small(self) -> bool:
        return self.length <= SMALL_WEIGHT_BYTES

    def view(self) -> memoryview:
        """The bytes, without a copy. A weight that was left out of a support query reads as zeros.

        Earlier views are released as later ones are taken, so reading weights in turn takes little memory.
        """
        if self.source is None:
            return _zeros(self.length)
        if not isinstance(self.source, MappedFile):
            return memoryview(self.source)[self.offset : self.offset + self.length]
        if not self.is_small:
            _viewed.add(self.source, self.offset, self.length)
        return self.source.bytes[self.offset : self.offset + self.length]

    def pieces(self) -> Iterator[memoryview]:
        """The bytes in turn, for a weight that may be too large to hold."""
        for start in range(0, self.length, _PIECE_BYTES):
            piece = Weight(self.source, self.offset + start, min(_PIECE_BYTES, self.length - start))
            yield piece.view()
            piece.release()  # another thread's views may have released it before it was read

    def write_to(self, file: BinaryIO) -> None:
        """At the file's end. A weight that was left out becomes a hole, which takes no room."""
        if self.source is None:
            file.truncate(file.seek(self.length, os.SEEK_CUR))
        else:
            file.writelines(self.pieces())

    def release(self) -> None:
        if isinstance(self.source, MappedFile):
            self.source.release(self.offset, self.length)

    @cached_property
    def digest(self) -> str:
        """The content hash by which workers know this weight."""
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        return digest.hexdigest()


def _zeros(length: int) -> memoryview:
    """Pages that cannot be written are all the system's one page of zeros, and count against no limit."""
    return memoryview(mmap.mmap(-1, length, mmap.MAP_PRIVATE, mmap.PROT_READ) if length else b"")


class _Viewed:
    """The parts of files that were handed out lately."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parts: list[tuple[weakref.ref[MappedFile], int, int]] = []
        self._bytes = 0

    def add(self, file: MappedFile, offset: int, length: int) -> None:
        with self._lock:
            if self._bytes + length > RESIDENT_BYTES:
                for reference, *part in self._parts:
                    if earlier := reference():
                        earlier.release(*part)
                self._parts, self._bytes = [], 0
            self._parts.append((weakref.ref(file), offset, length))
            self._bytes += length


class _Computed:
    """Keeps weights in memory up to a total, and beyond it in files that go with their last weight."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector may end a weight while another is stored
        self._held = 0
        self._latest: tuple[weakref.ref[MappedFile], BinaryIO] | None = None

    def store(self, data: bytes) -> Weight:
        if len(data) <= SMALL_WEIGHT_BYTES:
            return Weight.of(data)
        with self._lock:
            if self._held + len(data) > RESIDENT_BYTES:
                return self._spill(data)
            self._count(len(data))
            weight = Weight.of(data)
            weakref.finalize(weight, self._count, -len(data))
            return weight

    def _count(self, change: int) -> None:
        with self._lock:
            self._held += change

    def _spill(self, data: bytes) -> Weight:
        content, file = self._room_for(len(data))
        offset = file.tell()
        file.write(data)
        file.seek(-len(data) % _ALIGNMENT, os.SEEK_CUR)
        file.flush()
        return Weight(content, offset, len(data))

    def _room_for(self, length: int) -> tuple[MappedFile, BinaryIO]:
        if self._latest and (content := self._latest[0]()):
            file = self._latest[1]
            if file.tell() + length <= content.size:
                return content, file
        size = max(length, _SPILL_FILE_BYTES)
        file = scratch_file(size)
        file.truncate(size)
        content = MappedFile(file, "computed weights")
        weakref.finalize(content, file.close)
        self._latest = weakref.ref(content), file
        return content, file


_viewed, _computed = _Viewed(), _Computed()
