"""What a user may ask of the planner, beyond an order of backends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dinfer.errors import UsageError

GOALS = ("latency", "throughput")
DEFAULT_TUNE_SECONDS = 20.0


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r}.")


@dataclass(frozen=True, kw_only=True)
class Constraints:
    pins: Mapping[str, str] = field(default_factory=dict)
    """From a pattern for layers' names or operators, to a backend. The first that matches counts."""
    keep_slivers: bool = False
    max_partitions: int | None = None
    worker_memory: int | None = None

    def __post_init__(self) -> None:
        check_counts(max_partitions=self.max_partitions, worker_memory=self.worker_memory)
        pins = self.pins
        if not isinstance(pins, Mapping) or not all(isinstance(x, str) for x in (*pins, *pins.values())):
            raise UsageError(f"Pins map patterns to backends, as in {{'Conv*': 'mock'}}; not {pins!r}.")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    goal: str | None = None
    seconds: float = DEFAULT_TUNE_SECONDS
    samples: Sequence[Mapping[str, Any]] = ()
    tolerance: float | None = None
    """As a share of an output's peak."""
    max_batch: int | None = None
    """The batch size that the model will be served with. With None, `auto` chooses one."""

    def __post_init__(self) -> None:
        if self.goal not in (None, *GOALS):
            raise UsageError(f"The goal is latency or throughput, not {self.goal!r}.")
        for name, value in (("The time for tuning", self.seconds), ("The tolerance", self.tolerance or 0)):
            if not isinstance(value, int | float) or not 0 <= value < float("inf"):
                raise UsageError(f"{name} must be a finite number of 0 or more, not {value!r}.")
        if not isinstance(self.samples, Mapping | list | tuple):
            raise UsageError(f"Samples are a list of inputs by name, not a {type(self.samples).__name__}.")
        samples = (self.samples,) if isinstance(self.samples, Mapping) else tuple(self.samples)
        object.__setattr__(self, "samples", samples)
