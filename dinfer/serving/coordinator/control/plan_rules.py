"""Takes plans from the desired state to service, and out of it."""

from collections.abc import Iterator

from dinfer.errors import UnavailableError
from dinfer.serving.coordinator.control.decisions import Accept, Action, Advance, Fail, Offer, Withdraw
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Health, Observed, Phase, Replica, State, Worker
from dinfer.serving.coordinator.control.routes import is_drained

REPLACEMENT_SECONDS = 60.0


def follow_desired(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    plans = observed.plans
    for key, spec in desired.plans.items():
        if key not in plans or plans[key].spec is not spec:
            yield Accept(spec)
    if desired.catalogue is not observed.catalogue and desired.catalogue is not None:
        yield Offer(desired.catalogue)
    for plan in (plan for key, plan in plans.items() if key not in desired.plans):
        if plan.was_offered and plan.phase is not Phase.RETIRED:
            yield Advance(plan, Phase.RETIRED)
        elif not plan.was_offered or is_drained(observed, plan.version, plan.spec.id):
            yield Withdraw(plan)


def advance_new_plans(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """A plan is routed when all its replicas serve, but for those whose workers are away."""
    for plan in observed.unsettled:
        if plan.phase is Phase.ROUTING:
            has_gateway = any(gateway.health is Health.UP for gateway in observed.gateways)
            if has_gateway and observed.is_announced(plan.version):
                yield Advance(plan, Phase.READY)
        elif plan.phase is Phase.LOADING and plan.is_placed:
            stages = [plan.staying(index) for index in range(len(plan.stages))]
            present = [[each for each in stage if not is_away(each.worker, now)] for stage in stages]
            if lacking := [stage for stage, own in zip(stages, present, strict=True) if not own]:
                yield Fail(plan, _unanswered(lacking[0][0]))
            elif all(each.state is State.SERVING for stage in present for each in stage):
                yield Advance(plan, Phase.ROUTING if plan.spec.wiring else Phase.READY)


def is_away(worker: Worker, now: float) -> bool:
    """Whether it is no use to wait for it."""
    if worker.health is Health.UP or worker.process is None:
        return False
    return bool(worker.standalone) or now - worker.unwell_since > REPLACEMENT_SECONDS


def _unanswered(replica: Replica) -> UnavailableError:
    assert replica.worker.process is not None
    return UnavailableError(f"The worker at {replica.worker.process.address} does not answer.")
