"""Puts plans on workers, and publishes the routes to them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator.loading import check_room, load, share_of
from dinfer.coordinator.placement import Elasticity, PlacedStage, Placement
from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.resources import CPU, Resources
from dinfer.coordinator.roster import Roster
from dinfer.coordinator.seat import Seat
from dinfer.coordinator.seating import Want
from dinfer.coordinator.staffing import Staffing
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import Error, UnavailableError
from dinfer.gateway.table import RoutingTable
from dinfer.planner import Plan
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec, Wiring


class Deployment:
    """The stages of one model go to different workers. Different models share them, as memory allows.

    One thread at a time plans and adds. Any may remove a plan, or change its replicas.
    """

    def __init__(self, pool: WorkerPool, publish: Callable[[RoutingTable], None]) -> None:
        self.remotes = pool.remotes
        self._pool, self._publish = pool, publish
        self._closed = False
        self._lock = threading.Lock()  # one change of routes at a time
        self._versions = itertools.count(1)
        self._placements: dict[str, Placement] = {}
        self._roster = Roster(pool, self._seats_changed)
        self._staffing = Staffing(pool, self._roster, {}, ())

    @property
    def placements(self) -> Sequence[Placement]:
        return list(self._placements.values())

    @property
    def seats(self) -> Sequence[Seat]:
        return self._roster.seats

    @contextlib.contextmanager
    def planning(self, resources: Mapping[str, Resources], optional: Collection[str]) -> Iterator[None]:
        """Meanwhile, each backend's workers have these of the user's resources."""
        self._staffing = Staffing(self._pool, self._roster, resources, optional)
        try:
            yield
        finally:
            self._staffing.dismiss_advisors()

    def any_worker(self, choice: BackendChoice) -> WorkerClient:
        """One to put the planner's questions to."""
        return self._staffing.advisor(choice)

    def worker_at(self, address: str) -> WorkerClient:
        return next(seat.worker for seat in self.seats if seat.worker.address == address)

    def start_one_of_each(self, choices: Sequence[BackendChoice]) -> None:
        self._staffing.start_advisors(choices)

    def add(
        self, plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec], settings: LoadSettings
    ) -> Sequence[int]:
        """Gives the replicas that each stage got. They are routed by now. A failure leaves nothing of it."""
        self._staffing.dismiss_advisors()
        wants = self._staffing.wants(plan, wiring.name, settings)
        if settings.max_replicas:
            wants = self._as_many_as_now(wants, wiring, settings.max_replicas)
        claimed = dict(zip(wants, self._roster.claim(wiring.plan_id, list(wants.values())), strict=True))
        stages = [
            claimed.get(index) or [seat for seat in self.seats if seat.worker.address in stage.workers]
            for index, stage in enumerate(plan.stages)
        ]
        seats = list(dict.fromkeys(itertools.chain(*stages)))
        links = {
            (partition.stage, destination.stage)
            for partition, spec in zip(plan.partitions, specs, strict=True)
            for destination in spec.destinations
            if partition.stage != destination.stage
        }
        try:
            shares = {
                s: share_of(plan, specs, [i for i, own in enumerate(stages) if s in own]) for s in seats
            }
            for seat in seats:
                if seat.worker.standalone:
                    check_room(seat, shares[seat])
            load(shares, stages, settings.fallback, warily=bool(self._placements))
            for sender, receiver in sorted(links):
                for seat, other in itertools.product(stages[sender], stages[receiver]):
                    seat.link_with(other)
            placed = [
                PlacedStage(own, {other for link in links if index in link for other in link} - {index})
                for index, own in enumerate(stages)
            ]
            for index, want in wants.items():
                if (most := settings.max_replicas or 0) > want.least:
                    concurrency = self._pool.traits(want.order.choice.kind).concurrency
                    share = shares[stages[index][0]]
                    placed[index].elasticity = Elasticity(want.least, most, want, share, concurrency)
            self._placements[wiring.plan_id] = Placement(wiring, placed)
            self._announce()
        except Error:
            self._placements.pop(wiring.plan_id, None)
            for seat in seats:
                seat.drop(wiring.plan_id)
            raise
        finally:
            self._roster.release(wiring.plan_id, seats)
        return list(map(len, stages))

    def remove(self, plan_id: str) -> None:
        with self._lock:
            placement = self._placements.pop(plan_id, None)
        if placement and not self._closed:
            self._announce()
            for seat in {seat for stage in placement.stages for seat in stage.all_seats}:
                seat.drop(plan_id)

    def add_replica(
        self, placement: Placement, index: int, turn: int, with_cores: bool, cancelled: threading.Event
    ) -> None:
        """It is loaded and linked before it is routed. It waits for resources until it is `cancelled`."""
        stage, plan_id = placement.stages[index], placement.wiring.plan_id
        assert stage.elasticity is not None
        want, before = stage.elasticity.want, placement.stages[index - 1].seats
        cores = {CPU: stage.elasticity.share.threads} if with_cores and want.may_reserve_cores else {}
        order = replace(want.order, reserved={**want.order.reserved, **cores})
        one = replace(want, order=order, least=1, most=1, alone=True)
        ((seat,),) = self._roster.claim(plan_id, [one], before[turn % len(before)].node, extra=cancelled)
        try:
            seat.take(stage.elasticity.share, hand_back=False)
            with placement.joining:
                for neighbour in stage.neighbours:
                    for other in placement.stages[neighbour].all_seats:
                        seat.link_with(other)
                with self._lock:
                    if plan_id not in self._placements or cancelled.is_set():
                        raise UnavailableError("The replica is no longer needed.")
                    stage.seats = [*stage.seats, seat]
            self._seats_changed()
        except Error:
            seat.drop(plan_id)
            raise
        finally:
            self._roster.release(plan_id, [seat])
            self._roster.trim(0, [seat])

    def set_routed(self, stage: PlacedStage, seat: Seat, routed: bool) -> None:
        """Takes a replica off the routes so that it drains, or puts one that is draining back."""
        with self._lock:
            on, off = ([each for each in seats if each is not seat] for seats in (stage.seats, stage.leaving))
            # For a moment it is in both, so that a new neighbour cannot miss it.
            if routed:
                stage.seats, stage.leaving = [*on, seat], off
            else:
                stage.leaving, stage.seats = [*off, seat], on
        self._seats_changed()

    def drop_replica(self, placement: Placement, stage: PlacedStage, seat: Seat) -> None:
        """For one that has drained. Its worker stops, unless another model is on it."""
        with self._lock:
            stage.leaving = [each for each in stage.leaving if each is not seat]
        seat.drop(placement.wiring.plan_id)
        self._roster.trim(0, [seat])

    def trim(self, idle_seconds: float) -> None:
        self._roster.trim(idle_seconds)

    def close(self) -> None:
        self._closed = True
        self._roster.close()

    def _as_many_as_now(self, wants: Mapping[int, Want], wiring: Wiring, most: int) -> dict[int, Want]:
        """A new version takes over the load of the last, and must not have to grow into it."""
        for last in reversed(self.placements):
            if (last.wiring.name, last.wiring.stage_backends) == (wiring.name, wiring.stage_backends):
                now = [min(len(stage.seats), most) for stage in last.stages]
                return {
                    index: replace(want, most=max(want.most, now[index])) for index, want in wants.items()
                }
        return dict(wants)

    def _announce(self) -> None:
        with self._lock:
            placements = dict(self._placements)
            in_use = [seat for seat in self.seats if seat.shares or seat.empty_since is not None]
            by_stage = (s for each in placements.values() for stage in each.stages for s in stage.seats)
            seats = [seat for seat in dict.fromkeys([*by_stage, *in_use]) if seat in in_use]
            self._publish(
                RoutingTable(
                    next(self._versions),
                    {plan_id: placement.routes() for plan_id, placement in placements.items()},
                    {seat.worker.info.id: seat.worker.address for seat in seats},
                    self._roster.replacements,
                )
            )

    def _seats_changed(self) -> None:
        try:
            if not self._closed:
                self._announce()
        except Error:  # with no gateway to take the routes, there is nothing left to repair
            self.close()
