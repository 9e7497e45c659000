"""Adds, moves and drains the replicas of plans that are in service."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from dinfer.errors import Error, UnavailableError
from dinfer.serving.coordinator.placed import PlacedStage, Placement
from dinfer.serving.coordinator.placement.assignment import Tenancy, Want
from dinfer.serving.coordinator.placement.resources import CPU
from dinfer.serving.coordinator.routebook import Routebook
from dinfer.serving.coordinator.seat import Seat
from dinfer.serving.gateway.table import Traffic

_MOVING = "moving"  # in place of a plan's id


class Replicas:
    """It is safe from any thread."""

    def __init__(self, book: Routebook) -> None:
        self._book, self._roster, self._placements = book, book.roster, book.placements

    def add(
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
        for stages in (placement.stages for placement in list(self._placements.values())):
            near = [bool(stage.elasticity and stage.elasticity.want.near_previous) for stage in stages]
            for index, stage in enumerate(stages):
                if stage.leaving:  # until it has drained, it would be counted twice
                    return None
                free = stage.elasticity and not any(near[index : index + 2])
                (movable if free else tied).update(stage.seats)
        busy = any(seat.claims for seat in self._roster.seats)
        return (
            None if busy else self._roster.best_move([s for s in self._roster.seats if s in movable - tied])
        )

    def move(self, old: Seat, node: str, cancelled: threading.Event) -> Seat:
        """A new worker on `node` takes all the stages of the old one, which then drains."""
        want = Want(replace(old.order, node=""), Tenancy("", 0), near_previous=True, alone=True)
        with self._extra_seat(_MOVING, want, node, cancelled) as new:
            if new.node != node:
                raise UnavailableError("The node that was meant for it has no room after all.")
            for placement in list(self._placements.values()):
                for stage in (stage for stage in placement.stages if old in stage.seats):
                    self._join(placement, stage, new, cancelled)
                    self.set_routed(stage, old, False)
            return new

    def set_routed(self, stage: PlacedStage, seat: Seat, routed: bool) -> None:
        """Takes a replica off the routes so that it drains, or puts one that is draining back."""
        with self._book.lock:
            if seat not in stage.all_seats:
                return
            on, off = ([each for each in seats if each is not seat] for seats in (stage.seats, stage.leaving))
            # For a moment it is in both, so that a new neighbour cannot miss it.
            if routed:
                stage.seats, stage.leaving = [*on, seat], off
            else:
                stage.leaving, stage.seats = [*off, seat], on
            self._book.seats_changed()

    def drop_drained(self, traffic: Callable[[], Mapping[str, Traffic]]) -> None:
        """The worker of such a replica stops, unless another model is on it."""
        drained = []
        with self._book.lock:  # so the gateways have had the routes without it
            stages = [
                (key, s) for key, each in self._placements.copy().items() for s in each.stages if s.leaving
            ]
            now = traffic() if stages else {}
            for plan_id, stage in stages:
                needed = now[plan_id].workers if plan_id in now else ()
                drained += [(plan_id, seat) for seat in stage.leaving if seat.worker.info.id not in needed]
                stage.leaving = [seat for seat in stage.leaving if seat.worker.info.id in needed]
        for plan_id, seat in drained:
            seat.drop(plan_id)
            self._roster.trim(0, [seat])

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
                with self._book.lock:
                    if placement.wiring.plan_id not in self._placements or cancelled.is_set():
                        raise UnavailableError("The replica is no longer needed.")
                    stage.seats = [*stage.seats, seat]
            self._book.seats_changed()
        except Error:
            seat.drop(placement.wiring.plan_id)
            raise
