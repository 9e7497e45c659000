"""A host's counters: the runtime's own and its backend's, under one set of ids."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from dinfer.backend import Backend, Counter
from dinfer.errors import BackendError, UsageError, brief

SHORTEST_PERIOD_SECONDS, LONGEST_PERIOD_SECONDS = 0.001, 86400.0


class RuntimeCounts(NamedTuple):
    networks_loaded: int
    networks_unloaded: int
    backends_registered: int
    inferences_run: int


_RUNTIME_COUNTERS = (
    Counter("Runtime", "networks loaded", "Models that have had partitions loaded here"),
    Counter("Runtime", "networks unloaded", "Models whose partitions have been unloaded"),
    Counter("Runtime", "backends registered", "Backends that are installed"),
    Counter("Runtime", "inferences run", "Requests that have run here, each counted once"),
)


def check_period(seconds: float) -> None:
    if not (
        isinstance(seconds, int | float) and SHORTEST_PERIOD_SECONDS <= seconds <= LONGEST_PERIOD_SECONDS
    ):
        raise UsageError(f"The period of counters must be from 1 ms to a day, not {seconds!r} s.")


class Counters:
    """A counter's global id is its place in `directory`. A backend's local ids follow the runtime's."""

    def __init__(self, name: str, backend: Backend, runtime_counts: Callable[[], RuntimeCounts]) -> None:
        self._name, self._backend, self._runtime_counts = name, backend, runtime_counts
        self._lock = threading.Lock()
        self._active: Mapping[Hashable, tuple[frozenset[int], float]] = {}

    @cached_property
    def directory(self) -> tuple[Counter, ...]:
        return (*_RUNTIME_COUNTERS, *self._backend.counters())

    def read(self, ids: Collection[int]) -> dict[int, tuple[float, ...]]:
        """The backend is asked only if some of them are its own."""
        present: dict[Counter, Sequence[float]] = {
            counter: (count,)
            for counter, count in zip(_RUNTIME_COUNTERS, self._runtime_counts(), strict=True)
        }
        if max(ids) >= len(_RUNTIME_COUNTERS):
            present |= self._backend.counters()
        return {each: tuple(map(float, present[self.directory[each]])) for each in ids}

    def activate(self, client: Hashable, ids: Collection[int], period_seconds: float) -> None:
        """Replaces a client's choice. The backend hears what all clients want, at the shortest period."""
        if unknown := sorted(each for each in ids if not 0 <= each < len(self.directory)):
            raise UsageError(
                f"{self._name} has no counter {unknown[0]}; its ids are 0 to {len(self.directory) - 1}."
            )
        own = frozenset(each for each in ids if each >= len(_RUNTIME_COUNTERS))
        with self._lock:
            active = {other: choice for other, choice in self._active.items() if other != client}
            if own:
                active[client] = own, period_seconds
            if active == self._active:
                return
            wanted = sorted({each for chosen, _ in active.values() for each in chosen})
            period = min((period for _, period in active.values()), default=0.0)
            if not own:  # a client can always leave
                self._active = active
            try:
                self._backend.activate_counters([self.directory[each] for each in wanted], period)
            except Exception as error:
                raise BackendError(f"{self._name} refused these counters: {brief(error, 600)}") from error
            self._active = active
