"""How a model is to be planned and loaded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.lineup import Lineup, line_up
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.settings import Constraints, Tuning
from dinfer.errors import UsageError
from dinfer.ir.graph import Graph
from dinfer.options.declaring import Group, declared
from dinfer.options.model import BackendOptions, GenerationOptions, LoadOptions


@dataclass(frozen=True, kw_only=True)
class LoadSettings(GenerationOptions, BackendOptions):
    """The options of `dinfer.load` and `dinfer.serve`, arranged by the part that uses them."""

    replicas: int | None = None
    max_replicas: int | None = None
    """With this, each stage scales between `replicas` and it."""
    resources: Mapping[str, float] | None = None
    environment: str | None = None
    optimization: Optimization = field(default_factory=Optimization)
    constraints: Constraints = field(default_factory=Constraints)
    tuning: Tuning = field(default_factory=Tuning)
    saved: SavedPlan | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.max_replicas < (self.replicas or 1):
            raise UsageError(
                f"The most replicas, {self.max_replicas}, are fewer than the least, {self.replicas}."
            )
        if (self.stages or 1) > (most := self.constraints.max_partitions or self.stages or 1):
            raise UsageError(f"{self.stages} stages need as many partitions, but the most allowed is {most}.")

    @classmethod
    def of(cls, options: Group, /, **others: Any) -> Self:
        values = vars(options) | others
        return cls().overridden(values | replica_range(values.get("replicas")))

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """With these options, by name. It leaves out those that are not about loading."""
        optimization = Optimization(
            values.get("optimize", self.optimization.enabled), values.get("fp16", self.optimization.fp16)
        )
        constraints = Constraints.among(values)
        constraints["pins"] = values.get("pins", self.constraints.pins) or {}
        return replace(
            self,
            **self.among(values),
            optimization=optimization,
            constraints=replace(self.constraints, **constraints),
            tuning=replace(self.tuning, **Tuning.among(values)),
        )

    def settled_by_a_saved_plan(self) -> list[str]:
        """The options that are given, but that a saved plan has made its own choice of."""
        values = vars(self) | vars(self.constraints) | vars(self.tuning)
        values |= {"optimize": self.optimization.enabled, "fp16": self.optimization.fp16}
        return [
            name
            for name, option in declared(LoadOptions).items()
            if option.in_saved_plan and (values[name] or None) != (option.default or None)
        ]

    def line_up(self, graph: Graph, remote: Collection[str] = ()) -> Lineup:
        return line_up(graph, self.backends, self.options, remote, self.constraints.pins.values())


def replica_range(replicas: int | Sequence[int] | None) -> dict[str, Any]:
    """The settings for a number of replicas, or for the least and the most."""
    least, most = replicas if isinstance(replicas, Sequence) else (replicas, None)
    return {"replicas": least, "max_replicas": most}
