"""Reads the workers' totals, and turns those of one stage into samples of its load."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from dinfer.errors import Error
from dinfer.runtime.wire.generated.workload_pb2 import LoadedPartition, WorkerInfo
from dinfer.serving.coordinator.scaling.policy import Sample
from dinfer.serving.coordinator.seat import Seat

_READS_AT_ONCE = 16
_ANSWER_SECONDS = 1.0


class Reading(NamedTuple):
    when: float
    info: WorkerInfo


class Reader:
    """A worker that is slow to answer holds up no other, and is not asked again meanwhile."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_READS_AT_ONCE, "dinfer-scaling")
        self._overdue: dict[Seat, Future[Reading]] = {}

    def read(self, seats: Sequence[Seat]) -> dict[Seat, Reading]:
        self._overdue = {seat: call for seat, call in self._overdue.items() if not call.done()}
        calls = {seat: self._executor.submit(_read, seat) for seat in seats if seat not in self._overdue}
        wait(calls.values(), _ANSWER_SECONDS)
        readings = {}
        for seat, call in calls.items():
            if call.done():
                with contextlib.suppress(Error):
                    readings[seat] = call.result()
            else:
                self._overdue[seat] = call
        return readings

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _read(seat: Seat) -> Reading:
    info = seat.worker.describe()
    return Reading(time.monotonic(), info)


def cores_used(before: Reading | None, after: Reading) -> float:
    if before is None or before.info.id != after.info.id:
        return 0.0
    return (after.info.cpu_seconds - before.info.cpu_seconds) / (after.when - before.when)


class StageMeter:
    def __init__(self, plan_id: str, concurrency: int) -> None:
        self._plan_id, self._concurrency = plan_id, concurrency
        self._last: Mapping[str, Reading] = {}  # by worker id, as a successor's totals start again
        self._cpu_seconds = self._run_seconds = 0.0

    @property
    def cores_while_running(self) -> float:
        return self._cpu_seconds / self._run_seconds if self._run_seconds else 0.0

    def sample(self, readings: Sequence[Reading], replicas: int, requests: int) -> Sample | None:
        """A run counts only as it ends, so while requests are under way a sample lasts until one has."""
        present = {reading.info.id: reading for reading in readings}
        pairs = [(self._last[key], after) for key, after in present.items() if key in self._last]
        if pairs and requests and not any(self._growth(*pair, "runs") for pair in pairs):
            return None
        self._last = present
        if not pairs:
            return None
        spans = [after.when - before.when for before, after in pairs]
        running = [self._growth(*pair, "compute_ns", any_plan=True) / 1e9 for pair in pairs]
        waiting = [self._growth(*pair, "queue_ns") / 1e9 for pair in pairs]
        if sum(running) > sum(spans) / 4:  # an idle worker's own upkeep says nothing of its engine
            used = sum(after.info.cpu_seconds - before.info.cpu_seconds for before, after in pairs)
            self._cpu_seconds, self._run_seconds = self._cpu_seconds + used, self._run_seconds + sum(running)
        queue = min(seconds / span for seconds, span in zip(waiting, spans, strict=True))
        utilisation = sum(running) / sum(spans) / self._concurrency
        return Sample(sum(spans) / len(spans), replicas, utilisation, queue / self._concurrency, requests)

    def _growth(self, before: Reading, after: Reading, total: str, any_plan: bool = False) -> int:
        def totals(partitions: Sequence[LoadedPartition]) -> dict[tuple[str, int], int]:
            counted = (each for each in partitions if any_plan or each.key.plan_id == self._plan_id)
            return {(each.key.plan_id, each.key.index): getattr(each, total) for each in counted}

        earlier = totals(before.info.partitions)
        return sum(max(now - earlier.get(key, 0), 0) for key, now in totals(after.info.partitions).items())
