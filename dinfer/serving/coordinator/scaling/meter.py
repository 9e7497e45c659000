"""Reads the workers' totals, and turns those of one stage into samples of its load."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from dinfer.errors import Error
from dinfer.runtime.wire.generated.workload_pb2 import LoadedPartition
from dinfer.serving.coordinator.control.observed import WorkerTotals
from dinfer.serving.coordinator.scaling.policy import StageLoad
from dinfer.serving.coordinator.worker_client import WorkerClient

_READS_AT_ONCE = 16
_ANSWER_SECONDS = 1.0


class Reader:
    """A worker that is slow to answer holds up no other, and is not asked again meanwhile."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_READS_AT_ONCE, "dinfer-scaling")
        self._overdue: dict[int, Future[WorkerTotals]] = {}
        self._devices: dict[int, str | None] = {}

    def read(self, clients: Mapping[int, WorkerClient]) -> dict[int, WorkerTotals]:
        self._overdue = {key: call for key, call in self._overdue.items() if not call.done()}
        due = clients.keys() - self._overdue.keys()
        calls = {key: self._executor.submit(_read, clients[key], self._devices.get(key)) for key in due}
        done = wait(calls.values(), _ANSWER_SECONDS).done
        self._overdue |= {key: call for key, call in calls.items() if call not in done}
        totals = {key: call.result() for key, call in calls.items() if call in done and not call.exception()}
        self._devices = {key: each.device for key, each in totals.items()}
        return totals

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _read(client: WorkerClient, device: str | None) -> WorkerTotals:
    with contextlib.suppress(Error):
        device = device or client.device().name
    info = client.describe()
    return WorkerTotals(time.monotonic(), info, device)


def cores_used(before: WorkerTotals | None, after: WorkerTotals) -> float:
    if before is None or before.info.id != after.info.id:
        return 0.0
    return (after.info.cpu_seconds - before.info.cpu_seconds) / (after.when - before.when)


class StageMeter:
    def __init__(self, plan_id: str, concurrency: int) -> None:
        self._plan_id, self._concurrency = plan_id, concurrency
        self._last: Mapping[str, WorkerTotals] = {}  # by worker id, as a successor's totals start again
        self._cpu_seconds = self._run_seconds = 0.0

    @property
    def cores_while_running(self) -> float:
        return self._cpu_seconds / self._run_seconds if self._run_seconds else 0.0

    def sample(self, readings: Sequence[WorkerTotals], replicas: int, requests: int) -> StageLoad | None:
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
        return StageLoad(sum(spans) / len(spans), replicas, utilisation, queue / self._concurrency, requests)

    def _growth(self, before: WorkerTotals, after: WorkerTotals, total: str, any_plan: bool = False) -> int:
        def totals(partitions: Sequence[LoadedPartition]) -> dict[tuple[str, int], int]:
            counted = (each for each in partitions if any_plan or each.key.plan_id == self._plan_id)
            return {(each.key.plan_id, each.key.index): getattr(each, total) for each in counted}

        earlier = totals(before.info.partitions)
        return sum(max(now - earlier.get(key, 0), 0) for key, now in totals(after.info.partitions).items())
