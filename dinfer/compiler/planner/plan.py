"""The planner's result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.backend.registry import BackendChoice
from dinfer.ir.graph import Graph, Layer

MEM_COPY = "dinfer.MemCopy"
"""The operator that brings a tensor into a partition. Its attribute `source` is the producing partition."""
WHOLE = "every layer"
"""The `layers` of a candidate for the whole model."""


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
    memory_bytes: int = 0
    """What a worker needs for it, as estimated."""
    memory_limit: int | None = None
    """What a worker has for all its models."""
    replicas: int | None = None
    threads: int | None = None
    workers: tuple[str, ...] = ()
    """The addresses of its standalone workers."""
    near_previous: bool = False
    """Whether it pays to have it on the host of the stage before."""
    seconds: float | None = None
    """For a request, if it was measured."""
    busy: float | None = None
    """The cores that it keeps busy meanwhile."""
    cache_bytes: int = 0
    """The part of `memory_bytes` that holds a decoder's cache, when every stream has its whole context."""
    copies_cache: bool = False
    """Whether each step makes that anew, because of the model's operators or of the backend."""


@dataclass(frozen=True)
class Candidate:
    """Something that `auto` tried."""

    backends: str
    layers: str
    seconds: float | None
    verdict: str
    chosen: bool = False


@dataclass(frozen=True)
class Prediction:
    latency_seconds: float
    requests_per_second: float


@dataclass(frozen=True)
class Findings:
    """What measuring showed."""

    goal: str | None
    tuning_seconds: float
    candidates: tuple[Candidate, ...] = ()
    predicted: Prediction | None = None
    replicated: Prediction | None = None
    """For the uncut model on its usual backends, with as many workers. None if it does not fit one."""
    cached: bool = False
    batch_rows: int | None = None
    """The batch that pays, for a server that is given no size."""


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
    backends: tuple[BackendChoice, ...] = field(default=(), repr=False)
    """A partition may fall back to those that come after its own."""
    findings: Findings | None = field(default=None, repr=False)
