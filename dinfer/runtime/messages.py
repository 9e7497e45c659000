"""What drivers and hosts say to each other, and the links that carry it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeAlias

from dinfer.errors import Error
from dinfer.graph import Array
from dinfer.runtime.caller import Caller
from dinfer.runtime.tracing import Trace
from dinfer.telemetry.spans import Span

LOCAL_DRIVER = "driver"
"""The id of the driver of a model whose hosts are all in its own process."""


class RequestId(NamedTuple):
    driver: str
    number: int
    attempt: int = 0


_NO_REQUEST = RequestId("", 0)


@dataclass(slots=True)
class Request:
    """What travels with every part of a request."""

    id: RequestId
    model: str
    version: str
    plan_id: str
    route: tuple[str, ...]
    """The host chosen for each stage."""
    outputs: tuple[str, ...]
    deadline: float | None = None
    """On this process's monotonic clock."""
    priority: int = 0
    """1 is the highest. 0 ranks last."""
    sequence: str = ""
    trace_context: str = ""
    """With any text here, hosts record spans."""
    watched: bool = False
    """Whether hosts tell the driver when they run it."""
    sequence_continues: bool = False
    """Whether the sequence has had a step before."""
    layers: bool = False
    """Whether the spans include layers."""
    caller: Caller | None = None
    """The thread that waits for the answer, if it is in this process."""


@dataclass(slots=True)
class Execute:
    """Some or all of one partition's inputs."""

    request: Request
    partition: int
    tensors: dict[str, Array]
    queue_ns: int = 0
    """What the request has spent so far on the longest path to here, as is `compute_ns`."""
    compute_ns: int = 0
    trace: Trace | None = None


@dataclass(slots=True)
class Result:
    id: RequestId
    tensors: dict[str, Array]
    queue_ns: int = 0
    compute_ns: int = 0
    trace: Trace | None = None


@dataclass(slots=True)
class Failure:
    id: RequestId
    error: Error
    host: str = ""
    spans: Sequence[Span] = ()


@dataclass(slots=True)
class Cancel:
    id: RequestId


@dataclass(slots=True)
class EndSequence:
    driver: str
    sequence: str


class Event(IntEnum):
    """As in workload.proto."""

    RUNNING = 1
    RAN = 2
    AVOID_ME = 3
    HEALTHY = 4
    LINK_LOST = 5
    PING = 6


@dataclass(slots=True)
class Notice:
    """What a host tells drivers of itself, or a driver's ping. `host` is the sender."""

    event: int
    host: str
    request: RequestId = _NO_REQUEST
    peer: str = ""


Message: TypeAlias = Execute | Result | Failure | Cancel | Notice | EndSequence


class Link(Protocol):
    """The way to a host or a driver. Within one process, each is its own link."""

    def send(self, message: Message) -> None:
        """Safe from any thread, and never waits."""

    def flush(self) -> None:
        """Waits, briefly, until what was sent has left this process."""


Links: TypeAlias = Mapping[str, Link]
"""By the id of the peer. One that is lost is absent."""
