"""Where candidates are timed."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from dinfer.backend import Backend
from dinfer.backend.discovery import compile_on
from dinfer.compiler.planner.estimates.predict import LinkCost, Timed
from dinfer.ir.graph import Array, Graph
from dinfer.machine import fingerprint

Tensors = Mapping[str, Array]


class Ran(NamedTuple):
    outputs: Tensors
    seconds: float
    """In the engine alone."""


class LoadedPart(NamedTuple):
    """A compiled subgraph."""

    run: Callable[[Tensors], Ran]
    cpu_seconds: Callable[[], float]
    """What its process has used so far."""


class Bench(Protocol):
    cores: int | None
    """Those that its workers share, or None if they are on a cluster."""
    served: bool

    def addresses(self, backend: str) -> Sequence[str]:
        """The addresses of its standalone workers, which may be unlike. None, if they are started at need."""

    def memory(self, backend: str) -> int | None:
        """What the smallest of its workers reports."""

    def get_ready(self, backends: Sequence[str]) -> None:
        """Lets them start side by side."""

    def open(
        self, backend: str, address: str, subgraph: Graph, threads: int
    ) -> contextlib.AbstractContextManager[LoadedPart]: ...

    def link(self) -> LinkCost:
        """As the runs so far have shown it."""

    def client_call(self, request_bytes: int, answer_bytes: int) -> Timed:
        """What a client's call to a gateway takes, beside the work behind it."""

    def fingerprint(self, backend: str) -> str:
        """Of the hardware and software that it runs on."""


class LocalBench:
    cores: int | None = None
    served = False

    def __init__(self, backend: Callable[[str], Backend]) -> None:
        self._backend = backend

    def addresses(self, backend: str) -> Sequence[str]:
        return ()

    def memory(self, backend: str) -> int | None:
        """Stages would all be in this process, so no cut makes room."""
        return None

    def get_ready(self, backends: Sequence[str]) -> None:
        pass

    @contextlib.contextmanager
    def open(self, backend: str, address: str, subgraph: Graph, threads: int) -> Iterator[LoadedPart]:
        workload = compile_on(self._backend(backend), subgraph, threads)

        def run(inputs: Tensors) -> Ran:
            start = time.perf_counter()
            return Ran(workload.run(inputs), time.perf_counter() - start)

        yield LoadedPart(run, time.process_time)

    def link(self) -> LinkCost:
        """An array is handed on as it is, so a boundary is only the driver's bookkeeping, on cold caches."""
        return LinkCost(6e-5, 0.0)

    def client_call(self, request_bytes: int, answer_bytes: int) -> Timed:
        return Timed(0.0, 0.0)

    def fingerprint(self, backend: str) -> str:
        return f"{fingerprint()} {self._backend(backend).device()}"
