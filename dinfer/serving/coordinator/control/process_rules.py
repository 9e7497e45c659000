"""Starts, watches, replaces and stops the processes of workers and gateways, and keeps gateways informed."""

from collections.abc import Iterator

from dinfer.serving.coordinator.control.calls import (
    Announce,
    DrainGateway,
    Measure,
    Poll,
    Probe,
    Start,
    Stop,
    Watch,
)
from dinfer.serving.coordinator.control.decisions import Action, AddGateway, RemoveGateway, Replace, TakeOver
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Gateway, Health, Observed, State, Verdict, Worker
from dinfer.serving.coordinator.control.placement_rules import knows_nodes, probe_nodes
from dinfer.serving.coordinator.control.routes import routing_table
from dinfer.serving.coordinator.placement.spreading import homes_for

# If no other node answers, the coordinator takes itself to be cut off for this long.
ISOLATION_SECONDS = 15.0
_POLL_SECONDS, _EAGER_POLL_SECONDS = 1.0, 0.2


def replace_lost(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    for member in observed.members:
        if member.health is Health.SUSPECT and member.verdict is not None:
            if member.verdict is not Verdict.ISOLATED or now - member.unwell_since > ISOLATION_SECONDS:
                yield Replace(member)
        elif member.health is Health.UP and member.lost is not None and _has_recovered(member):
            yield TakeOver(member)
        elif member.health is Health.UP and isinstance(member, Gateway) and member.report.is_leaving:
            yield DrainGateway(member)


def _has_recovered(member: object) -> bool:
    if isinstance(member, Worker):
        return all(
            each.state is State.SERVING or each.is_leaving or each.problem or each.plan.spec.is_adopted
            for each in member.replicas.values()
            if not each.plan.is_new
        )
    return isinstance(member, Gateway) and member.version >= 0


def count_gateways(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """Of too many, those that serve stay, and first the one on the coordinator's node."""
    staying = [gateway for gateway in observed.gateways if gateway.health is not Health.STOPPING]
    for _ in range(len(staying), desired.gateways):
        yield AddGateway()
    own = observed.node_probes.cluster.own
    staying.sort(key=lambda gateway: (gateway.health is not Health.UP, gateway.node != own))
    for gateway in staying[desired.gateways :]:
        yield DrainGateway(gateway) if gateway.health is Health.UP else RemoveGateway(gateway)


def start_and_stop(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    for unwanted in observed.unwanted:
        if not unwanted.gently or observed.is_announced(unwanted.version):
            yield Stop(unwanted)
    due = [each for each in observed.members if each.health is Health.DOWN and now >= each.retry.due]
    homeless, cluster, is_stale = list[Worker](), observed.node_probes.cluster, False
    taken = {
        each.node
        for each in observed.gateways
        if each.health is not Health.DOWN and not each.report.is_leaving
    }
    for member in due:
        if isinstance(member, Worker) and (member.standalone or member.process is None):
            yield Start(member, member.node)
        elif not knows_nodes(observed, member.last_node_probe, now):
            is_stale = True
        elif isinstance(member, Worker):
            homeless.append(member)
        elif vacant := [node for node in cluster.for_gateways if node not in taken]:
            taken.add(node := member.node if member.node in vacant else vacant[0])
            yield Start(member, node, observed.ports.get(node))
    for worker, node in homes_for(homeless, observed.workers, cluster):
        yield Start(worker, node)
    if is_stale:
        yield from probe_nodes(observed, now)


def watch(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    for member in observed.members:
        if member.health is Health.SUSPECT and Probe not in member.calls and now >= member.retry.due:
            yield Probe(member)
        elif member.health is Health.UP and isinstance(member, Worker) and Watch not in member.calls:
            yield Watch(member)
    period = desired.sample_seconds
    if period is not None and Measure not in observed.calls and now - observed.measured_at >= period:
        yield Measure([worker.number for worker in observed.workers if worker.health is Health.UP])


def inform_gateways(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """Each is told by itself, so a slow one holds up no other. One that drains still needs its repairs."""
    table = None
    for gateway in observed.gateways:
        if gateway.health is Health.UP or (gateway.health is Health.STOPPING and gateway.error is None):
            if gateway.version < observed.version and Announce not in gateway.calls:
                table = table or routing_table(observed)
                yield Announce(gateway, table, observed.catalogue)
            if Poll not in gateway.calls:
                is_eager = desired.sample_seconds is not None or len(observed.plans) > len(desired.plans)
                yield Poll(gateway, _EAGER_POLL_SECONDS if is_eager else _POLL_SECONDS)
