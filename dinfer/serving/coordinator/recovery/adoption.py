"""The state that a coordinator begins with: the standalone workers, and whatever an earlier one has left."""

import contextlib
import hashlib
from collections.abc import Sequence

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.errors import Error
from dinfer.runtime.encoding import encode_partition
from dinfer.runtime.wire.arrays import to_buffer
from dinfer.runtime.wire.graphs import GraphEncoder
from dinfer.runtime.wiring import PartitionSpec, Wiring
from dinfer.serving.coordinator.control.decisions import Pair
from dinfer.serving.coordinator.control.desired import Desired, PlanSpec
from dinfer.serving.coordinator.control.observed import (
    Gateway,
    Health,
    Observed,
    Phase,
    PlanStatus,
    Process,
    Replica,
    State,
    Unwanted,
    Worker,
)
from dinfer.serving.coordinator.placement.resources import WorkerSpec
from dinfer.serving.coordinator.processes import Processes
from dinfer.serving.coordinator.recovery.snapshot import Snapshot
from dinfer.serving.gateway.table import RoutingTable


def adopt(snapshot: Snapshot, processes: Processes) -> tuple[Desired, Observed]:
    observed = Observed(catalogue=snapshot.catalogue)
    for name, clients in processes.remotes.workers.items():
        for client in clients:
            process = processes.enrol(observed.next_number(), client)
            client.adopt(process.plans & snapshot.table.plans.keys())
            add_worker(observed, WorkerSpec(BackendChoice(name, client.info.kind)), process, client.address)
    for handle, spec, address, node in snapshot.workers:
        processes.handles[number := observed.next_number()] = handle
        observed.unwanted.append(Unwanted(number, False, 0))
        with contextlib.suppress(Error):
            add_worker(observed, spec, processes.connect(number, address, node))
            observed.unwanted.pop()
    for gateway, ports, node in snapshot.gateways:
        processes.gateways[number := observed.next_number()] = gateway
        add_gateway(observed, Process(number, ports.grpc, node, ports=ports))
    desired = adopt_routes(observed, snapshot.table)
    if snapshot:
        observed.record("A new coordinator has taken over.", warning=True)
    return desired, observed


def add_worker(observed: Observed, spec: WorkerSpec, process: Process, standalone: str = "") -> None:
    worker = Worker(
        spec=spec, standalone=standalone, node=process.node, number=process.number, process=process
    )
    worker.health = Health.UP
    observed.workers.append(worker)


def add_gateway(observed: Observed, process: Process) -> None:
    assert process.ports is not None
    observed.gateways.append(
        Gateway(node=process.node, health=Health.UP, number=process.number, process=process)
    )
    observed.ports[process.node] = process.ports


def adopt_routes(observed: Observed, table: RoutingTable) -> Desired:
    """Plans on offer go on as they are. Whatever else the workers have is drained and unloaded."""
    observed.version, observed.replacements = table.version + 1, table.replacements
    observed.events = table.events
    for key, routes in table.plans.items():
        assert isinstance(routes.for_adoption, PlanSpec)
        observed.plans[key] = PlanStatus(routes.for_adoption, Phase.READY, is_routed=True, was_offered=True)
        observed.unsettle(observed.plans[key])
    for worker in observed.workers:
        assert worker.process is not None
        for key in sorted(worker.process.plans):
            replicas = table.plans[key].replicas if key in table.plans else ()
            if stages := [index for index, ids in enumerate(replicas) if worker.process.id in ids]:
                observed.add(Replica(observed.plans[key], worker, stages, State.SERVING, worker.process))
            elif not worker.standalone:  # which may have other servers' plans
                leftover = PlanStatus(PlanSpec(key, ()), Phase.RETIRED)
                observed.add(Replica(leftover, worker, (), State.DRAINING, drains_from=observed.version))
        worker.was_used = bool(worker.replicas)
    for key, routes in table.plans.items():
        by_id = {each.routed.id: each for each in observed.plans[key].replicas if each.routed}
        pairs = (
            (one, other) for one, own in routes.partners.items() for ids in own.values() for other in ids
        )
        Pair([(by_id[a], by_id[b]) for a, b in pairs if a in by_id and b in by_id]).begin(observed, 0)
    offers = observed.catalogue.offers if observed.catalogue else ()
    return Desired({each.plan_id: observed.plans[each.plan_id].spec for each in offers}, observed.catalogue)


def fingerprint(plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec]) -> str:
    """The same for two plans if the gateways and workers of one would do for the other."""
    constants = {name: array.tolist() for name, array in wiring.constant_outputs.items()}
    outside = plan.graph.input_aliases, plan.graph.output_aliases, wiring.feeds, constants
    stages = [(stage.backend, stage.threads, stage.workers) for stage in plan.stages]
    stated = [info.normalization for info in wiring.signature.inputs]
    digest = hashlib.sha256(repr((plan.backends, stages, outside, stated)).encode())
    digest.update(repr((wiring.name, wiring.version, wiring.stateful)).encode())
    digest.update(repr((wiring.signature.inputs, wiring.signature.outputs)).encode())
    for name, value in wiring.defaults.items():
        digest.update(name.encode())
        digest.update(b"" if value is None else to_buffer(value))
    for spec in specs:
        partition = encode_partition(spec, GraphEncoder(digests=True))
        partition.key.plan_id = ""
        digest.update(partition.SerializeToString(deterministic=True))
    return digest.hexdigest()
