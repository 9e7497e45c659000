"""The routes that the coordinator publishes to a gateway."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dinfer.runtime.wire.address import is_loopback, split_address
from dinfer.runtime.wiring import Wiring


@dataclass(frozen=True)
class Routes:
    wiring: Wiring
    replicas: Sequence[Sequence[str]]
    """For each stage, the ids of the workers that have its partitions."""
    problem: str = ""
    """Set if a stage has no worker that could load it."""
    for_adoption: object = None
    """For the next coordinator. A gateway only keeps it."""
    partners: Mapping[str, Mapping[int, Sequence[str]]] = field(default_factory=dict)
    """For a worker and a later stage, the workers there that it has links to, unless that is all of them."""


class Event(NamedTuple):
    time: float
    text: str
    warning: bool


@dataclass(frozen=True)
class RoutingTable:
    version: int = 0
    plans: Mapping[str, Routes] = field(default_factory=dict)
    """By plan id. Beside those on offer, these are the ones that are warming up or draining."""
    workers: Mapping[str, str] = field(default_factory=dict)
    """Each worker's address, by its id."""
    replacements: int = 0
    events: Sequence[Event] = ()
    """The latest. Here they reach every gateway, and the next coordinator."""
    unreplaced: Mapping[str, str] = field(default_factory=dict)
    """Why a lost worker's successor cannot start, by the lost one's id."""

    @property
    def machines(self) -> Mapping[str, str]:
        """Each worker's. Two pods on one node share no memory, and nor do they share an address."""
        return {worker: split_address(address)[0] for worker, address in self.workers.items()}

    @property
    def is_for_a_cluster(self) -> bool:
        """Whether other machines can reach its workers."""
        return not all(map(is_loopback, self.machines.values()))


@dataclass(frozen=True)
class Traffic:
    """What a gateway has under way for one plan."""

    requests: int
    workers: Collection[str]
    """Those that its requests and sequences still need."""


@dataclass(frozen=True)
class Report:
    """A gateway's traffic at one moment, when it had this version of the routes."""

    version: int = -1
    traffic: Mapping[str, Traffic] = field(default_factory=dict)
    """By plan id, of those that have a request or a sequence."""
    is_leaving: bool = False
    """Whether it has been told to stop, and has given up its ports."""
