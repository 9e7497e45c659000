"""Where one plan's stages are."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from dinfer.runtime.wiring import Wiring
from dinfer.serving.coordinator.placement.assignment import Want
from dinfer.serving.coordinator.seat import Seat, Share
from dinfer.serving.gateway.table import Routes


@dataclass(frozen=True)
class Elasticity:
    """What it takes to give a stage another replica, and how many it may have."""

    least: int
    most: int
    want: Want
    share: Share
    concurrency: int
    """The runs that one replica may have under way."""


@dataclass(eq=False)
class PlacedStage:
    seats: Sequence[Seat]
    """Those on its routes. This is replaced and never changed, as is `leaving`."""
    neighbours: Collection[int]
    """The stages that it sends tensors to, or gets some from."""
    elasticity: Elasticity | None = None
    """None on standalone workers."""
    leaving: Sequence[Seat] = ()
    """Those that are off its routes, and may still have its requests or sequences."""

    @property
    def all_seats(self) -> Sequence[Seat]:
        return (*self.seats, *self.leaving)


@dataclass(eq=False)
class Placement:
    wiring: Wiring
    stages: Sequence[PlacedStage]
    testament: object = None
    joining: threading.Lock = field(default_factory=threading.Lock)
    """So that new replicas of neighbouring stages do not miss each other."""

    def routes(self) -> Routes:
        replicas, problem = [], ""
        for seats in (stage.seats for stage in self.stages):
            found = [seat.unloadable.get(self.wiring.plan_id, "") for seat in seats]
            replicas.append([seat.worker.info.id for seat, why in zip(seats, found, strict=True) if not why])
            problem = problem or (found[0] if all(found) else "")
        return Routes(self.wiring, replicas, problem, self.testament)
