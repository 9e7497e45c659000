"""Gives a plan's stages the replicas that a client has asked for. The plan itself stays as it is."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dinfer.compiler.planner.place import size_for_one_machine
from dinfer.errors import UnavailableError
from dinfer.formatting import counted, format_bytes
from dinfer.serving.coordinator.control.decisions import Fail
from dinfer.serving.coordinator.control.desired import PlanSpec, Scaling, StageSpec
from dinfer.serving.coordinator.control.observed import NodeProbes, Observed, PlanStatus
from dinfer.serving.coordinator.control.placement_rules import place_plan
from dinfer.serving.coordinator.launchers import Launcher
from dinfer.serving.coordinator.placement.resources import CPU, MEMORY, Cluster, Resources
from dinfer.serving.gateway.catalogue import Replicas

_WORKER_BYTES = 100 << 20  # about what its process takes with no model


class Planned(NamedTuple):
    """A plan's stages, as its files and the server's flags have them."""

    stages: Sequence[StageSpec]
    resources: Mapping[str, Resources]
    """The user's, by backend."""
    cores: int | None
    """Those that its workers share, if they are on one machine and the user has not set their threads."""

    def pinned(self, replicas: Replicas | None, launcher: Launcher) -> Sequence[StageSpec]:
        if replicas is None:
            return self.stages
        stages = []
        for stage in self.stages:
            choice, scaling = stage.request.worker.choice, None
            if not stage.standalone:
                if replicas.most > replicas.least and (traits := launcher.traits(choice)):
                    is_open = CPU not in self.resources.get(choice.name, {})
                    scaling = Scaling(*replicas, traits.concurrency, is_open)
                stage = replace(_with_count(stage, replicas.least), scaling=scaling)
                if self.cores:
                    share = size_for_one_machine(len(self.stages), self.cores, replicas.most, None)
                    stage = replace(stage, threads=min(stage.threads, share.threads))
            stages.append(stage)
        return stages

    def check_memory(self, stages: Sequence[StageSpec], cluster: Cluster) -> None:
        """Most workers ask Ray for nothing, so it would start them until the machines gave out."""
        requests = [stage.request for stage in stages if not stage.standalone]
        needed = sum(each.least * (_WORKER_BYTES + each.usage.memory_bytes) for each in requests)
        present = sum(node.total.get(MEMORY, 0) for node in cluster.nodes.values())
        is_more = any(
            new.request.least > old.request.most for new, old in zip(stages, self.stages, strict=True)
        )
        gets_nodes = cluster.may_grow and all(each.worker.resources for each in requests)
        if is_more and not gets_nodes and needed > present:
            raise UnavailableError(
                f"There is no room for {counted(sum(each.least for each in requests), 'worker')}: they need "
                f"about {format_bytes(needed)} of memory, and this Ray has {format_bytes(present)} in all."
            )


def resized(plan: PlanStatus, stages: Sequence[StageSpec], observed: Observed, cluster: Cluster) -> PlanSpec:
    """For a plan in service, which is left as it is. Raises an Error if there is no room."""
    stages = [_within_range(stage, len(plan.staying(index))) for index, stage in enumerate(stages)]
    # One that drains is put back, or else leaves its room to another.
    leaving = [sum(each.is_leaving for each in replicas) for replicas in plan.stages]
    trial = copy.copy(plan)
    trial.spec = replace(plan.spec, stages=list(map(_with_fewer, stages, leaving)))
    placed = place_plan(trial, replace(observed, node_probes=NodeProbes(cluster)))
    if isinstance(placed, Fail):
        raise placed.error
    # A plan in service grows only to its least, so that becomes as many of its most as there is room for.
    for index, stage in enumerate(stages):
        if not stage.standalone:
            room = len(plan.staying(index)) + leaving[index] + len(placed.stages[index])
            stages[index] = _with_count(stage, min(room, stage.request.most))
    return replace(plan.spec, stages=stages)


def has_its_replicas(plan: PlanStatus) -> bool:
    """One that is being repaired counts."""
    for index, stage in enumerate(plan.spec.stages):
        staying, wanted = plan.staying(index), stage.scaling or stage.request
        if len(staying) > wanted.most or sum(not each.is_spare for each in staying) < wanted.least:
            return False
    return True


def _with_count(stage: StageSpec, count: int) -> StageSpec:
    return replace(stage, request=replace(stage.request, least=count, most=count))


def _with_fewer(stage: StageSpec, fewer: int) -> StageSpec:
    request = stage.request
    return replace(stage, request=replace(request, least=request.least - fewer, most=request.most - fewer))


def _within_range(stage: StageSpec, count: int) -> StageSpec:
    scaling = stage.scaling
    return _with_count(stage, min(max(count, scaling.least), scaling.most)) if scaling else stage
