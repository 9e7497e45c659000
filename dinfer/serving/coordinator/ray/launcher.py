"""Starts workers as Ray actors."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.errors import BackendError
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.estate import LeftWorker, deed
from dinfer.serving.coordinator.launchers import Started
from dinfer.serving.coordinator.placement.resources import Cluster, Order, Traits, in_words
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.namespace import Site

# For an autoscaler to start a machine, and for that to fetch its image.
NEW_NODE_SECONDS = 600.0

_UNKNOWN = Traits({}, 1)  # its library may be only on nodes that are yet to come


@dataclass(eq=False)
class _Actor:
    actor: Any
    starting: Any
    order: Order
    node: str = ""
    """Once it listens."""


class RayLauncher:
    def __init__(self, site: Site, settings: WorkerSettings, left: Sequence[LeftWorker] = ()) -> None:
        self._site, self._survey, self._settings, self._left = site, site.survey, settings, left
        self._traits: dict[str, Traits] = {}  # by kind, as are the scouts
        self._scouts: dict[str, Any] = {}

    def traits(self, choice: BackendChoice) -> Traits:
        """Another process reads them, so that no engine is imported here."""
        if choice.kind not in self._traits:
            found = self._scout(choice) if self._survey.is_needless() else self._survey.traits(choice)
            if found is None:
                return _UNKNOWN
            self._traits[choice.kind] = found
        return self._traits[choice.kind]

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> Cluster:
        return self._survey.cluster(choices, patient)

    def left_running(self) -> list[tuple[_Actor, Order, Started]]:
        return [
            (_Actor(actor, None, order, node), order, Started(address, node))
            for actor, order, address, node in self._left
        ]

    def launch(self, order: Order, token: str) -> _Actor:
        if order.resources or order.node:
            self._dismiss(order.choice.kind)
        actor = self._scouts.pop(order.choice.kind, None)
        if actor is None:
            actor = self._site.launch(actors.WORKER, order.choice, order.resources, order.node)
        kept = deed(self._settings, token, order) if self._site.name else None
        return _Actor(actor, actors.submit(actor, "start", order.choice, token, self._settings, kept), order)

    def wait_for(self, handle: _Actor, cancelled: threading.Event) -> Started:
        what, seconds = f"a worker for {handle.order.choice.name!r}", actors.START_SECONDS
        if resources := handle.order.resources:
            what += f" with {in_words(resources)}"
            seconds = NEW_NODE_SECONDS if actors.cluster().may_grow else seconds
        check = self._survey.watch(handle.order.node)
        started = Started(*actors.result(handle.starting, what, seconds, cancelled, check))
        handle.node = started.node
        return started

    def stop(self, handles: Sequence[_Actor], gently: bool) -> None:
        for handle in handles:
            if not (gently and handle.node):
                self._survey.suspect(handle.node)
                actors.kill(handle.actor)
        actors.stop([handle.actor for handle in handles if gently and handle.node])

    def close(self) -> None:
        for kind in list(self._scouts):
            self._dismiss(kind)

    def _scout(self, choice: BackendChoice) -> Traits:
        """Most go on as the first worker."""
        scout = self._scouts[choice.kind] = self._site.launch(actors.WORKER, choice, None)
        try:
            found = Traits(
                *actors.result(actors.submit(scout, "traits", choice.kind), f"a worker for {choice.kind!r}")
            )
        except BackendError:
            found = _UNKNOWN
        except BaseException:
            self._dismiss(choice.kind)
            raise
        if found.resources:
            self._dismiss(choice.kind)
        return found

    def _dismiss(self, kind: str) -> None:
        if (scout := self._scouts.pop(kind, None)) is not None:
            actors.kill(scout)
