"""Puts plans on workers, and keeps them there: a worker that is lost is replaced."""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import Error, UnavailableError, brief
from dinfer.gateway.table import Routes, RoutingTable
from dinfer.planner import Plan
from dinfer.planner.place import Sizing, share_out
from dinfer.runtime.wiring import PartitionSpec, Wiring, wire

logger = logging.getLogger(__name__)

_LOADS_AT_ONCE = 16
_CRASHES_WHILE_LOADING = 2
_LONGEST_PAUSE_SECONDS = 2.0
_LINK_SECONDS = 1.0
_RELOAD_SECONDS, _LONGEST_RELOAD_SECONDS = 2.0, 300.0


@dataclass(eq=False)
class _Seat:
    """A worker's place in the deployment, which outlasts the worker."""

    worker: WorkerClient
    specs: list[PartitionSpec] = field(default_factory=list)
    neighbours: set["_Seat"] = field(default_factory=set, repr=False)
    unloadable: dict[str, str] = field(default_factory=dict)
    """Why the present worker does without each of these models."""


class Deployment:
    """The stages of one model go to different workers. Different models share them."""

    def __init__(
        self, plans: Mapping[str, Plan], pool: WorkerPool, sizing: Sizing, fallbacks: Sequence[BackendChoice]
    ) -> None:
        self._pool, self._threads = pool, sizing.threads
        self._closed = threading.Event()
        self._lock = threading.Lock()  # one change of seats and routes at a time
        self._versions, self._replacements = itertools.count(1), 0
        needed: Counter[str] = Counter()
        for plan in plans.values():
            needed |= Counter(stage.backend for stage in plan.stages for _ in range(sizing.replicas))
        pool.resize(needed)

        seats: dict[WorkerClient, _Seat] = {}
        self._models: list[tuple[Wiring, list[list[_Seat]]]] = []
        for name, plan in plans.items():
            wiring, specs = wire(plan, name, fallbacks)
            stages = [
                [seats.setdefault(worker, _Seat(worker)) for worker in workers]
                for workers in _workers_by_stage(plan, pool, sizing.replicas)
            ]
            self._models.append((wiring, stages))
            for partition, spec in zip(plan.partitions, specs, strict=True):
                for seat in stages[partition.stage]:
                    seat.specs.append(spec)
                    for other in (x for to in spec.destinations for x in stages[to.stage] if x is not seat):
                        seat.neighbours.add(other)
                        other.neighbours.add(seat)
        self._seats = list(seats.values())

    def load(self, hand_back: bool) -> None:
        total, done = sum(len(seat.specs) for seat in self._seats), itertools.count(1)

        def load_seat(seat: _Seat) -> None:
            for spec in seat.specs:
                seat.worker.load(spec, self._threads, hand_back)
                logger.info("Loading partitions (%d of %d done)", next(done), total)

        logger.info("Loading partitions")
        executor = ThreadPoolExecutor(_LOADS_AT_ONCE)
        try:
            loads = [executor.submit(load_seat, seat) for seat in self._seats]
            wait(loads)
            for load in loads:
                load.result()
            pairs = [(a, b) for a, b in itertools.combinations(self._seats, 2) if b in a.neighbours]
            list(executor.map(lambda pair: _link(pair[0].worker, pair[1].worker), pairs))
        finally:
            executor.shutdown(wait=False, cancel_futures=True)  # closing the workers ends the calls under way

    def unload(self) -> None:
        for seat in self._seats:
            with contextlib.suppress(UnavailableError):
                seat.worker.unload()

    def start(self, publish: Callable[[RoutingTable], None]) -> None:
        self._publish = publish
        publish(self._table())
        for seat in self._seats:
            _in_background(self._keep, seat)

    def close(self) -> None:
        """No worker is replaced after this. The watchers end as the pool closes their workers."""
        self._closed.set()

    def _table(self) -> RoutingTable:
        models = {}
        for wiring, stages in self._models:
            replicas = [
                [s.worker.info.id for s in seats if wiring.name not in s.unloadable] for seats in stages
            ]
            problems = (
                seats[0].unloadable[wiring.name]
                for seats, ids in zip(stages, replicas, strict=True)
                if not ids
            )
            models[wiring.name] = Routes(wiring, replicas, next(problems, ""))
        workers = {seat.worker.info.id: seat.worker.address for seat in self._seats}
        return RoutingTable(next(self._versions), models, workers, self._replacements)

    def _keep(self, seat: _Seat) -> None:
        while not self._closed.is_set():
            lost = seat.worker
            lost.wait_until_lost()
            if self._closed.is_set() or lost.is_still_there():
                self._closed.wait(0.1)
                continue
            logger.warning("Lost the worker for %r at %s.", lost.info.backend, lost.address)
            crashes: Counter[str] = Counter()
            reported = ""
            for attempt in itertools.count():
                if self._closed.wait(min(0.2 * attempt, _LONGEST_PAUSE_SECONDS)):
                    return
                try:
                    self._replace(seat, crashes)
                    break
                except Exception as error:
                    if not self._closed.is_set() and reported != brief(error):
                        reported = brief(error)
                        logger.warning("Cannot replace the worker at %s yet: %s", lost.address, reported)

    def _replace(self, seat: _Seat, crashes: Counter[str]) -> None:
        lost = seat.worker
        worker = self._pool.successor(lost)
        if worker is not lost:
            try:
                unloadable = self._reload(seat, worker, crashes)
            except BaseException:
                self._pool.discard(worker)
                raise
            with self._lock:
                seat.worker, seat.unloadable = worker, unloadable
                self._replacements += 1
            self._pool.discard(lost)
            if unloadable:
                crashed = max(crashes.values(), default=0) >= _CRASHES_WHILE_LOADING
                _in_background(
                    self._load_later, seat, worker, _LONGEST_RELOAD_SECONDS if crashed else _RELOAD_SECONDS
                )
        # A neighbour that is itself in trouble must not hold this worker back.
        patience = time.monotonic() + _LINK_SECONDS
        for thread in [_in_background(self._relink, seat, neighbour, lost) for neighbour in seat.neighbours]:
            thread.join(max(patience - time.monotonic(), 0))
        if self._announce():
            logger.warning("The worker for %r at %s has taken over.", worker.info.backend, worker.address)

    def _reload(self, seat: _Seat, worker: WorkerClient, crashes: Counter[str]) -> dict[str, str]:
        """A model that cannot be loaded is left out, so that the others go on."""
        unloadable = {
            model: f"{model!r} is quarantined: workers crash when they load it."
            for model, count in crashes.items()
            if count >= _CRASHES_WHILE_LOADING
        }
        for spec in seat.specs:
            try:
                if spec.key.model not in unloadable:
                    worker.load(spec, self._threads)
            except UnavailableError:
                crashes[spec.key.model] += 1
                raise
            except Error as error:
                unloadable[spec.key.model] = str(error)
        for reason in unloadable.values():
            logger.warning("%s", reason)
        return unloadable

    def _load_later(self, seat: _Seat, worker: WorkerClient, seconds: float) -> None:
        while not self._closed.wait(seconds) and seat.worker is worker and (unloadable := seat.unloadable):
            seconds = min(2 * seconds, _LONGEST_RELOAD_SECONDS)
            for model in list(unloadable):
                with contextlib.suppress(Error):
                    for spec in seat.specs:
                        if spec.key.model == model:
                            worker.load(spec, self._threads)
                    with self._lock:
                        del unloadable[model]
                    self._announce()

    def _relink(self, seat: _Seat, neighbour: _Seat, lost: WorkerClient) -> None:
        """Until it is done, or either is replaced: a successor makes its own links."""
        worker, other = seat.worker, neighbour.worker
        while seat.worker is worker and neighbour.worker is other and not self._closed.is_set():
            with contextlib.suppress(Error):
                if lost.address != worker.address:
                    other.forget(lost.address)
                _link(other, worker)
                return
            self._closed.wait(_LINK_SECONDS)

    def _announce(self) -> bool:
        """Publishes the routes. With no gateway to take them, there is nothing left to repair."""
        with self._lock:
            try:
                if not self._closed.is_set():
                    self._publish(self._table())
            except Error:
                self._closed.set()
        return not self._closed.is_set()


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="dinfer-repair", daemon=True)
    thread.start()
    return thread


def _workers_by_stage(plan: Plan, pool: WorkerPool, replicas: int) -> list[Sequence[WorkerClient]]:
    shares = {}
    for backend, stages in Counter(stage.backend for stage in plan.stages).items():
        workers = pool.workers(backend)
        shares[backend] = iter(
            share_out(workers if workers[0].standalone else workers[: stages * replicas], stages)
        )
    return [next(shares[stage.backend]) for stage in plan.stages]


def _link(one: WorkerClient, other: WorkerClient) -> None:
    """A standalone worker is dialled, since it may have no way into the cluster."""
    dialler, dialled = (other, one) if one.standalone and not other.standalone else (one, other)
    dialler.connect(dialled)
