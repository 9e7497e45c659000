"""Shared memory between processes that see the same /dev/shm.

Each process owns a folder there, locked while it lives, with one file per pooled segment. A segment's
first word is the number of its lease. The reader clears it when it is done, so no message is needed.
"""

import contextlib
import fcntl
import itertools
import mmap
import os
import re
import shutil
import struct
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT_VARIABLE = "DINFER_SHARED_MEMORY"
MAX_SEGMENTS = 256  # each holds a file descriptor, in its owner and in its readers
IDLE_SECONDS = 30.0

_PREFIX = "dinfer-"
_HEADER_BYTES = 64  # which keeps the data aligned for any engine
_LEASE = struct.Struct("<Q")
_FREE, _RETIRED = 0, 2**64 - 1
_LARGE_STEP = 4 << 20


def _root() -> Path | None:
    root = os.environ.get(ROOT_VARIABLE, "/dev/shm")
    return Path(root) if root else None


def folder_of(owner: str) -> Path | None:
    root = _root()
    return root / f"{_PREFIX}{owner}" if root and re.fullmatch(r"[0-9a-f]+", owner) else None


def is_shared_with(owner: str) -> bool:
    """Host names prove nothing: two pods on one node each have their own /dev/shm."""
    folder = folder_of(owner)
    try:
        return folder is not None and folder.stat().st_uid == os.geteuid()
    except OSError:
        return False


def remove_abandoned() -> None:
    """Removes the folders of processes that were killed."""
    root = _root()
    for folder in root.glob(f"{_PREFIX}*") if root else ():
        if folder != folder_of(folder.name.removeprefix(_PREFIX)):
            continue
        with contextlib.suppress(OSError):  # locked, gone already, or another user's
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)


def _lease_of(memory: mmap.mmap) -> int:
    lease: int = _LEASE.unpack_from(memory)[0]
    return lease


@dataclass(eq=False, slots=True)
class _Segment:
    number: int
    memory: mmap.mmap
    reader: str = ""
    leased_at: float = 0.0


class SegmentPool:
    """The segments that this process writes. Reusing them avoids a page fault for every 4 KiB sent."""

    def __init__(self, owner: str) -> None:
        self._lock = threading.Lock()
        self._by_size: dict[int, list[_Segment]] = {}
        self._numbers = itertools.count(1)
        self._folder = folder_of(owner)
        self._folder_lock = -1
        if self._folder is None:
            return
        remove_abandoned()
        draft = self._folder.with_name(f".{self._folder.name}")  # locked before a sweep can see it
        try:
            draft.mkdir(mode=0o700)
            self._folder_lock = os.open(draft, os.O_RDONLY)
            fcntl.flock(self._folder_lock, fcntl.LOCK_EX)
            draft.rename(self._folder)
        except OSError:
            self._folder = None

    def write(self, data: memoryview, lease: int, reader: str) -> int | None:
        """Copies `data` into a segment and gives its number, or None if there is no room."""
        needed = _HEADER_BYTES + len(data)
        size = 1 << (needed - 1).bit_length() if needed <= _LARGE_STEP else needed + -needed % _LARGE_STEP
        with self._lock:
            segments = self._by_size.setdefault(size, [])
            segment = next((s for s in segments if _lease_of(s.memory) == _FREE), None) or self._create(size)
            if segment is None:
                return None
            _LEASE.pack_into(segment.memory, 0, lease)
            segment.reader, segment.leased_at = reader, time.monotonic()
        if needed <= _LARGE_STEP:
            segment.memory[_HEADER_BYTES:needed] = data
        else:  # NumPy's copy lets go of the GIL
            np.frombuffer(segment.memory, np.uint8, len(data), _HEADER_BYTES)[:] = np.frombuffer(
                data, np.uint8
            )
        return segment.number

    def leased(self) -> int:
        with self._lock:
            return sum(_lease_of(s.memory) != _FREE for segments in self._by_size.values() for s in segments)

    def retire(self, lease_seconds: float, lost_reader: str | None = None) -> None:
        """Drops segments that are idle, or leased for too long or to a reader that is gone.

        An unreleased segment is never reused, so a reader that is merely slow keeps its data.
        """
        now = time.monotonic()
        with self._lock:
            for segments in self._by_size.values():
                for segment in list(segments):
                    free = _lease_of(segment.memory) == _FREE
                    overdue = now - segment.leased_at > (IDLE_SECONDS if free else lease_seconds)
                    if overdue or (segment.reader == lost_reader and not free):
                        segments.remove(segment)
                        _LEASE.pack_into(segment.memory, 0, _RETIRED)
                        if self._folder:
                            (self._folder / str(segment.number)).unlink(missing_ok=True)

    def close(self) -> None:
        with self._lock:
            folder, self._folder = self._folder, None
            self._by_size.clear()
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(self._folder_lock)

    def _create(self, size: int) -> _Segment | None:
        if self._folder is None or sum(map(len, self._by_size.values())) >= MAX_SEGMENTS:
            return None
        number = next(self._numbers)
        path = self._folder / str(number)
        try:
            with path.open("x+b") as file:
                # A full tmpfs then fails here, and not as a SIGBUS in the middle of a write.
                os.posix_fallocate(file.fileno(), 0, size)
                segment = _Segment(number, mmap.mmap(file.fileno(), size))
        except OSError:
            path.unlink(missing_ok=True)
            return None
        self._by_size[size].append(segment)
        return segment


class SegmentReader:
    """Other processes' segments, mapped once each."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, int], mmap.mmap] = {}
        self._leases: dict[int, tuple[object, mmap.mmap, int]] = {}

    def read(self, owner: str, number: int, lease: int, length: int) -> memoryview:
        """The bytes, in place and read-only. The lease ends when the last array over them is gone.

        Raises LookupError for a stale handle, and ValueError for one that is longer than its segment.
        """
        memory = self._mapped.get((owner, number)) or self._map(owner, number)
        if lease in (_FREE, _RETIRED) or _lease_of(memory) != lease:
            raise LookupError("its lease has ended")
        if _HEADER_BYTES + length > len(memory):
            _release(memory, lease)
            raise ValueError(f"it claims {length} bytes, more than its segment has")
        data = np.frombuffer(memory, np.uint8, length, _HEADER_BYTES)
        reference = weakref.ref(data, self._end_lease)
        self._leases[id(reference)] = reference, memory, lease
        return data.data.toreadonly()

    def _end_lease(self, reference: object) -> None:
        _release(*self._leases.pop(id(reference))[1:])

    def unmap_retired(self, lost_owner: str | None = None) -> None:
        for key, memory in list(self._mapped.items()):
            if key[0] == lost_owner or _lease_of(memory) == _RETIRED:
                self._mapped.pop(key, None)

    def _map(self, owner: str, number: int) -> mmap.mmap:
        folder = folder_of(owner)
        if folder is None:
            raise LookupError("its owner is unknown")
        try:
            with (folder / str(number)).open("r+b") as file:
                memory = self._mapped[owner, number] = mmap.mmap(file.fileno(), 0)
        except OSError as error:
            raise LookupError(f"its segment cannot be opened: {error.strerror}") from None
        return memory


def _release(memory: mmap.mmap, lease: int) -> None:
    if _lease_of(memory) == lease:
        _LEASE.pack_into(memory, 0, _FREE)
