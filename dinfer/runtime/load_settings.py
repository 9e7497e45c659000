"""How a model is to be planned and loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinfer.passes import Optimization
from dinfer.planner.place import check_counts


@dataclass(frozen=True)
class LoadSettings:
    """Each is as the argument of `dinfer.load` or `dinfer.serve`."""

    backends: str | Sequence[str] | None = None
    options: Mapping[str, Any] | None = None
    stages: int | None = None
    threads: int | None = None
    replicas: int | None = None
    shapes: Mapping[str, Sequence[int]] | None = None
    optimization: Optimization = field(default_factory=Optimization)
    fallback: bool = True

    def __post_init__(self) -> None:
        check_counts(stages=self.stages, threads=self.threads, replicas=self.replicas)
