"""What a deployment is meant to have. The model manager and the autoscaler write it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from dinfer.runtime.wiring import PartitionSpec, Wiring
from dinfer.serving.coordinator.placement.assignment import PlacementRequest
from dinfer.serving.gateway.catalogue import Catalogue


class Scaling(NamedTuple):
    """The range within which the autoscaler keeps a stage."""

    least: int
    most: int
    concurrency: int
    """The runs that one replica may have under way."""
    may_reserve_cores: bool
    """False if the user has said how many it asks for."""


@dataclass(frozen=True)
class StageSpec:
    request: PlacementRequest
    threads: int = 1
    neighbours: frozenset[int] = frozenset()
    """The stages that it sends tensors to, or gets some from."""
    standalone: Sequence[str] = ()
    """The addresses of its workers, if Ray does not start them."""
    scaling: Scaling | None = None
    weight_bytes: int = 0


@dataclass(frozen=True, eq=False)
class PlanSpec:
    id: str
    stages: Sequence[StageSpec]
    wiring: Wiring | None = None
    """With none it is a reservation, which only keeps a worker for the planner's questions."""
    partitions: Sequence[Sequence[PartitionSpec]] | None = None
    """By stage. An adopted plan has none, so it serves where it is but cannot be loaded anywhere."""
    fingerprint: str = ""
    """Set if another coordinator may adopt it."""
    hand_back: bool = False
    """Whether its first load may fail with the layers to plan again."""
    is_patient: bool = True
    """Whether it waits for resources that other jobs hold, or that Ray's autoscaler may add."""

    @property
    def name(self) -> str:
        return self.wiring.name if self.wiring else self.id

    @property
    def is_adopted(self) -> bool:
        return self.wiring is not None and self.partitions is None

    @cached_property
    def for_adoption(self) -> "PlanSpec | None":
        return replace(self, partitions=None) if self.fingerprint else None

    def with_request(self, index: int, request: PlacementRequest) -> "PlanSpec":
        stages = [
            replace(each, request=request) if i == index else each for i, each in enumerate(self.stages)
        ]
        return replace(self, stages=stages)


@dataclass
class Desired:
    plans: dict[str, PlanSpec] = field(default_factory=dict)
    """By id. One that is taken out goes on serving until it has drained."""
    catalogue: Catalogue | None = None
    """None until the first models have been loaded."""
    gateways: int = 1
    is_planning: bool = True
    """Idle workers are kept meanwhile, since the next plan may use them."""
    is_balanced: bool = False
    """Whether workers are moved to even out a cluster's nodes."""
    sample_seconds: float | None = None
    """How often the autoscaler wants the workers' totals."""
