"""A host's Python side: it compiles partitions and hands them to the core, which runs them."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from dinfer import _core
from dinfer.backend import Backend, Workload
from dinfer.backend.discovery import compile_on
from dinfer.backend.registry import installed
from dinfer.runtime.decoding.stage import compile_steps
from dinfer.runtime.partition import LoadedPartition, Replan
from dinfer.runtime.settings import FINALIZE_SECONDS
from dinfer.runtime.telemetry.counters import Counters, RuntimeCounts
from dinfer.runtime.telemetry.timeline import Timeline
from dinfer.runtime.wiring import PartitionSpec

logger = logging.getLogger(__name__)


class Totals(NamedTuple):
    runs: int
    failures: int
    queue_ns: int
    compute_ns: int
    boundary_bytes: int


class PartitionHost:
    """Hosts one backend. It joins `links` under its id."""

    def __init__(self, peer_id: str, name: str, backend: Backend, links: _core.Links) -> None:
        self.name = name
        self.core = _core.Host(peer_id, links, name, backend.concurrency, not backend.models_take_turns)
        self.compiling_since: float | None = None
        self.timeline = Timeline(self.core.listen)
        self.counters = Counters(name, backend, self._count)
        self._backend = backend
        self._loaded: dict[tuple[str, int], LoadedPartition] = {}
        self._compiling = threading.Lock()
        self._counting = threading.Lock()
        self._closing: list[threading.Thread] = []
        self._plans_unloaded = self._inferences_of_unloaded = 0

    @property
    def partitions(self) -> list[LoadedPartition]:
        return list(self._loaded.values())

    def totals(self, loaded: LoadedPartition) -> Totals:
        return Totals(*self.core.totals(loaded.spec.key.plan_id, loaded.spec.key.position))

    def load(self, spec: PartitionSpec, threads: int, replan: Replan, hand_back: bool = False) -> None:
        """With `hand_back`, layers that the backend fails are raised as LayersFailed, to be planned again."""

        def compile_own() -> Workload:
            with self._compiling:
                self.compiling_since = time.monotonic()
                try:
                    return compile_steps(spec.subgraph, lambda own: compile_on(self._backend, own, threads))
                finally:
                    self.compiling_since = None

        loaded = LoadedPartition(spec, self.name, compile_own, replan, threads, hand_back)
        key = spec.key.plan_id, spec.key.position
        replaced, self._loaded[key] = self._loaded.get(key), loaded
        self.core.load(loaded)
        self._close_programs([replaced])

    def unload(self, plan_id: str) -> None:
        with self._counting:
            if (inferences := self._inferences_by_plan().get(plan_id)) is not None:
                self._plans_unloaded += 1
                self._inferences_of_unloaded += inferences
            gone = [self._loaded.pop(key, None) for key in list(self._loaded) if key[0] == plan_id]
            self.core.unload(plan_id)
        self._close_programs(gone)

    def close(self) -> None:
        """Runs that are under way still end. It waits for programs to close."""
        gone = self.partitions
        self._loaded.clear()
        self.core.close()
        self._close_programs(gone)
        deadline = time.monotonic() + FINALIZE_SECONDS
        for thread in self._closing:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                logger.warning("The model %s did not finalize within %g s.", thread.name, FINALIZE_SECONDS)

    def _close_programs(self, partitions: Sequence[LoadedPartition | None]) -> None:
        """Each on a thread, since that runs its model's own code."""
        for loaded in partitions:
            if loaded and loaded.program:
                thread = threading.Thread(
                    target=loaded.program.close, name=loaded.spec.key.model, daemon=True
                )
                thread.start()
                with self._counting:
                    self._closing = [*filter(threading.Thread.is_alive, self._closing), thread]

    def _count(self) -> RuntimeCounts:
        with self._counting:
            present, unloaded = self._inferences_by_plan(), self._plans_unloaded
            inferences = self._inferences_of_unloaded + sum(present.values())
        return RuntimeCounts(unloaded + len(present), unloaded, len(installed()), inferences)

    def _inferences_by_plan(self) -> dict[str, int]:
        """A request runs each of a plan's partitions here once."""
        counts: dict[str, int] = {}
        for loaded in self.partitions:
            plan_id = loaded.spec.key.plan_id
            counts[plan_id] = max(counts.get(plan_id, 0), self.totals(loaded).runs)
        return counts
