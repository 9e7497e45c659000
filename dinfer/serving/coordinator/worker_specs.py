"""What one model asks of workers: for the planner's questions, and then for its stages."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec
from dinfer.serving.coordinator.control.desired import Scaling, StageSpec
from dinfer.serving.coordinator.launchers import Launcher
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, Usage
from dinfer.serving.coordinator.placement.resources import (
    CPU,
    MEMORY,
    Resources,
    WorkerSpec,
    barred_in_words,
    covers,
    overridden,
    with_resources,
)

logger = logging.getLogger(__name__)

# Any node has room for a smaller stage, as it has for the worker's own process.
LARGE_STAGE_BYTES = 256 << 20
_MOST_OF_A_NODE = 0.99  # since other workers there hold a byte each


class WorkerSpecs:
    def __init__(self, launcher: Launcher) -> None:
        self.given: Mapping[str, Resources] = {}
        """The user's resources, by backend."""
        self.optional: Collection[str] = ()
        self._launcher = launcher
        self._examined: set[str] = set()

    def for_questions(self, choice: BackendChoice) -> WorkerSpec:
        """It names the nodes that cannot run the backend, once. If none can, its absence says so."""
        spec, name = self._spec(choice), choice.name
        if repr(choice) not in self._examined:
            self._examined.add(repr(choice))
            cluster = self._launcher.cluster([choice], patient=True)
            suited = with_resources(cluster, spec.needs)
            if name not in self.optional and not cluster.barred.get(name, {}).keys() >= set(suited):
                for sentence in barred_in_words(cluster, name, suited):
                    logger.warning("%s", sentence)
        return spec

    def stages(
        self, plan: Plan, model: str, specs: Sequence[PartitionSpec], settings: LoadSettings
    ) -> list[StageSpec]:
        """Only replicas that the user named are a must."""
        pairs = zip(plan.partitions, specs, strict=True)
        links = {frozenset((part.stage, to.stage)) for part, spec in pairs for to in spec.destinations}
        choices, stages = {choice.name: choice for choice in plan.backends}, []
        for index, stage in enumerate(plan.stages):
            choice, usage = (
                choices[stage.backend],
                Usage(model, index, stage.memory_bytes, stage.memory_limit),
            )
            least, scaling = settings.replicas or 1, None
            if stage.workers:
                request = PlacementRequest(WorkerSpec(choice), usage, len(stage.workers), len(stage.workers))
            else:
                spec = self._with_memory(self.for_questions(choice), stage.memory_bytes)
                is_near = stage.near_previous and index > 0 and not plan.stages[index - 1].workers
                request = PlacementRequest(spec, usage, least, stage.replicas or 1, is_near)
                if (settings.max_replicas or 0) > least and (traits := self._launcher.traits(choice)):
                    is_open = CPU not in self.given.get(stage.backend, {})
                    scaling = Scaling(least, settings.max_replicas or least, traits.concurrency, is_open)
            neighbours = frozenset(other for link in links if index in link for other in link) - {index}
            own = (spec for part, spec in zip(plan.partitions, specs, strict=True) if part.stage == index)
            size = sum(weight.length for spec in own for weight in spec.subgraph.weights())
            stages.append(StageSpec(request, stage.threads or 1, neighbours, stage.workers, scaling, size))
        return stages

    def _spec(self, choice: BackendChoice) -> WorkerSpec:
        traits = self._launcher.traits(choice)
        return WorkerSpec(
            choice, overridden(traits.resources, self.given.get(choice.name, {})) if traits else {}
        )

    def _with_memory(self, spec: WorkerSpec, size: int) -> WorkerSpec:
        """Only where there is a choice of nodes."""
        if size < LARGE_STAGE_BYTES or MEMORY in self.given.get(spec.choice.name, {}):
            return spec
        cluster = self._launcher.cluster((), patient=False)
        if len(cluster.nodes) < 2 and not cluster.may_grow:
            return spec
        # Ray offers less than a node has, which is what the stage was cut to fit.
        offers = [
            node.total.get(MEMORY, 0) for node in cluster.nodes.values() if covers(node.total, spec.needs)
        ]
        return replace(
            spec, reserved={MEMORY: min(size, int(_MOST_OF_A_NODE * max(offers)) if offers else size)}
        )
