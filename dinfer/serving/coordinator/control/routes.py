"""The routing table that follows from the observed state, and what the gateways' reports say of it."""

from collections.abc import Sequence

from dinfer.errors import brief
from dinfer.serving.coordinator.control.observed import Health, Observed, PlanStatus
from dinfer.serving.gateway.table import Routes, RoutingTable


def routing_table(observed: Observed) -> RoutingTable:
    routed = [plan for plan in observed.plans.values() if plan.is_routed]
    named = (replica.routed for plan in routed for stage in plan.stages for replica in stage)
    others = (worker.process for worker in observed.workers if worker.was_used and worker.lost is None)
    workers = {process.id: process.address for process in (*named, *others) if process is not None}
    plans = {plan.spec.id: _routes(plan) for plan in routed}
    unreplaced = {each.lost.id: brief(each.error) for each in observed.workers if each.lost and each.error}
    return RoutingTable(
        observed.version, plans, workers, observed.replacements, events=observed.events, unreplaced=unreplaced
    )


def _routes(plan: PlanStatus) -> Routes:
    assert plan.spec.wiring is not None
    replicas, problem = [], ""
    for stage in plan.stages:
        replicas.append([each.routed.id for each in stage if each.routed and not each.is_leaving])
        if stage and not replicas[-1] and all(each.problem for each in stage):
            problem = problem or stage[0].problem
    return Routes(plan.spec.wiring, replicas, problem, plan.spec.for_adoption, _partners(plan, replicas))


def _partners(plan: PlanStatus, routed: Sequence[Sequence[str]]) -> dict[str, dict[int, list[str]]]:
    partners: dict[str, dict[int, list[str]]] = {}
    for index, stage in enumerate(plan.stages):
        for later in (other for other in plan.spec.stages[index].neighbours if other > index):
            linked = {
                replica.routed.id: sorted(
                    each.routed.id
                    for each in replica.partners
                    if each.routed and later in each.stages and not each.is_leaving
                )
                for replica in stage
                if replica.routed
            }
            # All or none, since the router would favour a replica whose partners' load it did not add.
            if any(len(own) < len(routed[later]) for own in linked.values()):
                for key, own in linked.items():
                    partners.setdefault(key, {})[later] = own
    return partners


def is_drained(observed: Observed, version: int, plan_id: str, worker_id: str | None = None) -> bool:
    """Whether no gateway needs the plan, or its worker, by what each has said since it had those routes."""
    for gateway in observed.gateways:
        if gateway.health is not Health.DOWN and gateway.health is not Health.STARTING:
            traffic = gateway.report.traffic.get(plan_id)
            if gateway.report.version < version:
                return False
            if traffic is not None and (worker_id is None or worker_id in traffic.workers):
                return False
    return True
