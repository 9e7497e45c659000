"""Puts plans on workers, and publishes the routes to them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator.inheritance import Inheritance, Testament, fingerprint
from dinfer.coordinator.loading import check_room, load, share_of
from dinfer.coordinator.placement import Elasticity, PlacedStage, Placement
from dinfer.coordinator.pool import WorkerPool
from dinfer.coordinator.resources import CPU, Resources
from dinfer.coordinator.roster import Roster
from dinfer.coordinator.seat import Seat
from dinfer.coordinator.seating import Tenancy, Want
from dinfer.coordinator.staffing import Staffing
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import Error, UnavailableError
from dinfer.gateway.table import Routes, RoutingTable, Traffic
from dinfer.planner import Plan
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec, Wiring, wire

_MOVING = "moving"  # in place of a plan's id


class Deployment:
    """The stages of one model go to different workers. Different models share them, as memory allows.

    One thread at a time plans and adds. Any may remove a plan, or change its replicas.
    """

    def __init__(
        self,
        pool: WorkerPool,
        publish: Callable[[RoutingTable], None],
        inherited: RoutingTable | None = None,
        durable: bool = False,
    ) -> None:
        """If it is `durable`, another coordinator may inherit its routes."""
        inherited = inherited or RoutingTable()
        self.remotes = pool.remotes
        self._pool, self._publish, self._durable = pool, publish, durable
        self._closed = False
        self._lock = threading.RLock()  # one change of routes at a time
        self._versions = itertools.count(inherited.version + 1)
        self._placements: dict[str, Placement] = {}
        self._past_replacements = inherited.replacements
        with self._lock:  # a seat may be repaired at once
            self._roster = Roster(pool, self._seats_changed)
            self.inheritance = Inheritance(inherited.plans, self._roster.seats)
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

    def wire(
        self, plan: Plan, name: str, version: str, fallbacks: Sequence[BackendChoice]
    ) -> tuple[Wiring, Sequence[PartitionSpec], str]:
        """With its fingerprint. A plan that is in service already keeps its id, and is not loaded again."""
        wiring, specs = wire(plan, name, fallbacks, version)
        mark = fingerprint(plan, wiring, specs) if self._durable else ""
        if plan_id := self.inheritance.take_over(mark):
            wiring, specs = wire(plan, name, fallbacks, version, plan_id)
        return wiring, specs, mark

    def add(
        self, plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec], mark: str, settings: LoadSettings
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
                most, share = max(settings.max_replicas or 0, want.least), shares[stages[index][0]]
                concurrency = self._pool.traits(want.order.choice).concurrency
                placed[index].elasticity = Elasticity(want.least, most, want, share, concurrency)
            tenancies = [shares[own[0]].tenancy for own in stages]
            self._placements[wiring.plan_id] = Placement(wiring, placed, Testament(mark, tenancies))
            self._announce()
        except Error:
            self._placements.pop(wiring.plan_id, None)
            for seat in seats:
                seat.drop(wiring.plan_id, unload=wiring.plan_id not in self.inheritance)
            raise
        finally:
            self._roster.release(wiring.plan_id, seats)
        self.inheritance.release(wiring.plan_id, self.inheritance.retire(wiring.plan_id))
        return list(map(len, stages))

    def remove(self, plan_id: str) -> None:
        with self._lock:
            inherited, heirs = plan_id in self.inheritance, self.inheritance.retire(plan_id)
            placement = self._placements.pop(plan_id, None)
        if (placement or inherited) and not self._closed:
            self._announce()
            self.inheritance.release(plan_id, heirs)
            for seat in {seat for stage in placement.stages for seat in stage.all_seats} if placement else ():
                seat.drop(plan_id)

    def add_replica(
        self, placement: Placement, index: int, turn: int, with_cores: bool, cancelled: threading.Event
    ) -> None:
        """It waits for resources until it is `cancelled`."""
        stage, plan_id = placement.stages[index], placement.wiring.plan_id
        assert stage.elasticity is not None
        want, before = stage.elasticity.want, placement.stages[index - 1].seats
        cores = {CPU: stage.elasticity.share.threads} if with_cores and want.may_reserve_cores else {}
        order = replace(want.order, reserved={**want.order.reserved, **cores})
        one = replace(want, order=order, least=1, most=1, alone=True)
        with self._extra_seat(plan_id, one, before[turn % len(before)].node, cancelled) as seat:
            self._join(placement, stage, seat, cancelled)

    def best_move(self) -> tuple[Seat, str] | None:
        """A worker that would be better off on another node. Those that were put side by side stay so."""
        movable, tied = set[Seat](), set[Seat]()
        for stages in (placement.stages for placement in self.placements):
            near = [bool(stage.elasticity and stage.elasticity.want.near_previous) for stage in stages]
            for index, stage in enumerate(stages):
                if stage.leaving:  # until it has drained, it would be counted twice
                    return None
                free = stage.elasticity and not any(near[index : index + 2])
                (movable if free else tied).update(stage.seats)
        busy = any(seat.claims for seat in self.seats)
        return None if busy else self._roster.best_move([s for s in self.seats if s in movable - tied])

    def move(self, old: Seat, node: str, cancelled: threading.Event) -> Seat:
        """A new worker on `node` takes all the stages of the old one, which then drains."""
        want = Want(replace(old.order, node=""), Tenancy("", 0), near_previous=True, alone=True)
        with self._extra_seat(_MOVING, want, node, cancelled) as new:
            if new.node != node:
                raise UnavailableError("The node that was meant for it has no room after all.")
            for placement in self.placements:
                for stage in (stage for stage in placement.stages if old in stage.seats):
                    self._join(placement, stage, new, cancelled)
                    self.set_routed(stage, old, False)
            return new

    def set_routed(self, stage: PlacedStage, seat: Seat, routed: bool) -> None:
        """Takes a replica off the routes so that it drains, or puts one that is draining back."""
        with self._lock:
            if seat not in stage.all_seats:
                return
            on, off = ([each for each in seats if each is not seat] for seats in (stage.seats, stage.leaving))
            # For a moment it is in both, so that a new neighbour cannot miss it.
            if routed:
                stage.seats, stage.leaving = [*on, seat], off
            else:
                stage.leaving, stage.seats = [*off, seat], on
            self._seats_changed()

    def drop_drained(self, traffic: Callable[[], Mapping[str, Traffic]]) -> None:
        """The worker of such a replica stops, unless another model is on it."""
        drained = []
        with self._lock:  # so the gateways have had the routes without it
            stages = [(key, s) for key, each in self._placements.items() for s in each.stages if s.leaving]
            now = traffic() if stages else {}
            for plan_id, stage in stages:
                needed = now[plan_id].workers if plan_id in now else ()
                drained += [(plan_id, seat) for seat in stage.leaving if seat.worker.info.id not in needed]
                stage.leaving = [seat for seat in stage.leaving if seat.worker.info.id in needed]
        for plan_id, seat in drained:
            seat.drop(plan_id)
            self._roster.trim(0, [seat])

    def trim(self, idle_seconds: float) -> None:
        self._roster.trim(idle_seconds)

    def close(self) -> None:
        self._closed = True
        self._roster.close()

    @contextlib.contextmanager
    def _extra_seat(
        self, plan_id: str, want: Want, beside: str, cancelled: threading.Event
    ) -> Iterator[Seat]:
        ((seat,),) = self._roster.claim(plan_id, [want], beside, extra=cancelled)
        try:
            yield seat
        finally:
            self._roster.release(plan_id, [seat])
            self._roster.trim(0, [seat])

    def _join(self, placement: Placement, stage: PlacedStage, seat: Seat, cancelled: threading.Event) -> None:
        """It is loaded and linked before it is routed."""
        assert stage.elasticity is not None
        try:
            seat.take(stage.elasticity.share, hand_back=False)
            with placement.joining:
                for neighbour in stage.neighbours:
                    for other in placement.stages[neighbour].all_seats:
                        seat.link_with(other)
                with self._lock:
                    if placement.wiring.plan_id not in self._placements or cancelled.is_set():
                        raise UnavailableError("The replica is no longer needed.")
                    stage.seats = [*stage.seats, seat]
            self._seats_changed()
        except Error:
            seat.drop(placement.wiring.plan_id)
            raise

    def _as_many_as_now(self, wants: Mapping[int, Want], wiring: Wiring, most: int) -> dict[int, Want]:
        """A new version takes over the load of the last, and must not have to grow into it."""
        for last in reversed(self._routes().values()):
            if (last.wiring.name, last.wiring.stage_backends) == (wiring.name, wiring.stage_backends):
                now = [min(len(replicas), most) for replicas in last.replicas]
                return {
                    index: replace(want, most=max(want.most, now[index])) for index, want in wants.items()
                }
        return dict(wants)

    def _routes(self) -> dict[str, Routes]:
        return self.inheritance.routes() | {each.wiring.plan_id: each.routes() for each in self.placements}

    def _announce(self) -> None:
        with self._lock:
            heirs = self.inheritance.seats
            in_use = [s for s in self.seats if s.shares or s.empty_since is not None or s in heirs]
            by_stage = (s for each in self.placements for stage in each.stages for s in stage.seats)
            seats = [seat for seat in dict.fromkeys([*by_stage, *in_use]) if seat in in_use]
            self._publish(
                RoutingTable(
                    next(self._versions),
                    self._routes(),
                    {seat.worker.info.id: seat.worker.address for seat in seats},
                    self._past_replacements + self._roster.replacements,
                )
            )

    def _seats_changed(self) -> None:
        try:
            if not self._closed:
                self._announce()
        except Error:  # with no gateway to take the routes, and none to come, there is nothing to repair
            if not self._durable:
                self.close()
