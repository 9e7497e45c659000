"""Puts plans on workers, and publishes the routes to them."""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.seat import Seat, Share
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import Error, UnavailableError
from dinfer.gateway.table import Routes, RoutingTable
from dinfer.planner import Plan
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec, Wiring

logger = logging.getLogger(__name__)

_LOADS_AT_ONCE = 16
_REPLACEMENT_SECONDS = 60.0


class WorkerDied(UnavailableError):
    """While it loaded a plan."""


@dataclass(frozen=True)
class _Placement:
    wiring: Wiring
    stages: Sequence[Sequence[Seat]]

    def routes(self) -> Routes:
        plan_id = self.wiring.plan_id
        problems = [[seat.unloadable.get(plan_id) for seat in seats] for seats in self.stages]
        replicas = [
            [seat.worker.info.id for seat, problem in zip(seats, found, strict=True) if not problem]
            for seats, found in zip(self.stages, problems, strict=True)
        ]
        return Routes(self.wiring, replicas, next((found[0] or "" for found in problems if all(found)), ""))


class Deployment:
    """The stages of one model go to different workers. Different models share them.

    One thread at a time adds plans and trims. Any may remove one.
    """

    def __init__(self, pool: WorkerPool, publish: Callable[[RoutingTable], None]) -> None:
        self.remotes = pool.remotes
        self._pool, self._publish = pool, publish
        self._closed = False
        self._lock = threading.Lock()  # one change of routes at a time
        self._versions, self._past_replacements = itertools.count(1), 0
        self._placements: dict[str, _Placement] = {}
        self._seats = [
            Seat(BackendChoice(name, worker.info.kind), worker, pool, self._repaired)
            for name, workers in self.remotes.workers.items()
            for worker in workers
        ]

    def any_worker(self, choice: BackendChoice) -> WorkerClient:
        """One to put the planner's questions to."""
        self._grow([(choice, 1)])
        seats = self._seats_of(choice)
        for patience in (0, 0 if seats[0].worker.standalone else _REPLACEMENT_SECONDS):
            for seat in seats:
                if seat.wait_until_up(patience):
                    return seat.worker
        return seats[0].worker

    def worker_at(self, address: str) -> WorkerClient:
        return next(seat.worker for seat in self._seats if seat.worker.address == address)

    def start_one_of_each(self, choices: Sequence[BackendChoice]) -> None:
        """Side by side. One that cannot start is left to fail again when it is asked for."""

        def start(choice: BackendChoice) -> None:
            with contextlib.suppress(Error):
                self._grow([(choice, 1)])

        with ThreadPoolExecutor(_LOADS_AT_ONCE) as executor:
            list(executor.map(start, choices))

    def add(self, plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec], settings: LoadSettings) -> None:
        """It is routed once this returns. A failure leaves nothing of it."""
        stages = self._choose_seats(plan, wiring.name)
        threads = {
            seat: stage.threads or 1
            for stage, seats in zip(plan.stages, stages, strict=True)
            for seat in seats
        }
        shares: dict[Seat, list[PartitionSpec]] = {}
        for partition, spec in zip(plan.partitions, specs, strict=True):
            for seat in stages[partition.stage]:
                shares.setdefault(seat, []).append(spec)
        try:
            self._load(
                {seat: Share(tuple(own), threads[seat]) for seat, own in shares.items()},
                stages,
                settings.fallback,
            )
            for partition, spec in zip(plan.partitions, specs, strict=True):
                for seat, destination in itertools.product(stages[partition.stage], spec.destinations):
                    for other in stages[destination.stage]:
                        seat.link_with(other)
            self._placements[wiring.plan_id] = _Placement(wiring, stages)
            self._announce()
        except Error:
            self._placements.pop(wiring.plan_id, None)
            for seat in shares:
                seat.drop(wiring.plan_id)
            raise

    def remove(self, plan_id: str) -> None:
        if (placement := self._placements.pop(plan_id, None)) and not self._closed:
            self._announce()
            for seat in set(itertools.chain(*placement.stages)):
                seat.drop(plan_id)

    def trim(self, idle_seconds: float) -> None:
        """Stops the workers that never had a partition, and those that have had none for this long."""
        now = time.monotonic()
        idle = [
            seat
            for seat in self._seats
            if not seat.shares and not seat.worker.standalone
            if seat.empty_since is None or now - seat.empty_since >= idle_seconds
        ]
        if idle:
            self._past_replacements += sum(seat.replacements for seat in idle)
            self._seats = [seat for seat in self._seats if seat not in idle]
            self._announce()
            for seat in idle:
                seat.vacate()

    def close(self) -> None:
        self._closed = True
        for seat in self._seats:
            seat.close()

    def _seats_of(self, choice: BackendChoice) -> list[Seat]:
        if choice.name in self.remotes.workers:
            return [
                seat for seat in self._seats if seat.worker.standalone and seat.choice.name == choice.name
            ]
        return [seat for seat in self._seats if seat.choice == choice]

    def _grow(self, needs: Sequence[tuple[BackendChoice, int]]) -> None:
        lacking = [
            choice
            for choice, count in needs
            if choice.name not in self.remotes.workers
            for _ in range(count - len(self._seats_of(choice)))
        ]
        if lacking:
            logger.info("Starting %d %s", len(lacking), "worker" if len(lacking) == 1 else "workers")
            for choice, worker in zip(lacking, self._pool.start(lacking), strict=True):
                seat = Seat(choice, worker, self._pool, self._repaired)
                with self._lock:
                    self._seats = [*self._seats, seat]

    def _choose_seats(self, plan: Plan, model: str) -> list[Sequence[Seat]]:
        choices = {choice.name: choice for choice in plan.backends}
        counts = Counter(s.backend for s in plan.stages if not s.workers for _ in range(s.replicas or 1))
        self._grow([(choices[backend], count) for backend, count in counts.items()])
        free = {}
        for backend, count in counts.items():
            seats = self._seats_of(choices[backend])
            # Those with another version come first, and in the same order, as they may have the weights.
            best = sorted(
                seats, key=lambda s: (all(x.model != model for x in list(s.shares.values())), len(s.shares))
            )
            free[backend] = iter([seat for seat in seats if seat in best[:count]])
        return [
            [seat for seat in self._seats if seat.worker.address in stage.workers]
            or list(itertools.islice(free[stage.backend], stage.replicas or 1))
            for stage in plan.stages
        ]

    def _load(self, shares: Mapping[Seat, Share], stages: Sequence[Sequence[Seat]], hand_back: bool) -> None:
        up = [s for s in shares if s.wait_until_up(0 if s.worker.standalone else _REPLACEMENT_SECONDS)]
        for seats in stages:
            if not any(seat in up for seat in seats):
                raise UnavailableError(f"The worker at {seats[0].worker.address} does not answer.")
        for seat in shares.keys() - up:
            seat.promise(shares[seat], f"The worker at {seat.worker.address} does not answer.")
        # A plan may crash whatever loads it. Where others are served, one replica of each stage tries first.
        leaders = (
            {next(seat for seat in seats if seat in up) for seats in stages} if self._placements else set()
        )
        done = itertools.count(1)

        def load(seat: Seat) -> None:
            worker = seat.worker
            try:
                seat.take(shares[seat], hand_back)
            except UnavailableError as error:
                raise error if worker.is_still_there() else WorkerDied(str(error)) from None
            logger.info("Loading partitions (%d of %d workers done)", next(done), len(up))

        logger.info("Loading partitions")
        executor = ThreadPoolExecutor(_LOADS_AT_ONCE)
        try:
            for group in (leaders, [seat for seat in up if seat not in leaders]):
                loads = [executor.submit(load, seat) for seat in group]
                wait(loads)
                for each in loads:
                    each.result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)  # closing the workers ends the calls under way

    def _announce(self) -> None:
        with self._lock:
            placements = dict(self._placements)
            seats = [seat for seat in self._seats if seat.shares or seat.empty_since is not None]
            self._publish(
                RoutingTable(
                    next(self._versions),
                    {plan_id: placement.routes() for plan_id, placement in placements.items()},
                    {seat.worker.info.id: seat.worker.address for seat in seats},
                    self._past_replacements + sum(seat.replacements for seat in seats),
                )
            )

    def _repaired(self) -> None:
        try:
            if not self._closed:
                self._announce()
        except Error:  # with no gateway to take the routes, there is nothing left to repair
            self.close()
