"""From a graph to a plan that is loaded on workers."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.place import size_for_one_machine
from dinfer.errors import LayersFailed
from dinfer.ir.graph import Graph
from dinfer.ir.graph.decoder import decoder_of
from dinfer.measure.tuning import choose_plan
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import Wiring
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.bench import WorkerBench
from dinfer.serving.coordinator.placement.resources import CPU, Resources, resources_by_backend

logger = logging.getLogger(__name__)


class Installed(NamedTuple):
    plan: Plan
    wiring: Wiring


class Planning:
    """Plans one graph, with a deployment's workers as the advisors and the bench."""

    def __init__(
        self, deployment: Deployment, graph: Graph, settings: LoadSettings, cores: int | None, served: bool
    ) -> None:
        if cores and settings.max_replicas:  # or the first replicas would leave no cores for the rest
            sizing = size_for_one_machine(
                settings.stages or 1, cores, settings.max_replicas, settings.threads
            )
            settings = replace(settings, threads=sizing.threads)
        self._graph, self._settings = graph, settings
        self._lineup = deployment.remotes.line_up(graph, settings)
        choices = {choice.name: choice for choice in self._lineup.choices}
        resources = resources_by_backend(settings.resources, self._lineup.choices, deployment.remotes.workers)
        if cores is None and decoder_of(graph) and not (settings.threads or settings.saved):
            self._settings = replace(settings, threads=_threads_on_a_cluster(deployment, settings, resources))
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(deployment.planning(resources, self._lineup.searched))
        self.advisors = Advisors(lambda backend: deployment.any_worker(choices[backend]), settings.fallback)
        self._bench = WorkerBench(deployment, choices, cores, served)
        self._cleanup.callback(self._bench.close)

    def plan(self, predict: bool = False) -> Plan:
        return choose_plan(self._graph, self._lineup, self.advisors, self._settings, self._bench, predict)

    def close(self) -> None:
        self._cleanup.close()


def _threads_on_a_cluster(
    deployment: Deployment, settings: LoadSettings, resources: Mapping[str, Resources]
) -> int:
    """Of a decoder, whose stream goes no faster for more replicas. They may all come to share a node."""
    given = [each[CPU] for each in resources.values() if each.get(CPU)]
    replicas = settings.max_replicas or settings.replicas or 1
    return max(int(min(given, default=deployment.least_of(CPU) / replicas)), 1)


def install(
    deployment: Deployment,
    graph: Graph,
    name: str,
    version: str,
    settings: LoadSettings,
    cores: int | None,
    check: Callable[[Plan], None] | None,
) -> Installed:
    """`cores` are those that the workers share, or None on a cluster. A served plan has a `check`."""
    with contextlib.closing(
        Planning(deployment, graph, settings, cores, served=check is not None)
    ) as planning:
        while True:  # each round rules some layers out for a backend
            logger.info("Planning %s", name)
            plan = planning.plan()
            if check is not None:
                check(plan)
            wiring, specs, mark = deployment.wire(
                plan, name, version, plan.backends if settings.fallback else ()
            )
            try:
                replicas = deployment.add(plan, wiring, specs, mark, settings)
            except LayersFailed as failure:
                planning.advisors.hand_back(failure)
            else:
                return Installed(_with_at_most(plan, replicas), wiring)


def _with_at_most(plan: Plan, replicas: Sequence[int]) -> Plan:
    """The planner knows the cores, but not Ray's other resources."""
    stages, notes, findings = list(plan.stages), list(plan.notes), plan.findings
    for index, (stage, count) in enumerate(zip(plan.stages, replicas, strict=True)):
        if count < (stage.replicas or 1):
            stages[index] = replace(stage, replicas=count)
            notes.append(
                f"Ray has the resources for {count} of the {stage.replicas} replicas of stage {index}."
            )
            if findings and findings.predicted and stage.seconds:
                rate = min(findings.predicted.requests_per_second, count / stage.seconds)
                predicted = replace(findings.predicted, requests_per_second=rate)
                findings = replace(findings, predicted=predicted, replicated=None)
    return replace(plan, stages=tuple(stages), notes=tuple(notes), findings=findings)
