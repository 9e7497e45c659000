"""Chooses the workers for a plan's stages: those that run already, or new ones. It starts nothing."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from dinfer.serving.coordinator.placement.resources import (
    CPU,
    MEMORY,
    Resources,
    WorkerSpec,
    covers,
    less,
    plus,
)


class Usage(NamedTuple):
    """What one plan takes of one worker."""

    model: str
    stage: int
    memory_bytes: int = 0
    memory_limit: int | None = None


class Placed(Protocol):
    @property
    def spec(self) -> WorkerSpec: ...

    @property
    def node(self) -> str: ...

    @property
    def usages(self) -> Collection[Usage]: ...


Worker = TypeVar("Worker", bound=Placed)


@dataclass(frozen=True)
class PlacementRequest:
    """The replicas of one stage."""

    worker: WorkerSpec
    usage: Usage
    least: int = 1
    most: int = 1
    """Those past the least are left out where there is no room."""
    near_previous: bool = False
    alone: bool = False
    """Whether it is better off on a new worker than with other models."""


@dataclass
class Assignment(Generic[Worker]):
    stages: list[list[Worker | WorkerSpec]]
    evicted: list[Worker] = field(default_factory=list)
    """Idle ones, which must stop so that new ones get their resources."""
    unmet: list[WorkerSpec] = field(default_factory=list)
    """Those of the specs for which no node has room."""


def memory_held(usages: Collection[Usage]) -> int:
    return sum(usage.memory_bytes for usage in usages)


def fit_together(usages: Collection[Usage]) -> bool:
    held = memory_held(usages)
    return len(usages) < 2 or all(held <= (usage.memory_limit or held) for usage in usages)


def assign(
    requests: Sequence[PlacementRequest],
    workers: Sequence[Worker],
    free: Mapping[str, Resources],
    beside: str = "",
    barred: Mapping[str, Collection[str]] | None = None,
    own: Sequence[Worker] = (),
) -> Assignment[Worker]:
    """`free` is by node. `beside` is the node of whatever comes before the first stage.

    `barred` has the nodes that cannot run each backend, and `own` the workers that the plan has already.
    No two replicas get the same worker, nor the same node if another will do.
    Each stage gets its least before any gets more.
    """
    chooser, assignment = (
        _Chooser(workers, free, barred or {}, own),
        Assignment[Worker]([[] for _ in requests]),
    )
    turns = [
        (turn >= request.least, turn, i) for i, request in enumerate(requests) for turn in range(request.most)
    ]
    for optional, turn, index in sorted(turns):
        request, before = requests[index], assignment.stages[index - 1] if index else []
        near = (before[turn % len(before)].node if before else beside) if request.near_previous else ""
        follower = next((each for each in requests[index + 1 : index + 2] if each.near_previous), None)
        if found := chooser.choose(request, near, follower):
            assignment.stages[index].append(found)
            chooser.replicas[request.usage[:2], found.node] += 1
        elif not optional:
            assignment.stages[index].append(request.worker)
            assignment.unmet.append(request.worker)
    assignment.evicted = chooser.evicted
    return assignment


class _Chooser(Generic[Worker]):
    def __init__(
        self,
        workers: Sequence[Worker],
        free: Mapping[str, Resources],
        barred: Mapping[str, Collection[str]],
        own: Sequence[Worker],
    ) -> None:
        self.evicted: list[Worker] = []
        self.replicas = Counter((usage[:2], worker.node) for worker in own for usage in worker.usages)
        """By model and stage, and node."""
        self._open, self._free, self._barred = list(workers), dict(free), barred
        self._idle = [worker for worker in workers if not worker.usages]
        self._workers = Counter(worker.node for worker in (*workers, *own))

    def choose(
        self, request: PlacementRequest, near: str, follower: PlacementRequest | None
    ) -> Worker | WorkerSpec | None:
        spec, usage, stage = request.worker, request.usage, request.usage[:2]
        roomy = [
            worker
            for worker in self._open
            if (worker.spec.choice, worker.spec.needs) == (spec.choice, spec.needs)
            and not spec.is_dedicated
            and (not usage.memory_bytes or fit_together([*worker.usages, usage]))
        ]
        # One with another version of this stage may have the weights.
        roomy.sort(
            key=lambda s: (
                all(t[:2] != stage for t in s.usages),
                self.replicas[stage, s.node],
                len(s.usages),
            )
        )
        fit = [node for node in self._free if node not in self._barred.get(spec.choice.name, ())]
        suited = [s for s in roomy if _has_reserved(s, spec) and not (request.alone and s.usages)]
        if close := [worker for worker in suited if near in ("", worker.node)]:
            return self._take(close[0])
        if near in fit and self._has_room(near, spec.resources):
            return self._start(spec, near)
        if suited:
            return self._take(suited[0])
        if nodes := [node for node in fit if self._has_room(node, spec.resources)]:
            started = self._start(spec, min(nodes, key=lambda node: self._rank(node, request, follower)))
            return started if follower or spec.resources or len(self._free) > 1 else spec
        # With all devices taken, a reservation is less to lose than the model.
        no_device = not any(self._has_room(node, spec.needs) for node in fit)
        return self._take(roomy[0]) if roomy and no_device else None

    def _take(self, worker: Worker) -> Worker:
        self._open.remove(worker)
        return worker

    def _idle_on(self, node: str) -> list[Worker]:
        return [worker for worker in self._idle if worker.node == node and worker in self._open]

    def _has_room(self, node: str, need: Resources) -> bool:
        free = self._free[node]
        for worker in self._idle_on(node):
            free = plus(free, worker.spec.resources)
        return covers(free, need)

    def _rank(
        self, node: str, request: PlacementRequest, follower: PlacementRequest | None
    ) -> tuple[int, ...]:
        """A node with no CPU is a head that wants no work."""
        spec, twins = request.worker, self.replicas[request.usage[:2], node]
        both = plus(spec.resources, follower.worker.resources if follower else {})
        evicts = not covers(self._free[node], spec.resources)
        return not self._has_room(node, both), evicts, CPU not in self._free[node], twins, self._workers[node]

    def _start(self, spec: WorkerSpec, node: str) -> WorkerSpec:
        for worker in self._idle_on(node):
            short = (n for n, amount in spec.resources.items() if not covers(self._free[node], {n: amount}))
            if not worker.spec.resources.keys().isdisjoint(short):
                self.evicted.append(self._take(worker))
                self._free[node] = plus(self._free[node], worker.spec.resources)
                self._workers[node] -= 1
        self._free[node] = less(self._free[node], spec.resources)
        self._workers[node] += 1
        return replace(spec, node=node)


def _has_reserved(worker: Placed, spec: WorkerSpec) -> bool:
    """So one that was started for the planner's questions, on whatever node, takes no large stage."""
    wanted = spec.reserved.get(MEMORY, 0)
    return not wanted or worker.spec.reserved.get(MEMORY, 0) - memory_held(worker.usages) >= wanted
