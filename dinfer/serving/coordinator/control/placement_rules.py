"""Keeps each stage at its number of replicas, and the workers spread over the nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dinfer.errors import UnavailableError, listing
from dinfer.serving.coordinator.control.calls import ProbeNodes
from dinfer.serving.coordinator.control.decisions import Action, Drain, Fail, Move, Place, RemoveWorker, Serve
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import (
    Health,
    Observed,
    Phase,
    PlanStatus,
    Replica,
    State,
    Worker,
)
from dinfer.serving.coordinator.placement.assignment import (
    Assignment,
    PlacementRequest,
    assign,
    fit_together,
    memory_held,
)
from dinfer.serving.coordinator.placement.resources import Resources, WorkerSpec, less, shortage
from dinfer.serving.coordinator.placement.spreading import best_move

NODE_PROBE_SECONDS = 2.0


def knows_nodes(observed: Observed, after: int, now: float) -> bool:
    return observed.node_probes.number > after and now - observed.node_probes.at < NODE_PROBE_SECONDS


def probe_nodes(observed: Observed, now: float) -> Iterator[Action]:
    if ProbeNodes not in observed.calls and now >= observed.node_probes.retry.due:
        specs = [stage.request.worker for plan in observed.plans.values() for stage in plan.spec.stages]
        specs += [worker.spec for worker in observed.workers]
        standalone = {worker.spec.choice.name for worker in observed.workers if worker.standalone}
        choices = {spec.choice.name: spec.choice for spec in specs if spec.choice.name not in standalone}
        yield ProbeNodes(
            list(choices.values()), any(each.health is Health.DOWN for each in observed.gateways)
        )


def keep_counts(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """Takes replicas off the routes or puts them back. A stage never loses its last healthy one."""
    for plan in observed.unsettled:
        for index, replicas in enumerate(plan.stages) if plan.is_routed else ():
            request = plan.spec.stages[index].request
            staying = plan.staying(index)
            is_wanting = len(staying) < request.least or not any(each.is_healthy for each in staying)
            draining = (each for each in replicas if each.state is State.DRAINING and each.drains_from)
            if is_wanting and (back := [each for each in draining if each.is_intact]):
                yield Serve(back[-1])
            elif len(staying) > request.most and plan.phase is Phase.READY:
                yield Drain(min(reversed(staying), key=lambda each: _worth(each, observed)))


def _worth(replica: Replica, observed: Observed) -> tuple[bool, bool, int]:
    """The first to go is one that does no work, then one that can drain soon, then the newest."""
    totals = observed.totals.get(replica.worker.number)
    return replica.is_healthy, replica.state is State.SERVING, totals.info.live_sequences if totals else 0


def place(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """One plan in a pass, since each changes what is free for the next."""
    for plan in observed.unsettled:
        action: Action | None = None
        if plan.phase is Phase.LOADING and not plan.is_placed:
            action = place_plan(plan, observed)
        elif plan.phase is Phase.READY and plan.spec.partitions and now >= plan.retry.due:
            action = _place_spare(plan, observed)
        if action is None:
            continue
        # What is known of the nodes matters only where workers would start, or could not.
        is_settled = isinstance(action, Place) and _is_on_present_workers(action)
        if is_settled or knows_nodes(observed, plan.last_node_probe, now):
            yield action
        else:
            yield from probe_nodes(observed, now)
        return


def _is_on_present_workers(action: Place) -> bool:
    plan = action.plan
    return all(
        all(isinstance(each, Worker) for each in chosen)
        and len(chosen) + len(plan.staying(index)) >= plan.spec.stages[index].request.most
        for index, chosen in action.stages.items()
    )


def place_plan(plan: PlanStatus, observed: Observed) -> Place | Fail:
    requests, stages = {}, dict[int, Sequence[Worker | WorkerSpec]]()
    for index, stage in enumerate(plan.spec.stages):
        have, request = len(plan.staying(index)), stage.request
        if stage.standalone:
            stages[index] = [
                worker
                for worker in observed.workers
                if worker.standalone in stage.standalone and plan.spec.id not in worker.replicas
            ]
        else:
            requests[index] = replace(request, least=max(request.least - have, 0), most=request.most - have)
    if problem := _overfilled(plan, stages):
        return Fail(plan, UnavailableError(problem))

    cluster, is_patient, warning = observed.node_probes.cluster, plan.spec.is_patient, ""
    found = _assign(plan, list(requests.values()), observed, is_patient)
    if found.unmet:
        # Ray's autoscaler goes by resources. It knows nothing of the backends that a node can run.
        if not (is_patient and cluster.may_grow and all(spec.resources for spec in found.unmet)):
            return Fail(
                plan, UnavailableError(shortage(found.unmet[0], found.unmet.count(found.unmet[0]), cluster))
            )
        warning = f"Waiting for Ray to add a node. {shortage(found.unmet[0], 1, cluster)}"
    return Place(plan, stages | dict(zip(requests, found.stages, strict=True)), found.evicted, warning)


def _overfilled(plan: PlanStatus, stages: Mapping[int, Sequence[Worker | WorkerSpec]]) -> str:
    """No other can be started beside a standalone worker, and the planner knows of no other model."""
    for worker in dict.fromkeys(
        each for chosen in stages.values() for each in chosen if isinstance(each, Worker)
    ):
        own = [plan.spec.stages[index].request.usage for index, chosen in stages.items() if worker in chosen]
        others = worker.usages
        if others and not fit_together(together := [*others, *own]):
            needed, limit = memory_held(together), min(u.memory_limit for u in together if u.memory_limit)
            models = listing(dict.fromkeys(each.model for each in others))
            return (
                f"The worker at {worker.standalone} needs {needed:,} bytes ({needed / 2**20:,.1f} MiB) "
                f"to load {plan.spec.name!r} while it has {models}, "
                f"but has {limit:,} for models. Unload one first, or give more workers to --remote."
            )
    return ""


def _place_spare(plan: PlanStatus, observed: Observed) -> Action | None:
    """One for which no node has room waits as a pending actor, which Ray's autoscaler sees.

    Stages grow in turn, or the first would take all the room, and link only to the few that the next has.
    """
    for index, stage in sorted(enumerate(plan.spec.stages), key=lambda each: len(plan.staying(each[0]))):
        have, before = len(plan.staying(index)), plan.stages[index - 1]
        if (
            have < stage.request.least
            and not stage.standalone
            and not _is_contested(stage.request.worker, observed)
        ):
            one = replace(stage.request, least=1, most=1, alone=True)
            found = _assign(
                plan, [one], observed, False, before[have % len(before)].worker.node if before else ""
            )
            return Place(plan, {index: found.stages[0]}, found.evicted)
    return None


def _assign(
    plan: PlanStatus,
    requests: Sequence[PlacementRequest],
    observed: Observed,
    is_patient: bool,
    beside: str = "",
) -> Assignment[Worker]:
    cluster, started = (
        observed.node_probes.cluster,
        [each for each in observed.workers if not each.standalone],
    )
    own = [worker for worker in started if plan.spec.id in worker.replicas]
    others = [w for w in started if plan.spec.id not in w.replicas and not (w.is_spare or w.is_leaving)]
    # What Ray calls free may be a moment old, but what these workers hold is known.
    unheld: dict[str, Resources] = {key: node.total for key, node in cluster.nodes.items()}
    for worker in started:
        will_go = (plan.is_new and worker.is_spare) or _is_ending(worker)
        if worker.node in unheld and worker.spec.resources and not will_go:
            unheld[worker.node] = less(unheld[worker.node], worker.spec.resources)
    free = {
        key: {name: min(amount, node.free.get(name, 0)) for name, amount in unheld[key].items()}
        for key, node in cluster.nodes.items()
    }
    found = assign(requests, others, free, beside, cluster.barred, own)
    if found.unmet and is_patient:
        fewest = [replace(request, most=request.least) for request in requests]
        return assign(fewest, others, unheld, beside, cluster.barred, own)
    return found


def _is_ending(worker: Worker) -> bool:
    """Whether it is only finishing the requests of a plan that it will not outlast."""
    plans = (replica.plan for replica in worker.replicas.values())
    return worker.spec.is_dedicated and any(plan.phase is Phase.RETIRED for plan in plans)


def _is_contested(spec: WorkerSpec, observed: Observed) -> bool:
    """Whether a worker that a plan cannot do without is waiting for any of the same resources."""
    return bool(spec.resources) and any(
        worker.health in (Health.DOWN, Health.STARTING)
        and not worker.is_spare
        and not spec.resources.keys().isdisjoint(worker.spec.resources)
        for worker in observed.workers
    )


def remove_workers(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """Those that are idle, and spare ones that others might wait behind for good."""
    for worker in (worker for worker in observed.workers if not worker.standalone):
        if not worker.replicas:
            is_kept = not worker.spec.is_dedicated and (now < worker.keep_until or desired.is_planning)
            if worker.health is not Health.UP or worker.is_leaving or not is_kept:
                yield RemoveWorker(worker)
        elif worker.is_spare and _is_contested(worker.spec, observed):
            yield RemoveWorker(worker)


def rebalance(desired: Desired, observed: Observed, now: float) -> Iterator[Action]:
    """One worker at a time, while nothing else changes. Stages that were put side by side stay so."""
    if not desired.is_balanced or desired.is_planning or now < observed.move_retry.due:
        return
    if observed.node_probes.at < now:  # it is weighed only as a probe of the nodes ends
        yield from () if knows_nodes(observed, 0, now) else probe_nodes(observed, now)
        return
    working = [worker for worker in observed.workers if worker.replicas and not worker.standalone]
    replicas = [replica for worker in working for replica in worker.replicas.values()]
    if any(
        each.is_leaving or each.worker.is_leaving or each.replaces or each.plan.is_new for each in replicas
    ):
        return
    fixed = {each.worker for each in replicas if not each.is_healthy or not _may_move(each)}
    movable = [worker for worker in working if worker not in fixed]
    move = best_move(movable, working, observed.node_probes.cluster)
    if move and not _is_contested(move[0].spec, observed):
        yield Move(*move, list(move[0].replicas.values()))


def _may_move(replica: Replica) -> bool:
    spec, index = replica.plan.spec, replica.stages[0]
    is_tied = any(stage.request.near_previous for stage in spec.stages[index : index + 2])
    return bool(spec.partitions) and replica.plan.phase is Phase.READY and not is_tied
