"""The actions that only change the coordinator's own records, and so are over at once."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dinfer.errors import Error
from dinfer.formatting import counted
from dinfer.serving.coordinator.control.desired import PlanSpec
from dinfer.serving.coordinator.control.observed import (
    Gateway,
    Health,
    Member,
    Observed,
    Phase,
    PlanStatus,
    Replica,
    State,
    Worker,
)
from dinfer.serving.coordinator.placement.resources import WorkerSpec
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.table import Report

logger = logging.getLogger(__name__)

# A worker with no model is kept for this long, since it still has the weights of its last ones.
IDLE_WORKER_SECONDS = 300.0


class Action(ABC):
    @abstractmethod
    def begin(self, observed: Observed, now: float) -> None: ...


@dataclass
class Accept(Action):
    """A plan that is new, or has other numbers of replicas, or takes over from an adopted one."""

    spec: PlanSpec

    def begin(self, observed: Observed, now: float) -> None:
        plan = observed.plans.setdefault(self.spec.id, PlanStatus(self.spec))
        if self.spec.is_adopted:
            plan.phase = Phase.READY
        elif plan.spec.is_adopted:
            plan.phase, plan.is_placed = Phase.LOADING, False
        plan.spec, plan.last_node_probe = self.spec, observed.node_probes.begun
        observed.unsettle(plan)


@dataclass
class Offer(Action):
    catalogue: Catalogue

    def begin(self, observed: Observed, now: float) -> None:
        observed.catalogue = self.catalogue
        observed.change_routes()
        for offer in self.catalogue.offers:
            observed.plans[offer.plan_id].was_offered = True


@dataclass
class Advance(Action):
    plan: PlanStatus
    phase: Phase

    def begin(self, observed: Observed, now: float) -> None:
        if self.phase is Phase.ROUTING:
            self.plan.is_routed = True
            observed.change_routes()
        self.plan.phase, self.plan.version = self.phase, observed.version


@dataclass
class Settle(Action):
    plan: PlanStatus

    def begin(self, observed: Observed, now: float) -> None:
        del observed.unsettled[self.plan]


@dataclass
class Fail(Action):
    plan: PlanStatus
    error: Error

    def begin(self, observed: Observed, now: float) -> None:
        observed.fail(self.plan, self.error)


@dataclass
class Withdraw(Action):
    """A plan that is no longer wanted, and has no requests."""

    plan: PlanStatus

    def begin(self, observed: Observed, now: float) -> None:
        for replica in self.plan.replicas if self.plan.was_offered else ():
            replica.worker.keep_until = now + IDLE_WORKER_SECONDS
        observed.withdraw(self.plan)
        del observed.plans[self.plan.spec.id]
        observed.unsettled.pop(self.plan, None)


@dataclass
class Place(Action):
    plan: PlanStatus
    stages: Mapping[int, Sequence[Worker | WorkerSpec]]
    """For each stage, the workers that get a replica. A spec stands for a new one."""
    evicted: Sequence[Worker] = ()
    warning: str = ""

    def begin(self, observed: Observed, now: float) -> None:
        for worker in self.evicted:
            RemoveWorker(worker).begin(observed, now)
        stages: dict[Worker, list[int]] = {}
        for index, chosen in self.stages.items():
            for each in chosen:
                worker = each if isinstance(each, Worker) else Worker(spec=each, node=each.node)
                stages.setdefault(worker, []).append(index)
        observed.workers += (new := [worker for worker in stages if worker not in observed.workers])
        for worker, indices in stages.items():
            observed.add(Replica(self.plan, worker, indices, is_spare=not self.plan.is_new))
        self.plan.is_placed = True
        if self.warning:
            logger.warning("%s", self.warning)
        if new and self.plan.is_new:
            logger.info("Starting %s", counted(len(new), "worker"))


@dataclass
class Move(Action):
    """A new worker on `node` takes over these replicas. With no node, it waits for one."""

    worker: Worker
    node: str
    replicas: Sequence[Replica]

    def begin(self, observed: Observed, now: float) -> None:
        observed.workers.append(new := Worker(spec=self.worker.spec, node=self.node))
        self.worker.move_retry.fail(now)  # the pause before another try, should this one fail
        for old in self.replicas:
            observed.add(Replica(old.plan, new, old.stages, is_spare=True, replaces=old))


@dataclass
class Pair(Action):
    """Makes replicas of neighbouring stages partners."""

    pairs: Sequence[tuple[Replica, Replica]]

    def begin(self, observed: Observed, now: float) -> None:
        for one, other in self.pairs:
            one.partners.add(other)
            other.partners.add(one)
        if any(one.routed and other.routed for one, other in self.pairs):
            observed.change_routes()


@dataclass
class Serve(Action):
    """Routes a replica that is loaded and linked, or puts back one that is draining."""

    replica: Replica

    def begin(self, observed: Observed, now: float) -> None:
        replica, plan, worker = self.replica, self.replica.plan, self.replica.worker
        is_added, old = replica.is_spare or replica.is_leaving, replica.replaces
        replica.state, replica.routed = State.SERVING, worker.process
        replica.is_spare, replica.replaces = False, None
        if plan.is_routed:
            observed.change_routes()
        if old is not None:
            old.worker.keep_until = 0
            observed.drain(old)
            if old.routed and worker.process and not any(each.replaces for each in worker.replicas.values()):
                observed.tell(f"Moved a {worker} from {old.routed.address} to {worker.process.address}.")
                observed.move_retry.reset()
        elif is_added:
            plan.retry.reset()
            observed.tell(_scaled(replica, "up"))


@dataclass
class Drain(Action):
    replica: Replica

    def begin(self, observed: Observed, now: float) -> None:
        self.replica.worker.keep_until = 0
        observed.drain(self.replica)
        if self.replica.routed:
            observed.tell(_scaled(self.replica, "down"))


def _scaled(replica: Replica, direction: str) -> str:
    plan, index = replica.plan, replica.stages[0]
    count = counted(sum(each.routed is not None for each in plan.staying(index)), "replica")
    return f"Scaled stage {index} of {plan.spec.name} {direction} to {count}."


@dataclass
class Replace(Action):
    """Gives a process up. Its member is then started like a new one."""

    member: Member

    def begin(self, observed: Observed, now: float) -> None:
        member = self.member
        assert member.process is not None
        is_planned = isinstance(member, Worker) and member.is_leaving
        which = f"{member} at {member.process.address}"
        observed.tell(f"The {which} has stopped." if is_planned else f"Lost the {which}.", warning=True)
        member.lost = member.lost or member.process
        member.retry.reset()
        observed.release(member)
        if isinstance(member, Gateway):
            member.version, member.report = -1, Report()
        for replica in list(member.replicas.values()) if isinstance(member, Worker) else ():
            if replica.is_leaving:
                observed.discard(replica)
            else:
                replica.state = State.PENDING
                observed.unsettle(replica.plan)


@dataclass
class TakeOver(Action):
    """The successor of a lost process has all that it can have."""

    member: Member

    def begin(self, observed: Observed, now: float) -> None:
        member, lost, process = self.member, self.member.lost, self.member.process
        assert lost is not None
        assert process is not None
        member.lost = None
        # A standalone worker may only have been away.
        if isinstance(member, Worker) and (process.id != lost.id or member.replicas.keys() - process.plans):
            observed.replacements += 1
            observed.change_routes()
        observed.tell(f"The {member} at {process.address} has taken over.", warning=True)


@dataclass
class RemoveWorker(Action):
    worker: Worker

    def begin(self, observed: Observed, now: float) -> None:
        for replica in list(self.worker.replicas.values()):
            observed.discard(replica)
        observed.workers.remove(self.worker)
        if self.worker.was_used:
            observed.change_routes()
        observed.release(self.worker, gently=self.worker.health is Health.UP)


@dataclass
class AddGateway(Action):
    def begin(self, observed: Observed, now: float) -> None:
        observed.gateways.append(Gateway(last_node_probe=observed.node_probes.begun))


@dataclass
class RemoveGateway(Action):
    """One that has no requests to finish."""

    gateway: Gateway

    def begin(self, observed: Observed, now: float) -> None:
        observed.gateways.remove(self.gateway)
        observed.release(self.gateway)
