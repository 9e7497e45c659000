"""Takes each replica through its states."""

import itertools
import math
from collections.abc import Iterator

from dinfer.serving.coordinator.control.calls import Load, Unload
from dinfer.serving.coordinator.control.decisions import Action, Serve, Settle
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.link_rules import unlinked
from dinfer.serving.coordinator.control.observed import Health, Observed, Replica, State
from dinfer.serving.coordinator.control.plan_rules import is_away
from dinfer.serving.coordinator.control.routes import is_drained
from dinfer.serving.coordinator.control.weight_sources import WeightSources

_LOADS_AT_ONCE = 16
_PLANS_IN_A_CALL = 64


def serve_linked(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """A neighbour that cannot be reached does not hold a replica back."""
    for plan in observed.unsettled:
        waiting = State.LINKING if plan.spec.wiring else State.PENDING  # a reservation has nothing to load
        if any(replica.state is waiting for stage in plan.stages for replica in stage):
            lacking = dict(unlinked(plan))
            for replica in plan.replicas:
                worker = replica.worker
                has_tried = all(
                    worker.dials.get(peer, math.inf) < math.inf for peer in lacking.get(worker, ())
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
            and not any(unlinked(plan))
        ):
            yield Settle(plan)


def load_and_unload(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    room, sources = _LOADS_AT_ONCE - sum(Load in worker.calls for worker in observed.workers), WeightSources()
    for worker in observed.workers:
        if worker.health is not Health.UP:
            continue
        unsettled = [each for each in worker.replicas.values() if each.state is not State.SERVING]
        if not unsettled:
            continue
        due = [] if Load in worker.calls else _due_to_load(unsettled, observed, now)
        has_room = due and (room > 0 or due[0].routed)  # a repair does not wait behind a new version
        if has_room and (granted := dict(itertools.islice(sources.grant(due), _PLANS_IN_A_CALL))):
            room -= 1
            yield Load(worker, list(granted), list(granted.values()))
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
