"""What a user may ask of the planner, beyond an order of backends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.options.model import MemoryOptions, PartitionOptions, TuningOptions


@dataclass(frozen=True, kw_only=True)
class Constraints(MemoryOptions, PartitionOptions):
    pins: Mapping[str, str] = field(default_factory=dict)
    """Never None here. The first pattern that matches counts."""
    gateways: int = 1
    """Each has streams of its own, so a decoder's workers hold its cache this many times."""


@dataclass(frozen=True, kw_only=True)
class Tuning(TuningOptions):
    max_batch: int | None = None
    """The batch size that the model will be served with. With None, `auto` chooses one."""
