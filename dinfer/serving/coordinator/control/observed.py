"""What a deployment is known to have. Only actions change it, on the loop's thread."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dinfer.backoff import Backoff
from dinfer.errors import Error, brief
from dinfer.runtime.wire.generated.workload_pb2 import WorkerInfo
from dinfer.serving.coordinator.control.desired import PlanSpec
from dinfer.serving.coordinator.placement.assignment import Usage
from dinfer.serving.coordinator.placement.resources import Cluster, WorkerSpec
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Event, Report

logger = logging.getLogger(__name__)

_MOST_EVENTS, _LONGEST_EVENT_BYTES = 50, 500


class Health(Enum):
    """Of a worker or a gateway."""

    DOWN = auto()
    STARTING = auto()
    UP = auto()
    SUSPECT = auto()
    """A call to it has failed. It is probed until it answers or is replaced."""
    STOPPING = auto()


class Verdict(Enum):
    """Of a probe."""

    ALIVE = auto()
    DEAD = auto()
    SILENT = auto()
    ISOLATED = auto()
    """No other node answers either, so it may be the coordinator that is cut off."""


class State(Enum):
    """Of a replica. It goes through these in order, and is PENDING again if its worker is replaced."""

    PENDING = auto()
    LOADING = auto()
    LINKING = auto()
    SERVING = auto()
    DRAINING = auto()
    UNLOADING = auto()


class Phase(Enum):
    """Of a plan."""

    LOADING = auto()
    ROUTING = auto()
    READY = auto()
    FAILED = auto()
    RETIRED = auto()


class Process(NamedTuple):
    """One that has started."""

    number: int
    address: str
    node: str
    id: str = ""
    """A worker's, by which routes name it."""
    plans: frozenset[str] = frozenset()
    """Those that a worker had when it was found."""
    ports: Addresses | None = None
    """A gateway's."""


class WorkerTotals(NamedTuple):
    when: float
    info: WorkerInfo
    device: str | None = None
    """Its name, if the worker has told it."""


class Unwanted(NamedTuple):
    """A process that is yet to be stopped."""

    number: int
    gently: bool
    version: int
    """That of the routes which gateways must have first."""


@dataclass(eq=False, kw_only=True)
class Member:
    """A worker or a gateway. It outlasts its processes: one that is lost gets a successor."""

    node: str = ""
    health: Health = Health.DOWN
    number: int = 0
    """That of its present process, or 0."""
    process: Process | None = None
    """The last that has started."""
    lost: Process | None = None
    """Until a successor has taken over from it."""
    unwell_since: float = 0.0
    verdict: Verdict | None = None
    error: Error | None = None
    """Why it could not be started."""
    last_node_probe: int = 0
    """It is started only by what a later probe of the nodes has found."""
    retry: Backoff = field(default_factory=lambda: Backoff(0.2, 2.0))
    calls: set[type] = field(default_factory=set)
    """The kinds of those that are under way."""


@dataclass(eq=False, kw_only=True)
class Gateway(Member):
    version: int = -1
    """That of the routes which it has."""
    report: Report = field(default_factory=Report)
    fault: Error | None = None
    """Why it cannot take new routes, although it answers."""

    def __str__(self) -> str:
        return "gateway"


@dataclass(eq=False, kw_only=True)
class Worker(Member):
    spec: WorkerSpec
    standalone: str = ""
    """Its address, if it is a `dinfer worker`."""
    replicas: dict[str, "Replica"] = field(default_factory=dict)
    """By plan id."""
    loading: Sequence["Replica"] = ()
    peers: set["Worker"] = field(default_factory=set)
    dials: dict["Worker", float] = field(default_factory=dict)
    """When to try each peer again. It is infinite while a try is under way."""
    to_forget: set[str] = field(default_factory=set)
    """The addresses of peers that are gone."""
    was_used: bool = False
    keep_until: float = 0.0
    is_leaving: bool = False
    """Whether its process has been told to stop, and serves only until it has a successor."""
    move_retry: Backoff = field(default_factory=lambda: Backoff(2.0, 30.0))

    def __str__(self) -> str:
        return f"worker for {self.spec.choice.name!r}"

    @property
    def usages(self) -> list[Usage]:
        return [usage for replica in self.replicas.values() for usage in replica.usages]

    @property
    def is_spare(self) -> bool:
        """Whether it is yet to start, and only for replicas that their plans can do without."""
        return self.process is None and all(replica.is_spare for replica in self.replicas.values())


@dataclass(eq=False)
class Replica:
    """What one worker has of one plan. Only a standalone worker has several stages of it."""

    plan: "PlanStatus"
    worker: Worker
    stages: Sequence[int]
    state: State = State.PENDING
    routed: Process | None = None
    """The process that the routes name. That may be lost, which gateways notice by themselves."""
    is_spare: bool = False
    """Whether it is being added to a plan that serves."""
    replaces: "Replica | None" = None
    """The one that drains when this one serves."""
    partners: set["Replica"] = field(default_factory=set)
    """Those of the neighbouring stages that it is to have links to."""
    source: "Replica | None" = None
    """While it loads, the one that it gets its weights from."""
    drains_from: int = 0
    """The first version of the routes that is without it."""
    problem: str = ""
    """Why it could not be loaded."""
    crashes: int = 0
    retry: Backoff = field(default_factory=lambda: Backoff(2.0, 300.0))

    @property
    def usages(self) -> list[Usage]:
        return [self.plan.spec.stages[index].request.usage for index in self.stages]

    @property
    def is_leaving(self) -> bool:
        return self.state is State.DRAINING or self.state is State.UNLOADING

    @property
    def is_intact(self) -> bool:
        """Whether it has served on the process that its worker has now, and that is up."""
        return self.worker.health is Health.UP and self.routed is self.worker.process

    @property
    def is_healthy(self) -> bool:
        return self.state is State.SERVING and self.worker.health is Health.UP


@dataclass(eq=False)
class PlanStatus:
    spec: PlanSpec
    phase: Phase = Phase.LOADING
    error: Error | None = None
    """Why it has failed, or else why a replica could last not be added."""
    stages: list[list[Replica]] = field(init=False)
    is_placed: bool = False
    is_routed: bool = False
    was_offered: bool = False
    version: int = 0
    """The first version of the routes that shows its phase."""
    last_node_probe: int = 0
    retry: Backoff = field(default_factory=lambda: Backoff(2.0, 300.0))
    """For spare replicas."""

    def __post_init__(self) -> None:
        self.stages = [[] for _ in self.spec.stages]

    @property
    def replicas(self) -> list[Replica]:
        return list(dict.fromkeys(replica for stage in self.stages for replica in stage))

    @property
    def is_new(self) -> bool:
        """A failure then is its own, where later it is only a replica's."""
        return self.phase is Phase.LOADING or self.phase is Phase.ROUTING

    def staying(self, index: int) -> list[Replica]:
        """The replicas that count for a stage."""
        return [each for each in self.stages[index] if not each.is_leaving and each.replaces is None]


@dataclass
class NodeProbes:
    """The looks at the cluster, which are numbered from 1."""

    cluster: Cluster = field(default_factory=lambda: Cluster({}))
    number: int = 0
    """That of the one which found it."""
    at: float = float("-inf")
    begun: int = 0
    retry: Backoff = field(default_factory=lambda: Backoff(0.5, 2.0))


@dataclass
class Observed:
    workers: list[Worker] = field(default_factory=list)
    gateways: list[Gateway] = field(default_factory=list)
    plans: dict[str, PlanStatus] = field(default_factory=dict)
    unsettled: dict[PlanStatus, None] = field(default_factory=dict)
    """The plans that may need something done, in order. Most rules look at no others."""
    catalogue: Catalogue | None = None
    version: int = 0
    """It rises whenever the routes or the catalogue change."""
    replacements: int = 0
    events: Sequence[Event] = ()
    node_probes: NodeProbes = field(default_factory=NodeProbes)
    unwanted: list[Unwanted] = field(default_factory=list)
    ports: dict[str, Addresses] = field(default_factory=dict)
    """Those of the last gateway on each node, which clients know."""
    totals: Mapping[int, WorkerTotals] = field(default_factory=dict)
    """By process number."""
    measured_at: float = float("-inf")
    awake_since: float = float("-inf")
    """When the coordinator itself last stood still."""
    move_retry: Backoff = field(default_factory=lambda: Backoff(8.0, 300.0))
    calls: set[type] = field(default_factory=set)
    last_number: int = 0

    @property
    def members(self) -> Iterator[Member]:
        yield from self.gateways
        yield from self.workers

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def change_routes(self) -> int:
        self.version += 1
        return self.version

    def record(self, text: str, warning: bool = False) -> None:
        """An event, for the status. One that recurs is kept once, so that it does not push the others out."""
        event = Event(time.time(), brief(text, _LONGEST_EVENT_BYTES), warning)
        repeats = bool(self.events) and self.events[-1].text == event.text
        self.events = (*self.events[: -1 if repeats else None], event)[-_MOST_EVENTS:]
        self.change_routes()

    def tell(self, text: str, warning: bool = False) -> None:
        """The same, with a line in the log."""
        logger.log(logging.WARNING if warning else logging.INFO, "%s", text)
        self.record(text, warning)

    def is_announced(self, version: int) -> bool:
        """A gateway that does not answer holds nobody up."""
        return all(each.version >= version for each in self.gateways if each.health is Health.UP)

    def unsettle(self, plan: PlanStatus) -> None:
        if self.plans.get(plan.spec.id) is plan:
            self.unsettled[plan] = None

    def add(self, replica: Replica) -> None:
        self.unsettle(replica.plan)
        replica.worker.replicas[replica.plan.spec.id] = replica
        for index in replica.stages:
            replica.plan.stages[index].append(replica)

    def discard(self, replica: Replica) -> None:
        if replica.worker.replicas.get(replica.plan.spec.id) is replica:
            self.unsettle(replica.plan)
            del replica.worker.replicas[replica.plan.spec.id]
            for index in replica.stages:
                replica.plan.stages[index].remove(replica)
            while replica.partners:
                replica.partners.pop().partners.discard(replica)
            if replica.routed is not None:
                self.change_routes()
            replica.state = State.UNLOADING

    def drain(self, replica: Replica, has_traffic: bool = True) -> None:
        self.unsettle(replica.plan)
        if replica.state is State.PENDING or replica.plan.spec.wiring is None:
            self.discard(replica)
        elif not replica.is_leaving:
            replica.state = State.DRAINING
            replica.drains_from = self.change_routes() if has_traffic and replica.routed else 0

    def withdraw(self, plan: PlanStatus) -> None:
        """For a plan that has no requests."""
        if plan.is_routed:
            plan.is_routed = False
            self.change_routes()
        for replica in plan.replicas:
            self.drain(replica, has_traffic=False)

    def fail(self, plan: PlanStatus, error: Error) -> None:
        """One that was adopted goes on serving."""
        plan.phase, plan.error = Phase.FAILED, error
        if not plan.was_offered:
            self.withdraw(plan)

    def give_up(self, replicas: Sequence[Replica], error: Error, now: float) -> None:
        """For replicas that cannot come up. Those that a plan in service needs are left to be tried again."""
        if any(replica.replaces for replica in replicas):
            self.move_retry.fail(now)
            self.tell(f"Cannot move a worker: {brief(error)}", warning=True)
        for replica in replicas:
            plan = replica.plan
            if replica.is_spare and not replica.is_leaving:
                self.drain(replica)
                if not replica.replaces:
                    plan.retry.fail(now)
                    plan.error = error
                    stage = f"stage {replica.stages[0]} of {plan.spec.name}"
                    self.tell(f"Cannot add a replica to {stage}: {brief(error)}", warning=True)
            elif plan.is_new:
                self.fail(plan, error)

    def suspect(self, member: Member, now: float) -> None:
        if member.health is Health.UP:
            member.health, member.unwell_since, member.verdict = Health.SUSPECT, now, None
            member.retry.due = min(member.retry.due, now + member.retry.first)

    def release(self, member: Member, gently: bool = False) -> None:
        """Parts a member from its process."""
        if member.number:
            self.unwanted.append(Unwanted(member.number, gently, self.version if gently else 0))
        member.health, member.number, member.verdict = Health.DOWN, 0, None
        member.last_node_probe = self.node_probes.begun
        if isinstance(member, Worker):
            for peer in (*member.peers, *member.dials):
                peer.peers.discard(member)
                peer.dials.pop(member, None)
                if member.process and not member.standalone:  # which will be back at the same address
                    peer.to_forget.add(member.process.address)
            member.peers, member.dials, member.to_forget = set(), {}, set()
            member.is_leaving = False
            member.move_retry.reset()
