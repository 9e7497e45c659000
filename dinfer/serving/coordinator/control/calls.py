"""The actions that call another process. Each has a time limit, and its outcome is a value or an Error."""

import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from dinfer.backend.registry import BackendChoice
from dinfer.errors import BackendError, Error, UnavailableError, brief
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.serving.coordinator.control.decisions import Action, RemoveGateway
from dinfer.serving.coordinator.control.desired import PlanSpec
from dinfer.serving.coordinator.control.observed import (
    Gateway,
    Health,
    Member,
    Observed,
    Phase,
    Process,
    Replica,
    State,
    Unwanted,
    Verdict,
    Worker,
    WorkerTotals,
)
from dinfer.serving.coordinator.placement.resources import Cluster
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Report, RoutingTable

logger = logging.getLogger(__name__)

_CRASHES_OF_A_NEW_PLAN, _CRASHES_OF_A_REPLICA = 3, 2
_LINK_PAUSE_SECONDS = 1.0

_Member = TypeVar("_Member", bound=Member)


class WorkerDied(UnavailableError):
    """While it loaded a plan."""


class Call(Action):
    seconds: ClassVar[float] = 30.0
    number = 0
    """That of the process. The call is cancelled when that is killed."""

    def begin(self, observed: Observed, now: float) -> None:
        observed.calls.add(type(self))

    @abstractmethod
    def end(self, observed: Observed, outcome: Any, now: float) -> None: ...


@dataclass(eq=False)
class ProbeNodes(Call):
    """Looks at the cluster's nodes, and at which of them can run these backends."""

    seconds = 60.0
    choices: Sequence[BackendChoice]
    for_gateways: bool

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        observed.node_probes.begun += 1

    def end(self, observed: Observed, outcome: Cluster | Error, now: float) -> None:
        observed.calls.remove(ProbeNodes)
        node_probes = observed.node_probes
        if isinstance(outcome, Error):
            node_probes.retry.fail(now)
            for plan in observed.plans.values():
                if plan.is_new and not plan.is_placed:
                    observed.fail(plan, outcome)
        else:
            node_probes.cluster, node_probes.number, node_probes.at = outcome, node_probes.begun, now
            node_probes.retry.reset()


@dataclass(eq=False)
class Measure(Call):
    numbers: Sequence[int]

    def end(self, observed: Observed, outcome: Mapping[int, WorkerTotals] | Error, now: float) -> None:
        observed.calls.remove(Measure)
        observed.totals, observed.measured_at = {} if isinstance(outcome, Error) else outcome, now


@dataclass(eq=False)
class Stop(Call):
    unwanted: Unwanted

    def begin(self, observed: Observed, now: float) -> None:
        observed.unwanted.remove(self.unwanted)

    def end(self, observed: Observed, outcome: Error | None, now: float) -> None:
        if outcome is not None:
            observed.unwanted.append(self.unwanted._replace(gently=False))


@dataclass(eq=False)
class MemberCall(Call, Generic[_Member]):
    """A member has one of each kind at a time. The outcome is ignored if its process has been given up."""

    member: _Member
    process: Process | None = field(init=False)
    began: float = field(init=False)

    def begin(self, observed: Observed, now: float) -> None:
        self.member.calls.add(type(self))
        self.number, self.process, self.began = self.member.number, self.member.process, now

    def end(self, observed: Observed, outcome: Any, now: float) -> None:
        self.member.calls.discard(type(self))
        if self.member.number == self.number:
            (self.failed if isinstance(outcome, Error) else self.succeeded)(observed, outcome, now)

    def succeeded(self, observed: Observed, outcome: Any, now: float) -> None:
        pass

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        """A worker may only be busy, with an engine that holds the GIL. Its watch tells if it is lost."""
        if isinstance(self.member, Worker):
            self.member.retry.fail(now)
        else:
            observed.suspect(self.member, now)


@dataclass(eq=False)
class Start(MemberCall[Member]):
    seconds = 900.0  # the launcher gives up sooner, and says why
    node: str
    ports: Addresses | None = None

    def begin(self, observed: Observed, now: float) -> None:
        member = self.member
        member.health, member.number, member.node = Health.STARTING, observed.next_number(), self.node
        super().begin(observed, now)

    def succeeded(self, observed: Observed, outcome: Process, now: float) -> None:
        member = self.member
        member.health, member.process, member.node, member.error = Health.UP, outcome, outcome.node, None
        member.retry.reset()
        if outcome.ports is not None:
            observed.ports[outcome.node] = outcome.ports
        if isinstance(member, Worker) and outcome.node != self.node:
            no_room = UnavailableError("The node that was meant for it has no room after all.")
            moved = [r for r in member.replicas.values() if r.replaces and not r.replaces.worker.is_leaving]
            observed.give_up(moved, no_room, now)

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        member, is_news = self.member, brief(error) != brief(self.member.error or "")
        observed.release(member)
        member.error = error
        member.retry.fail(now)
        if member.lost is not None and is_news:
            observed.tell(f"Cannot replace the {member} at {member.lost.address} yet: {brief(error)}", True)
        elif isinstance(member, Worker) and member.process is None:
            observed.give_up(list(member.replicas.values()), error, now)
        elif is_news and observed.catalogue is not None:
            observed.tell(f"Cannot start a {member} yet: {brief(error)}", warning=True)


class Watch(MemberCall[Worker]):
    """It only listens, until its link to the worker breaks, or the worker says why it is to stop."""

    seconds = math.inf

    def succeeded(self, observed: Observed, outcome: str | None, now: float) -> None:
        if outcome and self.process:
            observed.tell(
                f"The {self.member} at {self.process.address} is stopping, since {outcome}.", warning=True
            )
            self.member.is_leaving, self.member.last_node_probe = True, observed.node_probes.begun
        else:
            observed.suspect(self.member, now)

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        observed.suspect(self.member, now)


class Dismiss(MemberCall[Worker]):
    """Tells a worker that is leaving to wait for no successor."""

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        self.member.move_retry.fail(now)


class Probe(MemberCall[Member]):
    seconds = 15.0

    def succeeded(self, observed: Observed, outcome: Verdict, now: float) -> None:
        member = self.member
        member.retry.due = now + member.retry.first
        address = self.process.address if self.process else ""
        if outcome is Verdict.ISOLATED and member.verdict is not outcome:
            logger.warning("The %s at %s does not answer, and nor does any other node.", member, address)
        if outcome is Verdict.ALIVE:
            if member.verdict is Verdict.ISOLATED:
                logger.warning("The %s at %s answers again.", member, address)
            member.health, member.verdict = Health.UP, None
        elif outcome is Verdict.DEAD or self.began >= observed.awake_since:  # or the silence was our own
            member.verdict = outcome

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        self.member.verdict = None
        self.member.retry.fail(now)


@dataclass(eq=False)
class Load(MemberCall[Worker]):
    """The outcome has an Error or None for each plan that was tried. It may leave the last ones for later."""

    seconds = 3600.0  # a worker ends itself when a compilation hangs
    replicas: Sequence[Replica]
    sources: Sequence[Replica | None]
    """For each, the replica that gives it its weights. With None the coordinator does."""
    loads: Sequence[tuple[PlanSpec, Sequence[int], bool, str]] = field(init=False)
    """Each plan, its stages, whether it may hand layers back, and its source's address."""

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        self.member.loading = self.replicas
        self.loads = loads = []
        for replica, source in zip(self.replicas, self.sources, strict=True):
            plan, address = (
                replica.plan,
                source.worker.process.address if source and source.worker.process else "",
            )
            loads.append((plan.spec, replica.stages, plan.is_new and plan.spec.hand_back, address))
            if plan.is_new and all(each.state is State.PENDING for each in plan.replicas):
                logger.info("Loading %s", plan.spec.name)
            replica.state, replica.source = State.LOADING, source

    def end(self, observed: Observed, outcome: Sequence[Error | None] | Error, now: float) -> None:
        self.member.calls.discard(Load)
        self.member.loading = ()
        for replica in self.replicas:
            replica.source = None
            if replica.state is State.LOADING:
                replica.state = State.PENDING
        errors = [outcome] if isinstance(outcome, Error) else outcome
        for replica, error in zip(self.replicas, errors, strict=False):
            if isinstance(error, WorkerDied) and self.member.number == self.number:
                observed.suspect(self.member, now)
            if replica.state is State.PENDING and isinstance(error, WorkerDied):
                self._crashed(observed, replica, now)
            elif replica.state is State.PENDING and self.member.number == self.number:
                self._loaded(observed, replica) if error is None else _refused(observed, replica, error, now)

    def _loaded(self, observed: Observed, replica: Replica) -> None:
        replica.state, replica.problem, replica.crashes = State.LINKING, "", 0
        replica.retry.reset()
        for peer in [peer for peer, due in self.member.dials.items() if due < math.inf]:
            del self.member.dials[peer], peer.dials[self.member]  # so that it serves only after a new try
        if not self.member.was_used:
            self.member.was_used = True
            observed.change_routes()
        if replica.plan.is_new:
            states = [each.state for each in replica.plan.replicas]
            done = len(states) - states.count(State.PENDING) - states.count(State.LOADING)
            logger.info("Loading %s (%d of %d workers done)", replica.plan.spec.name, done, len(states))

    def _crashed(self, observed: Observed, replica: Replica, now: float) -> None:
        replica.crashes, name = replica.crashes + 1, replica.plan.spec.name
        if replica.plan.is_new and replica.crashes >= _CRASHES_OF_A_NEW_PLAN:
            observed.fail(replica.plan, BackendError(f"Workers crashed each time that they loaded {name!r}."))
        elif not replica.plan.is_new and replica.crashes >= _CRASHES_OF_A_REPLICA:
            error = BackendError(f"{name!r} is quarantined: workers crash when they load it.")
            _refused(observed, replica, error, now)
            replica.retry.due = now + replica.retry.longest


def _refused(observed: Observed, replica: Replica, error: Error, now: float) -> None:
    """The worker goes on without this plan, and tries again later."""
    if replica.is_spare or replica.plan.is_new:
        observed.give_up([replica], error, now)
        return
    if replica.problem != str(error):
        observed.tell(str(error), warning=True)
    replica.problem, replica.routed = str(error), None
    replica.retry.fail(now)
    observed.change_routes()


@dataclass(eq=False)
class Unload(MemberCall[Worker]):
    replicas: Sequence[Replica]

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        for replica in self.replicas:
            replica.state = State.UNLOADING

    def succeeded(self, observed: Observed, outcome: None, now: float) -> None:
        for replica in self.replicas:
            observed.discard(replica)


@dataclass(eq=False)
class Link(MemberCall[Worker]):
    """The outcome is False if either worker is away, and an Error if both answer but cannot be linked."""

    peer: Worker
    peer_number: int = field(init=False)

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        self.peer_number = self.peer.number
        self.member.dials[self.peer] = self.peer.dials[self.member] = math.inf

    def end(self, observed: Observed, outcome: bool | Error, now: float) -> None:
        worker, peer = self.member, self.peer
        if (worker.number, peer.number) != (self.number, self.peer_number):
            return
        for one, other in ((worker, peer), (peer, worker)):
            if outcome is True:
                del one.dials[other]
                one.peers.add(other)
            else:
                one.dials[other] = now + _LINK_PAUSE_SECONDS
            if isinstance(outcome, Error):
                joining = (each for each in one.replicas.values() if each.state is State.LINKING)
                observed.give_up([r for r in joining if r.plan.spec.id in other.replicas], outcome, now)


@dataclass(eq=False)
class Forget(MemberCall[Worker]):
    """Or the worker would go on dialling these."""

    addresses: Sequence[str]

    def succeeded(self, observed: Observed, outcome: None, now: float) -> None:
        self.member.to_forget.difference_update(self.addresses)


@dataclass(eq=False)
class Announce(MemberCall[Gateway]):
    """The outcome has an Error for each new plan that the gateway cannot reach."""

    table: RoutingTable
    catalogue: Catalogue | None

    def succeeded(self, observed: Observed, outcome: Mapping[str, Error], now: float) -> None:
        self.member.version, self.member.fault = self.table.version, None
        for plan_id, error in outcome.items():
            if (plan := observed.plans.get(plan_id)) and plan.phase is Phase.ROUTING:
                observed.fail(plan, error)

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        super().failed(observed, error, now)
        if not isinstance(error, UnavailableError):
            if self.member.fault is None:
                logger.warning("A gateway cannot take its routes: %s", brief(error))
            self.member.fault = error


@dataclass(eq=False)
class Poll(MemberCall[Gateway]):
    """Fetches a gateway's log, commands and traffic. It waits this long for the first two."""

    seconds = 4.0
    wait: float

    def succeeded(self, observed: Observed, outcome: Report, now: float) -> None:
        self.member.report = outcome

    def failed(self, observed: Observed, error: Error, now: float) -> None:
        observed.suspect(self.member, now)
        if self.member.health is Health.STOPPING:
            self.member.error = error


class DrainGateway(MemberCall[Gateway]):
    """Lets it finish its requests. One that is leaving by itself gets a successor meanwhile."""

    seconds = DRAIN_SECONDS + 2

    def begin(self, observed: Observed, now: float) -> None:
        super().begin(observed, now)
        self.member.health = Health.STOPPING
        if self.member.report.is_leaving:
            observed.tell(f"The gateway at {self.process and self.process.address} is leaving.")
            begun = observed.node_probes.begun
            observed.gateways.append(Gateway(node=self.member.node, lost=self.process, last_node_probe=begun))

    def end(self, observed: Observed, outcome: Error | None, now: float) -> None:
        RemoveGateway(self.member).begin(observed, now)
