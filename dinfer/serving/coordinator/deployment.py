"""Puts plans on workers, and takes them off."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.errors import Error
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec, Wiring, wire
from dinfer.serving.coordinator.inheritance import Testament, fingerprint
from dinfer.serving.coordinator.loading import check_room, load, share_of
from dinfer.serving.coordinator.placed import Elasticity, PlacedStage, Placement
from dinfer.serving.coordinator.placement.assignment import Want
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.replicas import Replicas
from dinfer.serving.coordinator.routebook import Routebook
from dinfer.serving.coordinator.seat import Seat
from dinfer.serving.coordinator.staffing import Staffing
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.serving.gateway.table import RoutingTable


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
        self.remotes = pool.remotes
        self._pool, self._durable = pool, durable
        self._book = Routebook(pool, publish, inherited or RoutingTable(), durable)
        self._roster, self.inheritance = self._book.roster, self._book.inheritance
        self.replicas = Replicas(self._book)
        self._staffing = Staffing(pool, self._roster, {}, ())

    @property
    def placements(self) -> Sequence[Placement]:
        return list(self._book.placements.values())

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
            load(shares, stages, settings.fallback, warily=bool(self._book.placements))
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
            self._book.placements[wiring.plan_id] = Placement(wiring, placed, Testament(mark, tenancies))
            self._book.announce()
        except Error:
            self._book.placements.pop(wiring.plan_id, None)
            for seat in seats:
                seat.drop(wiring.plan_id, unload=wiring.plan_id not in self.inheritance)
            raise
        finally:
            self._roster.release(wiring.plan_id, seats)
        self.inheritance.release(wiring.plan_id, self.inheritance.retire(wiring.plan_id))
        return list(map(len, stages))

    def remove(self, plan_id: str) -> None:
        with self._book.lock:
            inherited, heirs = plan_id in self.inheritance, self.inheritance.retire(plan_id)
            placement = self._book.placements.pop(plan_id, None)
        if (placement or inherited) and not self._book.closed:
            self._book.announce()
            self.inheritance.release(plan_id, heirs)
            for seat in {seat for stage in placement.stages for seat in stage.all_seats} if placement else ():
                seat.drop(plan_id)

    def trim(self, idle_seconds: float) -> None:
        self._roster.trim(idle_seconds)

    def close(self) -> None:
        self._book.close()

    def _as_many_as_now(self, wants: Mapping[int, Want], wiring: Wiring, most: int) -> dict[int, Want]:
        """A new version takes over the load of the last, and must not have to grow into it."""
        for last in reversed(self._book.routes().values()):
            if (last.wiring.name, last.wiring.stage_backends) == (wiring.name, wiring.stage_backends):
                now = [min(len(replicas), most) for replicas in last.replicas]
                return {
                    index: replace(want, most=max(want.most, now[index])) for index, want in wants.items()
                }
        return dict(wants)
