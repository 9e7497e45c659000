"""Which plans are on which seats. It publishes that as routes."""

import itertools
import threading
from collections.abc import Callable

from dinfer.errors import Error
from dinfer.serving.coordinator.inheritance import Inheritance
from dinfer.serving.coordinator.placed import Placement
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.roster import Roster
from dinfer.serving.gateway.table import Routes, RoutingTable


class Routebook:
    def __init__(
        self,
        pool: WorkerPool,
        publish: Callable[[RoutingTable], None],
        inherited: RoutingTable,
        durable: bool,
    ) -> None:
        self.closed = False
        self.lock = threading.RLock()
        """One change of routes at a time. No seat is loaded or dropped while it is held."""
        self.placements: dict[str, Placement] = {}
        self._publish, self._durable = publish, durable
        self._versions = itertools.count(inherited.version + 1)
        self._past_replacements = inherited.replacements
        with self.lock:  # a seat may be repaired at once
            self.roster = Roster(pool, self.seats_changed)
            self.inheritance = Inheritance(inherited.plans, self.roster.seats)

    def routes(self) -> dict[str, Routes]:
        placements = list(self.placements.values())
        return self.inheritance.routes() | {each.wiring.plan_id: each.routes() for each in placements}

    def announce(self) -> None:
        with self.lock:
            heirs, placements = self.inheritance.seats, list(self.placements.values())
            in_use = [s for s in self.roster.seats if s.shares or s.empty_since is not None or s in heirs]
            by_stage = (s for each in placements for stage in each.stages for s in stage.seats)
            seats = [seat for seat in dict.fromkeys([*by_stage, *in_use]) if seat in in_use]
            self._publish(
                RoutingTable(
                    next(self._versions),
                    self.routes(),
                    {seat.worker.info.id: seat.worker.address for seat in seats},
                    self._past_replacements + self.roster.replacements,
                )
            )

    def seats_changed(self) -> None:
        try:
            if not self.closed:
                self.announce()
        except Error:  # with no gateway to take the routes, and none to come, there is nothing to repair
            if not self._durable:
                self.close()

    def close(self) -> None:
        self.closed = True
        self.roster.close()
