"""Links each replica to a few of each neighbouring stage, so that links grow only as replicas do."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dinfer.serving.coordinator.control.calls import Forget, Link
from dinfer.serving.coordinator.control.decisions import Action, Pair
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Health, Observed, PlanStatus, Replica, State, Worker

PARTNERS = 3
_LINKS_OF_A_WORKER_AT_ONCE = 4


def pair_neighbours(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """Partners stay so for as long as both are there, since to end a link would fail the requests on it."""
    for plan in (plan for plan in observed.unsettled if len(plan.stages) > 1):
        replaced = {each.replaces for stage in plan.stages for each in stage}
        stages = [[r for r in stage if not r.is_leaving and r not in replaced] for stage in plan.stages]
        # The larger stage of two chooses first, which is mostly enough for the smaller.
        for index in sorted(range(len(stages)), key=lambda index: -len(stages[index])):
            others = (stages[other] for other in plan.spec.stages[index].neighbours)
            if pairs := [pair for other in others for pair in _lacking_pairs(stages[index], other)]:
                yield Pair(pairs)
                break


def _lacking_pairs(stage: Sequence[Replica], other: Sequence[Replica]) -> Iterator[tuple[Replica, Replica]]:
    """Each stage is laid round a circle, node by node, and a replica takes the nearest that have room.

    So partners tend to share a node, and where a stage feeds two, its partners there are each other's too.
    """
    own, theirs, wanted = set(stage), set(other), min(PARTNERS, len(other))
    if not (lacking := [each for each in stage if len(each.partners & theirs) < wanted]):
        return
    here, there = _places(stage), _places(other)
    taken = Counter(partner for each in own for partner in each.partners)
    share = math.ceil(wanted * len(stage) / len(other))
    for replica in lacking:

        def rank(each: Replica, replica: Replica = replica) -> tuple[int, bool, float]:
            distance = abs(here[replica] - there[each])
            return (
                max(taken[each] + 1, share),
                each.worker not in replica.worker.peers,
                min(distance, 1 - distance),
            )

        free = (each for each in other if each not in replica.partners)
        for partner in heapq.nsmallest(wanted - len(replica.partners & theirs), free, key=rank):
            taken[partner] += 1
            yield replica, partner


def _places(stage: Sequence[Replica]) -> dict[Replica, float]:
    by_node = sorted(stage, key=lambda each: each.worker.node)
    return {each: (place + 0.5) / len(stage) for place, each in enumerate(by_node)}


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
        for worker, peers in unlinked(plan) if len(plan.stages) > 1 else ():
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


def unlinked(plan: PlanStatus) -> Iterator[tuple[Worker, set[Worker]]]:
    """Each worker that has the plan loaded, with those of its partners that it lacks a link to."""
    loaded = dict.fromkeys(
        each
        for stage in plan.stages
        for each in stage
        if each.worker.health is Health.UP
        and (each.state in (State.LINKING, State.SERVING) or (each.is_leaving and each.drains_from))
    )
    for replica in loaded:
        worker = replica.worker
        if peers := {each.worker for each in replica.partners if each in loaded} - worker.peers - {worker}:
            yield worker, peers
