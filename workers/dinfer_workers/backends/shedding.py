"""An engine that repacks mapped weights would hold them twice, so the mapped pages are released."""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from dinfer.ir.graph import Graph, MappedFile
from dinfer.ir.graph.weight import RESIDENT_BYTES

_PERIOD_SECONDS = 0.02
_libc = ctypes.CDLL(None)
_compilations = itertools.count()


def weight_bytes(graph: Graph) -> int:
    return sum(weight.length for weight in graph.weights())


def is_large(graph: Graph) -> bool:
    return weight_bytes(graph) > RESIDENT_BYTES


@contextlib.contextmanager
def shedding(graph: Graph) -> Iterator[None]:
    """Around a compilation. It keeps up only with an engine that lets other threads run meanwhile."""
    is_first = next(_compilations) == 0
    if not is_large(graph):
        yield
        return
    files = {weight.source for weight in graph.weights() if isinstance(weight.source, MappedFile)}
    done = threading.Event()

    def shed() -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(_PERIOD_SECONDS)
            for file in files:
                file.release(0, file.size)
            _return_freed_memory()

    if not is_first:
        gc.collect()  # a partition that was just unloaded must be gone before this one comes
    _return_freed_memory()
    thread = threading.Thread(target=shed, name="dinfer shedding", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _return_freed_memory() -> None:
    """glibc keeps it for the thread that freed it, and each load may run on another."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def shed_mappings_of(descriptor: int) -> None:
    """For an engine that has mapped this file itself. Only Linux says where."""
    with contextlib.suppress(OSError):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            span, permissions, *_, path = line.split(maxsplit=5)
            if path == name and permissions == "r--s":  # so the pages hold nothing that the file does not
                start, end = (int(address, 16) for address in span.split("-"))
                _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
