"""Moves an engine's weights to huge pages, since every run reads them all and would often miss the TLB."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path

from dinfer.ir.graph import Graph
from dinfer_workers.backends.shedding import weight_bytes

SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")

_LEAST_WEIGHT_BYTES = 16 << 20  # smaller models gain nothing
_MADV_COLLAPSE = 25  # since Linux 6.1
_libc = ctypes.CDLL(None)


def collapse_after_loading(graph: Graph) -> None:
    """In the background, since it copies every page."""
    if weight_bytes(graph) >= _LEAST_WEIGHT_BYTES:
        threading.Thread(target=collapse, name="dinfer-huge-pages", daemon=True).start()


def collapse() -> None:
    """Only ranges that are wholly resident, so the process does not grow. The kernel may refuse any."""
    with contextlib.suppress(OSError):  # not Linux
        if "[never]" in (SETTINGS / "enabled").read_text():  # which this advice would override
            return
        size = int((SETTINGS / "hpage_pmd_size").read_text())
        length, resident = ctypes.c_size_t(size), ctypes.create_string_buffer(size // mmap.PAGESIZE)
        for start in map(ctypes.c_void_p, _heap_ranges(size)):
            if _libc.mincore(start, length, resident) == 0 and 0 not in resident.raw:
                _libc.madvise(start, length, _MADV_COLLAPSE)


def _heap_ranges(size: int) -> Iterator[int]:
    """Where each aligned range of this size begins, in the private memory that no file backs."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in span.split(b"-"))
            yield from range(start + -start % size, end - size + 1, size)
