"""Gives a worker that is to stop a successor, which serves before it drains."""

from collections.abc import Iterator

from dinfer.serving.coordinator.control.calls import Dismiss
from dinfer.serving.coordinator.control.decisions import Action, Drain, Move
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Health, Observed, Phase, Replica
from dinfer.serving.coordinator.control.placement_rules import knows_nodes, probe_nodes
from dinfer.serving.coordinator.placement.spreading import homes_for


def replace_leaving(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """What has not moved when the worker's time is up is replaced as after a crash."""
    leaving = [worker for worker in observed.workers if worker.is_leaving and worker.health is Health.UP]
    if spare := [
        r for worker in leaving for r in worker.replicas.values() if r.is_spare and not r.is_leaving
    ]:
        yield from map(Drain, spare)
        return
    due = {
        worker: replicas
        for worker in leaving
        if now >= worker.move_retry.due and Dismiss not in worker.calls
        if (replicas := list(filter(_needs_successor, worker.replicas.values())))
    }
    if not all(knows_nodes(observed, worker.last_node_probe, now) for worker in due):
        yield from probe_nodes(observed, now)
        return
    cluster = observed.node_probes.cluster
    for worker, node in homes_for(due, observed.workers, cluster, beside=True):
        # With no room, its own going makes some, unless its node goes too. Its successor then waits.
        yield (
            Dismiss(worker) if not node and worker.node in cluster.nodes else Move(worker, node, due[worker])
        )


def _needs_successor(replica: Replica) -> bool:
    plan = replica.plan
    return (
        plan.phase is Phase.READY
        and bool(plan.spec.partitions)
        and not (replica.is_leaving or replica.problem)
        and not any(
            each.replaces is replica and not each.is_leaving for each in plan.stages[replica.stages[0]]
        )
    )
