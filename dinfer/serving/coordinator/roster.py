"""A deployment's seats. It finds some for each stage, and stops those that nothing needs."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.errors import UnavailableError
from dinfer.formatting import counted
from dinfer.serving.coordinator.placement.assignment import Seating, Want, choose_seats
from dinfer.serving.coordinator.placement.resources import (
    CPU,
    Cluster,
    Node,
    Order,
    Resources,
    less,
    shortage,
)
from dinfer.serving.coordinator.placement.spreading import best_move, home_for
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.seat import Seat
from dinfer.serving.coordinator.worker_client import WorkerClient

logger = logging.getLogger(__name__)


class Roster:
    """It is safe from any thread. A seat that is claimed for a plan is not stopped or given away."""

    def __init__(self, pool: WorkerPool, on_change: Callable[[], None]) -> None:
        self._pool, self._on_change = pool, on_change
        self._lock = threading.Lock()
        self._closed = False
        self._past_replacements = 0
        self._warnings: set[str] = set()
        standalone = [
            (Order(BackendChoice(name, worker.info.kind)), worker, "")
            for name, workers in pool.remotes.workers.items()
            for worker in workers
        ]
        self.seats: Sequence[Seat] = ()
        self.seats = [self._seat(*found) for found in (*standalone, *pool.adopt())]

    @property
    def replacements(self) -> int:
        return self._past_replacements + sum(seat.replacements for seat in self.seats)

    def claim(
        self,
        plan_id: str,
        wants: Sequence[Want],
        beside: str = "",
        patient: bool = True,
        extra: threading.Event | None = None,
    ) -> list[list[Seat]]:
        """The seats of each stage, until `release`. None of them is one that this plan has already.

        If `patient`, it waits for resources that other jobs hold, or that an autoscaler may add.
        With `extra` it waits for any, until that is set. It is set if other workers need the same.
        """
        cluster = self._pool.cluster([want.order.choice for want in wants], patient=not extra)
        with self._lock:
            seating = self._choose(plan_id, wants, beside, cluster, patient and not extra)
            # An autoscaler goes by resources. It knows nothing of the backends that a node can run.
            may_come = patient and cluster and cluster.may_grow and all(o.resources for o in seating.unmet)
            if seating.unmet and cluster and not extra and not may_come:
                raise UnavailableError(
                    shortage(seating.unmet[0], seating.unmet.count(seating.unmet[0]), cluster)
                )
            for want, found in zip(wants, seating.stages, strict=True):
                for seat in found:
                    if isinstance(seat, Seat):
                        seat.claims[plan_id] = want.tenancy
            self._strike_off(seating.evicted)
        stages = [[seat for seat in found if isinstance(seat, Seat)] for found in seating.stages]
        try:
            self._vacate(seating.evicted)
            if seating.unmet and cluster and not extra:
                logger.warning("Waiting for Ray to add a node. %s", shortage(seating.unmet[0], 1, cluster))
            return self._start_the_rest(plan_id, wants, seating, extra)
        except BaseException:
            self.release(plan_id, [seat for seats in stages for seat in seats])
            raise

    def claim_any(self, plan_id: str, want: Want) -> list[Seat]:
        """Those with this order's backend and needs, the emptiest first. It starts none."""
        with self._lock:
            alike = (want.order.choice, want.order.needs)
            seats = [seat for seat in self.seats if (seat.order.choice, seat.order.needs) == alike]
            for seat in seats:
                seat.claims[plan_id] = want.tenancy
        return sorted(seats, key=lambda seat: seat.memory_bytes)

    def release(self, plan_id: str, seats: Collection[Seat]) -> None:
        with self._lock:
            for seat in seats:
                seat.claims.pop(plan_id, None)

    def trim(self, idle_seconds: float, among: Collection[Seat] | None = None) -> None:
        """Stops the workers that never had a partition, and those that have had none for this long."""
        now = time.monotonic()
        with self._lock:
            idle = [
                seat
                for seat in self.seats
                if not seat.tenancies and not seat.worker.standalone and (among is None or seat in among)
                if seat.empty_since is None or now - seat.empty_since >= idle_seconds
            ]
            self._strike_off(idle)
        self._vacate(idle)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for seat in self.seats:
            seat.close()

    def warn_once(self, sentence: str) -> None:
        """Every model of a folder would say the same."""
        if sentence not in self._warnings:
            self._warnings.add(sentence)
            logger.warning("%s", sentence)

    def best_move(self, movable: Collection[Seat]) -> tuple[Seat, str] | None:
        choices = {seat.order.choice.name: seat.order.choice for seat in movable}
        cluster = self._pool.cluster(list(choices.values()), patient=False)
        working = [seat for seat in self.seats if seat.tenancies]
        return best_move(movable, working, cluster) if cluster else None

    def _seat(self, order: Order, worker: WorkerClient, node: str) -> Seat:
        return Seat(order, worker, node, self._pool, self._on_change, self._find_home)

    def _find_home(self, seat: Seat) -> str:
        cluster = self._pool.cluster([seat.order.choice], patient=False)
        seat.node = (
            home_for(seat, self.seats, cluster) if cluster else ""
        )  # so the next to ask counts it there
        return seat.node

    def _choose(
        self, plan_id: str, wants: Sequence[Want], beside: str, cluster: Cluster | None, patient: bool
    ) -> Seating[Seat]:
        started = [seat for seat in self.seats if not seat.worker.standalone]
        others = [seat for seat in started if plan_id not in seat.shares and plan_id not in seat.claims]
        if cluster is None:  # there is room for anything, and nowhere to be near
            boundless = {name: float("inf") for want in wants for name in (CPU, *want.order.resources)}
            cluster = Cluster({"": Node(boundless, boundless)})
        # What Ray calls free may be a moment old, but what these workers hold is known.
        unheld: dict[str, Resources] = {key: node.total for key, node in cluster.nodes.items()}
        for seat in started:
            if seat.node in unheld:
                unheld[seat.node] = less(unheld[seat.node], seat.order.resources)
        free = {
            key: {name: min(amount, node.free.get(name, 0)) for name, amount in unheld[key].items()}
            for key, node in cluster.nodes.items()
        }
        own = [seat for seat in started if seat not in others]
        seating = choose_seats(wants, others, free, beside, cluster.barred, own)
        if seating.unmet and patient:
            return choose_seats(
                [replace(want, most=want.least) for want in wants],
                others,
                unheld,
                beside,
                cluster.barred,
                own,
            )
        return seating

    def _start_the_rest(
        self, plan_id: str, wants: Sequence[Want], seating: Seating[Seat], extra: threading.Event | None
    ) -> list[list[Seat]]:
        orders = [order for found in seating.stages for order in found if isinstance(order, Order)]
        if orders and not extra:
            logger.info("Starting %s", counted(len(orders), "worker"))
        started = iter(self._pool.start(orders, extra, yielding=extra is not None))
        stages: list[list[Seat]] = [[] for _ in wants]
        with self._lock:
            for want, found, seats in zip(wants, seating.stages, stages, strict=True):
                for seat in found:
                    if isinstance(seat, Order):
                        seat = self._seat(seat, *next(started))
                        seat.claims[plan_id] = want.tenancy
                        self.seats = [*self.seats, seat]
                    seats.append(seat)
            closed = self._closed
        if closed:
            self.close()
            raise UnavailableError("The server is stopping.")
        return stages

    def _strike_off(self, seats: Collection[Seat]) -> None:
        self._past_replacements += sum(seat.replacements for seat in seats)
        self.seats = [seat for seat in self.seats if seat not in seats]

    def _vacate(self, seats: Collection[Seat]) -> None:
        if seats:
            self._on_change()
        for seat in seats:
            seat.vacate()
