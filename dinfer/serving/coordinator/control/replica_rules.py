"""Takes each replica through its states."""

import math
from collections.abc import Iterator

from dinfer.serving.coordinator.control.calls import Forget, Link, Load, Unload
from dinfer.serving.coordinator.control.decisions import Action, Serve, Settle
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Health, Observed, PlanStatus, Replica, State, Worker
from dinfer.serving.coordinator.control.plan_rules import is_away
from dinfer.serving.coordinator.control.routes import is_drained

_LOADS_AT_ONCE = 16
_LINKS_OF_A_WORKER_AT_ONCE = 4
_PLANS_IN_A_CALL = 64


def serve_linked(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """A neighbour that cannot be reached does not hold a replica back."""
    for plan in observed.unsettled:
        waiting = State.LINKING if plan.spec.wiring else State.PENDING  # a reservation has nothing to load
        if any(replica.state is waiting for stage in plan.stages for replica in stage):
            unlinked = dict(_unlinked(plan))
            for replica in plan.replicas:
                worker = replica.worker
                has_tried = all(
                    worker.dials.get(peer, math.inf) < math.inf for peer in unlinked.get(worker, ())
                )
                if replica.state is waiting and worker.health is Health.UP and has_tried:
                    yield Serve(replica)


def settle(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    for plan in observed.unsettled:
        stages = zip(plan.spec.stages, plan.stages, strict=True)
        if (
            not plan.is_new
            and all(stage.request.least <= len(own) <= stage.request.most for stage, own in stages)
            and all(each.is_healthy for stage in plan.stages for each in stage)
            and not any(_unlinked(plan))
        ):
            yield Settle(plan)


def load_and_unload(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    room = _LOADS_AT_ONCE - sum(Load in worker.calls for worker in observed.workers)
    for worker in observed.workers:
        if worker.health is not Health.UP:
            continue
        unsettled = [each for each in worker.replicas.values() if each.state is not State.SERVING]
        if not unsettled:
            continue
        due = [] if Load in worker.calls else _due_to_load(unsettled, observed, now)
        if due and (room > 0 or due[0].routed):  # a repair does not wait behind a new version
            room -= 1
            yield Load(worker, due[:_PLANS_IN_A_CALL])
        drained = [each for each in unsettled if _is_due_to_unload(each, observed)]
        if drained and Unload not in worker.calls and now >= worker.retry.due:
            yield Unload(worker, drained[:_PLANS_IN_A_CALL])


def _due_to_load(replicas: list[Replica], observed: Observed, now: float) -> list[Replica]:
    """A plan that may crash its worker goes alone, and after those that are in service."""
    pending = [
        r for r in replicas if r.state is State.PENDING and r.plan.spec.partitions and now >= r.retry.due
    ]
    if proven := [each for each in pending if not each.plan.is_new and not each.crashes]:
        return proven
    return [each for each in pending if _may_try(each, observed, now)][:1]


def _may_try(replica: Replica, observed: Observed, now: float) -> bool:
    """Where other plans serve, one replica of each new stage tries first."""
    if replica.crashes and not observed.is_announced(observed.version):
        return False  # the worker's other plans have yet to get their requests
    plan = replica.plan
    if not plan.is_new or not any(each.is_routed for each in observed.plans.values()):
        return True
    for stage in (plan.stages[index] for index in replica.stages):
        leader = next(each for each in stage if not is_away(each.worker, now))
        if leader is replica or any(each.state in (State.LINKING, State.SERVING) for each in stage):
            return True
    return False


def _is_due_to_unload(replica: Replica, observed: Observed) -> bool:
    worker = replica.worker
    if not replica.is_leaving or replica in worker.loading or worker.process is None:
        return False
    version = replica.drains_from
    return not version or is_drained(observed, version, replica.plan.spec.id, worker.process.id)


def link_neighbours(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    for worker in observed.workers:
        if (
            worker.to_forget
            and worker.health is Health.UP
            and Forget not in worker.calls
            and now >= worker.retry.due
        ):
            yield Forget(worker, sorted(worker.to_forget))
    dialled: dict[Worker, set[Worker]] = {}
    for plan in observed.unsettled:
        for worker, peers in _unlinked(plan) if len(plan.stages) > 1 else ():
            own = dialled.setdefault(worker, set())
            room = _LINKS_OF_A_WORKER_AT_ONCE - len(own) - list(worker.dials.values()).count(math.inf)
            # A standalone worker may have no way into the cluster, so it is dialled where that will do.
            due = [
                peer
                for peer in (peers - own if room > 0 and not worker.to_forget else ())
                if now >= worker.dials.get(peer, now) and (peer.standalone or not worker.standalone)
            ]
            for peer in sorted(due, key=lambda peer: peer.number)[:room]:
                own.add(peer)
                dialled.setdefault(peer, set()).add(worker)
                yield Link(worker, peer)


def _unlinked(plan: PlanStatus) -> Iterator[tuple[Worker, set[Worker]]]:
    """Each worker that has the plan loaded, with the neighbours that it lacks a link to."""
    loaded = [
        {
            each.worker: each.stages
            for each in stage
            if each.worker.health is Health.UP
            and (each.state in (State.LINKING, State.SERVING) or (each.is_leaving and each.drains_from))
        }
        for stage in plan.stages
    ]
    neighbours = [set[Worker]().union(*(loaded[i] for i in stage.neighbours)) for stage in plan.spec.stages]
    for worker, indices in {worker: own for stage in loaded for worker, own in stage.items()}.items():
        if peers := set[Worker]().union(*(neighbours[index] - worker.peers for index in indices)) - {worker}:
            yield worker, peers
