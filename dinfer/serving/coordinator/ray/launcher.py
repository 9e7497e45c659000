"""Starts workers as Ray actors."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dinfer import timers
from dinfer.backend.registry import BackendChoice
from dinfer.errors import BackendError
from dinfer.runtime.settings import WorkerSettings, seconds_to_finalize
from dinfer.serving.coordinator.control.observed import Verdict
from dinfer.serving.coordinator.placement.resources import Cluster, Traits, WorkerSpec, in_words
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.namespace import Namespace
from dinfer.serving.coordinator.ray.records import Record

_UNKNOWN = Traits({}, 1)  # its library may be only on nodes that are yet to come


@dataclass(eq=False)
class WorkerHandle:
    actor: Any
    starting: Any
    spec: WorkerSpec
    node: str = ""
    """Once it listens."""


class RayLauncher:
    def __init__(self, namespace: Namespace, settings: WorkerSettings, first_workers: int = 1) -> None:
        """So many workers for the first backend start side by side, without waiting for a plan."""
        self._namespace, self._nodes, self._settings = namespace, namespace.nodes, settings
        self._traits: dict[str, Traits] = {}  # by kind, as are the probes
        self._probes: dict[str, list[Any]] = {}
        self._first_workers = first_workers

    def traits(self, choice: BackendChoice) -> Traits:
        """Another process reads them, so that no engine is imported here."""
        if choice.kind not in self._traits:
            found = self._probe(choice) if self._nodes.is_needless() else self._nodes.traits(choice)
            if found is None:
                return _UNKNOWN
            self._traits[choice.kind] = found
        return self._traits[choice.kind]

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> Cluster:
        return self._nodes.cluster(choices, patient)

    def launch(self, spec: WorkerSpec, token: str) -> WorkerHandle:
        if spec.resources or (spec.node and not self._nodes.is_needless()):
            self._dismiss(spec.choice.kind)
        try:
            actor = self._probes[spec.choice.kind].pop(0)
        except LookupError:
            actor = self._namespace.launch(actors.WORKER, spec.choice, spec.resources, spec.node)
        kept = Record(self._settings, token, spec).packed() if self._namespace.name else None
        return WorkerHandle(
            actor, actors.submit(actor, "start", spec.choice, token, self._settings, kept), spec
        )

    def wait_for(self, handle: WorkerHandle, cancelled: threading.Event) -> tuple[str, str]:
        what, seconds = f"a worker for {handle.spec.choice.name!r}", actors.START_SECONDS
        if resources := handle.spec.resources:
            what += f" with {in_words(resources)}"
            seconds = timers.NEW_NODE.seconds if actors.cluster().may_grow else seconds
        check = self._nodes.watch(handle.spec.node)
        address, handle.node = actors.result(handle.starting, what, seconds, cancelled, check)
        return address, handle.node

    def reach(self, address: str, node: str) -> Verdict:
        return self._nodes.reach(address, node)

    def stop(self, handles: Sequence[WorkerHandle], gently: bool) -> None:
        for handle in handles:
            if not (gently and handle.node):
                actors.kill(handle.actor)
        more = max((seconds_to_finalize(handle.spec.choice.kind) for handle in handles), default=0)
        actors.stop(
            [handle.actor for handle in handles if gently and handle.node], actors.STOP_SECONDS + more
        )

    def dismiss_probes(self) -> None:
        for kind in list(self._probes):
            self._dismiss(kind)

    def _probe(self, choice: BackendChoice) -> Traits:
        """Most go on as the first workers."""
        count, self._first_workers = self._first_workers, 1
        probes = [self._namespace.launch(actors.WORKER, choice, None) for _ in range(count)]
        self._probes[choice.kind] = probes
        try:
            first, *_ = [actors.submit(probe, "traits", choice.kind) for probe in probes]
            found = Traits(*actors.result(first, f"a worker for {choice.kind!r}"))
        except BackendError:
            found = _UNKNOWN
        except BaseException:
            self._dismiss(choice.kind)
            raise
        if found.resources:
            self._dismiss(choice.kind)
        return found

    def _dismiss(self, kind: str) -> None:
        for probe in self._probes.pop(kind, ()):
            actors.kill(probe)
