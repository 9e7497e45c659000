"""A profile's data, from which its views are made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dinfer.backend import Counter
from dinfer.runtime.telemetry.capture import Sample
from dinfer.runtime.telemetry.spans import Span


@dataclass(frozen=True)
class Worker:
    """A host, in this process or not, or the driver."""

    id: str
    name: str
    machine: str = ""
    pid: int = 0
    clock_offset_ns: int = 0
    """How far its clock is ahead of the driver's."""
    counters: Sequence[Counter] = ()
    """By id."""


@dataclass(frozen=True)
class Recording:
    """Its times are on the driver's clock, and count from the start of the profile."""

    model: str
    backends: Sequence[str]
    """Of each partition."""
    workers: Mapping[str, Worker]
    spans: Sequence[Span]
    """By their starts."""
    samples: Mapping[str, Sequence[Sample]]
    dropped_requests: int = 0
    dropped_samples: int = 0
