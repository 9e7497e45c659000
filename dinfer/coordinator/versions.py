"""Brings one version of a model to where it can take requests."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dinfer.backend.registry import parse_choices
from dinfer.coordinator.deployment import Deployment
from dinfer.coordinator.install import install
from dinfer.dialects.files import pick_signature
from dinfer.errors import Error, listing
from dinfer.gateway.catalogue import Offer, Policy
from dinfer.gateway.metadata import check_servable
from dinfer.graph import Graph
from dinfer.network import label_of
from dinfer.passes import Optimization
from dinfer.planner import Plan
from dinfer.planner.place import Sizing, available_cores, size_for_one_machine
from dinfer.repository import Configuration, Entry, Repository, Stamp, Version
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.signature import Signature

if TYPE_CHECKING:
    from dinfer.coordinator.front import Front

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Defaults:
    """The server's settings, for whatever a model's own files leave open."""

    load: LoadSettings
    policy: Policy
    signature: str | None
    fill_cores: bool


@dataclass(frozen=True)
class LoadedVersion:
    stamp: Stamp
    configuration: Configuration
    plans: Mapping[str, Plan]
    """By the name that each signature is served under."""
    offers: Sequence[Offer]


class VersionLoader:
    def __init__(
        self, repository: Repository, deployment: Deployment, front: "Front", defaults: Defaults
    ) -> None:
        self._repository, self._deployment, self._front, self._defaults = (
            repository,
            deployment,
            front,
            defaults,
        )

    def load(self, entry: Entry, version: Version, warm: bool) -> LoadedVersion:
        """A failure leaves nothing of it."""
        own = dict(entry.configuration.load)
        signature = own.pop("signature", self._defaults.signature)
        graphs = self._repository.read(version)
        models = {entry.name: pick_signature(graphs, signature, label_of(version.source))}
        if signature is None:
            models.update((f"{entry.name}.{key}", graph) for key, graph in list(graphs.items())[1:])
        settings = self._settings(models[entry.name], own)
        policy = replace(self._defaults.policy, **entry.configuration.policy)
        notes = [*entry.configuration.notes, *_unknown_tensors(models[entry.name], entry.configuration)]
        plans, plan_ids, offers = {}, [], []
        try:
            for name, graph in models.items():
                plan, wiring = install(
                    self._deployment, graph, name, version.number, settings, partial(self._size, settings)
                )
                plans[name] = plan
                plan_ids.append(wiring.plan_id)
                offers.append(self._offer(wiring.plan_id, policy, settings, notes, warm))
                for note in offers[-1].notes:
                    logger.warning("%s: %s", name, note)
                settings, notes = replace(settings, shapes=None), []  # those were the first signature's
        except Error:
            for plan_id in plan_ids:
                self._deployment.remove(plan_id)
            raise
        return LoadedVersion(version.stamp, entry.configuration, plans, offers)

    def _settings(self, graph: Graph, own: dict[str, Any]) -> LoadSettings:
        usual = self._defaults.load
        optimization = Optimization(
            own.pop("optimize", usual.optimization.enabled), own.pop("fp16", usual.optimization.fp16)
        )
        backends = own.get("backends", usual.backends) or self._deployment.remotes.default_backends(graph)
        # The server's options may be meant for the backends of other models.
        prefixes = {name for choice in parse_choices(backends) for name in (choice.name, choice.kind)}
        options = {k: v for k, v in (usual.options or {}).items() if k.partition(".")[0] in prefixes}
        own["options"] = options | own.get("options", {})
        return replace(usual, optimization=optimization, **own)

    def _size(self, settings: LoadSettings, plan: Plan) -> Sizing:
        check_servable(Signature(plan.graph))
        if not self._defaults.fill_cores:
            return Sizing(settings.replicas or 1, settings.threads or 1)
        on_ray = sum(stage.backend not in self._deployment.remotes.workers for stage in plan.stages)
        return size_for_one_machine(on_ray, available_cores(), settings.replicas, settings.threads)

    def _offer(
        self, plan_id: str, policy: Policy, settings: LoadSettings, notes: list[str], warm: bool
    ) -> Offer:
        shapes = settings.shapes or {}
        if warm:
            self._front.warm(plan_id, shapes)
        if (most := policy.max_batch or 0) < 2:
            return Offer(plan_id, policy, False, tuple(notes))
        if problem := self._front.batching_problem(plan_id, shapes, most):
            return Offer(plan_id, policy, False, (*notes, f"Batching is off, since {problem.rstrip('.')}."))
        return Offer(plan_id, policy, True, tuple(notes))


def _unknown_tensors(graph: Graph, configuration: Configuration) -> list[str]:
    known = {*graph.inputs, *graph.outputs, *graph.input_aliases, *graph.output_aliases}
    if unknown := [name for name in configuration.tensors if name not in known]:
        tensors = listing((*graph.inputs, *graph.outputs))
        return [f"Its configuration speaks of {listing(unknown)}, but it has {tensors}."]
    return []
