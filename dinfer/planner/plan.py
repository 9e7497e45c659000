"""The planner's result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.graph import Graph, Layer

MEM_COPY = "dinfer.MemCopy"
"""The operator that brings a tensor into a partition. Its attribute `source` is the producing partition."""


@dataclass(frozen=True, eq=False)
class Partition:
    """A subgraph on one backend."""

    index: int
    backend: str
    stage: int
    subgraph: Graph = field(repr=False)
    copies: tuple[Layer, ...] = field(repr=False)
    """One MemCopy layer for each input that another partition produces."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.copies + self.subgraph.layers


@dataclass(frozen=True)
class Stage:
    """The partitions that one worker runs."""

    backend: str
    partitions: tuple[int, ...]
    cost_share: float


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph = field(repr=False)
    """The whole model, as the optimizer left it."""
    partitions: tuple[Partition, ...]
    """Each comes after those that it reads from."""
    stages: tuple[Stage, ...]
    refusals: Mapping[str, Mapping[str, str]] = field(repr=False)
    """For each layer: why each backend that came first, by order or by hint, does not have it."""
    typical_bytes: Mapping[str, int] = field(repr=False)
    """The estimated size of each tensor that crosses a boundary."""
    notes: tuple[str, ...] = ()
    rewrites: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """For each of the optimizer's rewrites that did something: the layers that it changed or removed."""
