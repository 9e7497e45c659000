"""A deployment, for whoever plans its models. Its methods change the desired state and wait for the loop."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.errors import Error, UnavailableError, UsageError
from dinfer.ir.graph.decoder import decoder_of
from dinfer.machine import available_cores
from dinfer.runtime.decoding.steps import as_steps
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import PartitionSpec, Wiring, wire
from dinfer.serving.coordinator.control.desired import Desired, PlanSpec, StageSpec
from dinfer.serving.coordinator.control.history import differences, with_first_loads
from dinfer.serving.coordinator.control.loop import ControlLoop
from dinfer.serving.coordinator.control.observed import Health, Observed, Phase, Worker
from dinfer.serving.coordinator.control.plan_rules import is_away
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, Usage
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.coordinator.processes import Processes
from dinfer.serving.coordinator.recovery.adoption import adopt, fingerprint
from dinfer.serving.coordinator.recovery.snapshot import Snapshot
from dinfer.serving.coordinator.scaling.autoscaler import Autoscaler
from dinfer.serving.coordinator.scaling.pinned import Planned, has_its_replicas, resized
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.serving.coordinator.worker_specs import WorkerSpecs
from dinfer.serving.gateway.catalogue import Catalogue, Replicas
from dinfer.serving.gateway.settings import Addresses

logger = logging.getLogger(__name__)


class Deployment:
    """The stages of one model go to different workers. Different models share them, as memory allows.

    One thread at a time may plan.
    """

    def __init__(
        self,
        processes: Processes,
        snapshot: Snapshot | None = None,
        gateways: int = 1,
        on_a_cluster: bool = False,
    ) -> None:
        """With a `snapshot`, even an empty one, another coordinator may adopt it in turn."""
        self.remotes = processes.remotes
        self._processes, self._gateways, self._is_durable = processes, gateways, snapshot is not None
        self._specs, self._round = WorkerSpecs(processes.launcher), 0
        desired, observed = adopt(snapshot or Snapshot(), processes)
        desired.gateways, desired.is_balanced = max(gateways, len(observed.gateways)), on_a_cluster
        self._adopted = dict(desired.plans)
        """Those that clients may be using, until the first catalogue is offered."""
        self._planned: dict[str, Planned] = {}
        self._pinned: Replicas | None = None
        self._cores = None if on_a_cluster else available_cores()
        self._has_started, self._was_in_service = False, bool(snapshot)
        self._loop = ControlLoop(desired, observed, processes.perform, Autoscaler(not on_a_cluster).scale)

    @contextlib.contextmanager
    def planning(self, resources: Mapping[str, Resources], optional: Collection[str]) -> Iterator[None]:
        """Meanwhile workers have the user's resources. Nobody waits for those of an `optional` backend."""
        self._specs.given, self._specs.optional = resources, optional
        self._round += 1
        self._loop.change(lambda desired, _: setattr(desired, "is_planning", True))
        try:
            yield
        finally:
            self._loop.change(_end_reservations)

    @contextlib.contextmanager
    def pinning(self, replicas: Replicas | None) -> Iterator[None]:
        """Plans that are added meanwhile get these replicas, whatever they were planned with."""
        self._pinned = replicas
        try:
            yield
        finally:
            self._pinned = None

    def reserve(self, choice: BackendChoice) -> None:
        """Begins to get a worker for the planner's questions."""
        if choice.name not in self.remotes.workers:
            stage = StageSpec(PlacementRequest(self._specs.for_questions(choice), Usage("", 0)))
            spec = PlanSpec(
                self._reservation(choice), [stage], is_patient=choice.name not in self._specs.optional
            )
            self._loop.change(lambda desired, _: desired.plans.setdefault(spec.id, spec))

    def any_worker(self, choice: BackendChoice) -> WorkerClient:
        """One to put the planner's questions to."""

        def find(_: Desired, observed: Observed) -> WorkerClient | None:
            if choice.name in self.remotes.workers:
                workers = [
                    each
                    for each in observed.workers
                    if each.standalone and each.spec.choice.name == choice.name
                ]
            elif self._is_ready(observed, self._reservation(choice)):
                workers = [each.worker for each in observed.plans[self._reservation(choice)].replicas]
            else:
                return None
            return self._client_of(min(workers, key=lambda each: each.health is not Health.UP))

        self.reserve(choice)
        return self._loop.wait(find)

    def worker_at(self, address: str) -> WorkerClient:
        return self._loop.wait(
            lambda _, observed: self._client_of(next(w for w in observed.workers if w.standalone == address))
        )

    def worker_with(self, plan_id: str) -> WorkerClient:
        """One that has loaded a plan which has been added."""

        def find(_: Desired, observed: Observed) -> WorkerClient | None:
            replicas = observed.plans[plan_id].replicas
            if all(each.problem for each in replicas):
                raise UnavailableError(replicas[0].problem)
            best = max(replicas, key=lambda each: each.is_healthy)
            client = self._client_of(best.worker)
            return client if best.is_healthy else None

        return self._loop.wait(find)

    def has_any(self, resource: str) -> bool:
        return self.least_of(resource) > 0

    def least_of(self, resource: str) -> float:
        """Among the nodes that have any."""
        nodes = self._processes.launcher.cluster((), patient=False).nodes
        return min(filter(None, (node.total.get(resource, 0) for node in nodes.values())), default=0)

    def wire(
        self, plan: Plan, name: str, version: str, fallbacks: Sequence[BackendChoice]
    ) -> tuple[Wiring, Sequence[PartitionSpec], str]:
        return self.identify(plan, *as_steps(plan.graph, *wire(plan, name, fallbacks, version)))

    def identify(
        self, plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec]
    ) -> tuple[Wiring, Sequence[PartitionSpec], str]:
        """With its fingerprint. A plan that is in service already keeps its id, and is not loaded again."""
        mark = fingerprint(plan, wiring, specs) if self._is_durable else ""
        if same := [key for key, each in self._adopted.items() if each.fingerprint == mark]:
            wiring = replace(wiring, plan_id=same[0])
            specs = [replace(spec, key=spec.key._replace(plan_id=same[0])) for spec in specs]
        return wiring, specs, mark

    def add(
        self, plan: Plan, wiring: Wiring, specs: Sequence[PartitionSpec], mark: str, settings: LoadSettings
    ) -> Sequence[int]:
        """Gives the replicas that each stage had room for. They are routed. A failure leaves nothing."""
        key = wiring.plan_id
        cores = None if settings.threads else self._cores
        planned = Planned(self._specs.stages(plan, wiring.name, specs, settings), self._specs.given, cores)
        stages, self._planned[key] = planned.pinned(self._pinned, self._processes.launcher), planned
        partitions = [
            [spec for part, spec in zip(plan.partitions, specs, strict=True) if part.stage == index]
            for index in range(len(stages))
        ]

        # No version waits for pinned replicas that the last one lacks too. They are added once it serves.
        may_fall_short = self._pinned is not None and key in self._adopted
        if self._pinned and not may_fall_short:
            planned.check_memory(stages, cluster := self._processes.launcher.cluster((), patient=False))
            may_fall_short = cluster.may_grow

        def want_the_rest(desired: Desired, _: Observed) -> None:
            pairs = zip(desired.plans[key].stages, stages, strict=True)
            own = [_with_least(stage, pinned.request.least) for stage, pinned in pairs]
            desired.plans[key] = replace(desired.plans[key], stages=own)

        def want(desired: Desired, observed: Observed) -> None:
            _end_reservations(desired, observed)
            own = _as_many_as_now(stages, wiring, observed)
            if may_fall_short:
                present = _replicas_serving(wiring.name, observed)
                own = [_with_least(stage, min(stage.request.least, present)) for stage in own]
            if not decoder_of(plan.graph):  # whose caches can be rebuilt
                own = _apart_from_sequences(own, wiring, observed)
            desired.plans[key] = PlanSpec(key, own, wiring, partitions, mark, settings.fallback)

        def counts(_: Desired, observed: Observed) -> list[int] | None:
            if not self._is_ready(observed, key):
                return None
            return [len(observed.plans[key].staying(index)) for index in range(len(stages))]

        self._round += 1
        self._loop.change(want)
        try:
            got = self._loop.wait(counts)
        except Error:
            self.remove(key)
            raise
        if may_fall_short:
            self._loop.change(want_the_rest)
        return [stage.request.most for stage in planned.stages] if self._pinned else got

    def check_scalable(self, plan_ids: Sequence[str]) -> None:
        if all(stage.standalone for key in plan_ids for stage in self._planned[key].stages):
            raise UsageError("It runs on standalone workers, so its replicas are those that --remote names.")

    def scale(self, plan_id: str, replicas: Replicas | None) -> None:
        """Begins to give it these replicas, or with None the planned ones. A failure changes nothing."""
        stages = self._planned[plan_id].pinned(replicas, self._processes.launcher)
        choices = [stage.request.worker.choice for stage in stages if not stage.standalone]
        if not choices:
            return
        cluster = self._processes.launcher.cluster(choices, patient=True)
        self._planned[plan_id].check_memory(stages, cluster)

        def want(desired: Desired, observed: Observed) -> bool:
            plan = observed.plans[plan_id]
            desired.plans[plan_id], plan.error = resized(plan, stages, observed, cluster), None
            plan.retry.reset()
            return True

        self._loop.wait(want)  # unlike a change, it can raise

    def is_scaled(self, plan_id: str) -> bool:
        """Raises an Error if one of the replicas that it lacks could not be added."""

        def look(_: Desired, observed: Observed) -> bool:
            if not (is_done := has_its_replicas(plan := observed.plans[plan_id])) and plan.error is not None:
                raise plan.error
            return is_done

        return self._loop.wait(look)

    @property
    def adopted(self) -> dict[str, Wiring]:
        """By plan id, what the last coordinator has left on offer. It is empty after the first offer."""
        return {key: spec.wiring for key, spec in self._adopted.items() if spec.wiring}

    def remove(self, plan_id: str) -> None:
        """For a plan that has not been offered. If it took over from an adopted one, that goes on."""

        def is_gone(_: Desired, observed: Observed) -> bool | None:
            return not any(plan_id in w.replicas and w.health is Health.UP for w in observed.workers) or None

        if adopted := self._adopted.get(plan_id):
            self._loop.change(lambda desired, _: desired.plans.update({plan_id: adopted}))
            return
        self._loop.change(lambda desired, _: desired.plans.pop(plan_id, None))
        with contextlib.suppress(Error):
            self._loop.wait(is_gone)

    def offer(self, catalogue: Catalogue) -> None:
        """Every other plan drains, and is then unloaded."""
        offered, version = {offer.plan_id for offer in catalogue.offers}, list[int]()

        def want(desired: Desired, observed: Observed) -> None:
            old = desired.catalogue or Catalogue()
            wirings = {key: spec.wiring for key, spec in desired.plans.items() if spec.wiring}
            for text, warning in differences(old, catalogue, wirings):
                observed.record(text, warning)
            desired.plans = {key: spec for key, spec in desired.plans.items() if key in offered}
            desired.catalogue = with_first_loads(old, catalogue)
            desired.gateways, desired.is_planning = self._gateways, False

        def is_offered(_: Desired, observed: Observed) -> bool | None:
            self._check_gateways(observed)
            version[:] = version or [observed.version]
            has_started = self._has_started or (
                any(each.health is Health.UP for each in observed.gateways)
                and all(each.health not in (Health.STARTING, Health.STOPPING) for each in observed.gateways)
            )
            return (has_started and observed.is_announced(version[0])) or None

        self._adopted, self._planned = {}, {key: x for key, x in self._planned.items() if key in offered}
        self._loop.change(want)
        self._loop.wait(is_offered)
        self._has_started = True

    def any_gateway(self) -> Any:
        def find(_: Desired, observed: Observed) -> Any:
            up = (each for each in observed.gateways if each.health is Health.UP and each.version >= 0)
            return next((self._processes.gateways[each.number] for each in up), None)

        return self._loop.wait(find)

    @property
    def addresses(self) -> list[Addresses]:
        """Those of the gateways that there are now."""

        def read(_: Desired, observed: Observed) -> list[Addresses]:
            present = (
                each.process for each in observed.gateways if each.health in (Health.UP, Health.SUSPECT)
            )
            return [process.ports for process in present if process and process.ports]

        return self._loop.wait(read)

    def close(self) -> None:
        """The gateways drain first, while repairs go on. A start that fails leaves what it found serving."""

        def running(_: Desired, observed: Observed) -> list[int]:
            needed = (*observed.gateways, *(each for each in observed.workers if each.was_used))
            return [each.number for each in needed if each.health in (Health.UP, Health.SUSPECT)]

        spared = []
        try:
            with contextlib.suppress(Error):  # it has been closed already
                if self.is_left_running:
                    spared = self._loop.wait(running)
                else:
                    self._gateways = 0
                    self._loop.change(lambda desired, _: setattr(desired, "gateways", 0))
                    self._loop.wait(lambda _, observed: not observed.gateways or None)
        finally:
            self._loop.close()
            self._processes.close(spared)

    @property
    def is_left_running(self) -> bool:
        return self._was_in_service and not self._has_started

    def _reservation(self, choice: BackendChoice) -> str:
        return f"questions for {choice.name}, round {self._round}"

    def _is_ready(self, observed: Observed, plan_id: str) -> bool:
        self._check_gateways(observed)
        plan = observed.plans[plan_id]
        if plan.phase is Phase.FAILED and plan.error is not None:
            raise plan.error
        return plan.phase is Phase.READY

    def _check_gateways(self, observed: Observed) -> None:
        """One that cannot start for the first time fails the server's start."""
        for gateway in observed.gateways if not self._has_started else ():
            if gateway.error is not None and gateway.process is None:
                raise gateway.error
            if gateway.fault is not None:
                raise gateway.fault

    def _client_of(self, worker: Worker) -> WorkerClient | None:
        if worker.health is Health.UP:
            return self._processes.clients.get(worker.number)
        if is_away(worker, time.monotonic()) and worker.process:
            raise UnavailableError(f"The worker at {worker.process.address} does not answer.")
        return None


def _end_reservations(desired: Desired, _: Observed) -> None:
    desired.plans = {key: spec for key, spec in desired.plans.items() if spec.wiring is not None}


def _with_least(stage: StageSpec, least: int) -> StageSpec:
    return replace(stage, request=replace(stage.request, least=least, most=max(least, stage.request.most)))


def _replicas_serving(name: str, observed: Observed) -> int:
    """Those of the smallest stage of the model's latest plan on offer, or else one."""
    offered = (plan for plan in reversed(observed.plans.values()) if plan.was_offered)
    stages = next((plan.stages for plan in offered if plan.spec.name == name), ())
    return min((sum(each.is_healthy for each in stage) for stage in stages), default=0) or 1


def _apart_from_sequences(
    stages: Sequence[StageSpec], wiring: Wiring, observed: Observed
) -> Sequence[StageSpec]:
    """A new version may crash its workers. The last one's requests are run again, but its state is lost."""
    others = (plan.spec.wiring for key, plan in observed.plans.items() if key != wiring.plan_id)
    if not any(each and each.name == wiring.name and each.stateful for each in others):
        return stages
    return [replace(stage, request=replace(stage.request, alone=True)) for stage in stages]


def _as_many_as_now(stages: Sequence[StageSpec], wiring: Wiring, observed: Observed) -> Sequence[StageSpec]:
    """A new version takes over the load of the last, and must not have to grow into it."""

    def raised(stage: StageSpec, count: int) -> StageSpec:
        most = max(stage.request.most, min(count, stage.scaling.most if stage.scaling else 0))
        return replace(stage, request=replace(stage.request, most=most))

    for last in reversed(observed.plans.values()) if any(stage.scaling for stage in stages) else ():
        if (own := last.spec.wiring) and (own.name, own.stage_backends) == (
            wiring.name,
            wiring.stage_backends,
        ):
            return [raised(stage, len(last.staying(index))) for index, stage in enumerate(stages)]
    return stages
