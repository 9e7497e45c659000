"""How a model is to be planned and loaded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.lineup import Lineup, line_up
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.settings import Constraints, Tuning, check_counts
from dinfer.errors import UsageError
from dinfer.ir.graph import Graph


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """Each is as the argument of `dinfer.load` or `dinfer.serve`."""

    backends: str | Sequence[str] | None = None
    options: Mapping[str, Any] | None = None
    stages: int | None = None
    threads: int | None = None
    replicas: int | None = None
    max_replicas: int | None = None
    """With this, each stage scales between `replicas` and it."""
    resources: Mapping[str, float] | None = None
    """What each worker of a backend asks Ray for, as in `{"mock.npu": 1}`."""
    shapes: Mapping[str, Sequence[int]] | None = None
    optimization: Optimization = field(default_factory=Optimization)
    fallback: bool = True
    constraints: Constraints = field(default_factory=Constraints)
    tuning: Tuning = field(default_factory=Tuning)
    saved: SavedPlan | None = None

    def __post_init__(self) -> None:
        check_counts(
            stages=self.stages, threads=self.threads, replicas=self.replicas, max_replicas=self.max_replicas
        )
        if self.max_replicas is not None and self.max_replicas < (self.replicas or 1):
            raise UsageError(
                f"The most replicas, {self.max_replicas}, are fewer than the least, {self.replicas}."
            )
        if (self.stages or 1) > (most := self.constraints.max_partitions or self.stages or 1):
            raise UsageError(f"{self.stages} stages need as many partitions, but the most allowed is {most}.")

    def line_up(self, graph: Graph, remote: Collection[str] = ()) -> Lineup:
        return line_up(graph, self.backends, self.options, remote, self.constraints.pins.values())


def replica_range(replicas: int | Sequence[int] | None) -> dict[str, Any]:
    """The settings for a number of replicas, or for the least and the most."""
    if not isinstance(replicas, tuple | list):
        return {"replicas": replicas, "max_replicas": None}
    if len(replicas) != 2:
        raise UsageError(f"Replicas are a number, or the least and the most; not {replicas!r}.")
    return {"replicas": replicas[0], "max_replicas": replicas[1]}
