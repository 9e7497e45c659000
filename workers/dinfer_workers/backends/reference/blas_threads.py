"""Gives NumPy's matrix products the number of threads that a workload was told to use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


class _BlasThreads:
    """BLAS has one setting for the whole process, which may be the caller's own.

    So the first run to start changes it and the last to finish puts it back. It never changes under a run
    in progress, and runs that overlap share the first one's number.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._changed: list[tuple[Any, int]] = []

    @cached_property
    def _libraries(self) -> list[Any]:
        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    @contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                found = [(library, library.get_num_threads()) for library in self._libraries]
                self._changed = [(library, count) for library, count in found if count != threads]
                for library, _ in self._changed:
                    library.set_num_threads(threads)
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    for library, count in self._changed:
                        library.set_num_threads(count)


blas_threads = _BlasThreads()
