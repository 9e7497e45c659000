"""Brings one version of a model to where it can take requests."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.lineup import line_up
from dinfer.errors import Error, UnavailableError, listing
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Graph
from dinfer.ir.graph.decoder import decoder_of
from dinfer.loading import pick_graph
from dinfer.machine import available_cores
from dinfer.options.declaring import declared
from dinfer.options.model import GenerationOptions
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.signature import Signature, lacks_batch_dimension
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.runtime.wiring import Wiring
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models import decoders
from dinfer.serving.coordinator.models.hashes import hashing, program_sha256
from dinfer.serving.coordinator.models.install import install
from dinfer.serving.coordinator.models.programs import load_ensemble, load_program
from dinfer.serving.gateway.catalogue import LabelFile, Offer, Origin, Policy
from dinfer.serving.gateway.contract import Contract
from dinfer.serving.gateway.metadata import check_servable
from dinfer.serving.gateway.monitoring.outline import outline_of
from dinfer.serving.gateway.trials.version import Trials
from dinfer.serving.generation.reading import could_generate
from dinfer.serving.repository import Configuration, Entry, Repository, Stamp, Version
from dinfer.serving.repository.contract import bind, typical_shapes, without_unlisted_outputs
from dinfer.serving.repository.ensemble import Found, Interface, interface_of
from dinfer.serving.repository.trial_files import read_trials
from dinfer.serving.repository.triton_config import TRITON_CONFIG

logger = logging.getLogger(__name__)

_TAKEN_OVER = "Its files no longer load, so a worker that it loses cannot be replaced."
_OPEN_IN_A_SAVED_PLAN = (
    "threads",
    "replicas",
    "max_replicas",
    "resources",
    "fallback",
    *declared(GenerationOptions),
)


@dataclass(frozen=True)
class Defaults:
    """The server's settings, for whatever a model's own files leave open."""

    load: LoadSettings
    policy: Policy
    signature: str | None
    plan: str | os.PathLike[str] | None
    fill_cores: bool


class Basis(NamedTuple):
    """All that the load of a version rests on. While it stays the same, so does the outcome."""

    stamp: Stamp
    configuration: Configuration
    steps: Found


@dataclass(frozen=True)
class LoadedVersion:
    basis: Basis
    plans: Mapping[str, Plan]
    """By the name that each signature is served under, as is the next. One from `take_over` has none."""
    interfaces: Mapping[str, Interface]
    offers: Sequence[Offer]


class VersionLoader:
    def __init__(self, repository: Repository, deployment: Deployment, defaults: Defaults) -> None:
        self._repository, self._deployment, self._defaults = repository, deployment, defaults

    def load(self, entry: Entry, version: Version, steps: Found, others: Sequence[Offer]) -> LoadedVersion:
        """A failure leaves nothing of it, but for what was in service already. It may use the `others`."""
        basis, usual = Basis(version.stamp, entry.configuration, steps), self._defaults
        began = time.monotonic()
        if entry.configuration.kind == "file":
            graphs = self._repository.read(version)
            digest = hashing(graphs.values())
            return _with_origin(self._load_file(entry, version, graphs, basis), digest(), began)
        trials = read_trials(entry.configuration, version)
        plan, wiring, offer, most = (
            load_ensemble(self._deployment, entry, version, steps, usual.policy)
            if steps
            else load_program(self._repository, self._deployment, entry, version, usual.load, usual.policy)
        )
        try:
            self._ask_a_gateway("try_version", offer, others, trials, {})
        except Error:
            self._deployment.remove(wiring.plan_id)
            raise
        _log_notes(entry.name, offer)
        interface = _interface(wiring, offer, most, steps)
        loaded = LoadedVersion(basis, {entry.name: plan}, {entry.name: interface}, [offer])
        return _with_origin(loaded, program_sha256(plan.graph), began)

    def take_over(self, offers: Sequence[Offer]) -> LoadedVersion:
        """One that the last coordinator has left serving, as it is. No worker can be given it again."""
        interfaces, wirings = {}, self._deployment.adopted
        for offer in offers:
            wiring = wirings[offer.plan_id]
            config = ModelConfig.FromString(offer.contract.config if offer.contract else b"")
            wiring = replace(wiring, stateful=False) if offer.generation else wiring
            interfaces[wiring.name] = _interface(wiring, offer, config.max_batch_size)
        noted = [replace(each, notes=tuple(dict.fromkeys((*each.notes, _TAKEN_OVER)))) for each in offers]
        return LoadedVersion(Basis(frozenset(), Configuration(), ()), {}, interfaces, noted)

    def _load_file(
        self, entry: Entry, version: Version, graphs: Mapping[str, Graph], basis: Basis
    ) -> LoadedVersion:
        own = dict(entry.configuration.load)
        usual = self._defaults.load
        if "plan" in own:  # it overrides the server's planning flags, as the model's other keys do
            kept = {key: getattr(usual, key) for key in _OPEN_IN_A_SAVED_PLAN}
            usual = LoadSettings().overridden(kept | {"gateways": usual.constraints.gateways})
        signature = own.pop("signature", self._defaults.signature)
        plan_file = own.pop("plan", self._defaults.plan)
        settings = self._settings(next(iter(graphs.values())), usual, own)
        first, settings = pick_graph(version.source, graphs, signature, settings, plan_file)
        cores = available_cores() if self._defaults.fill_cores else None
        if settings.generate:
            return self._load_decoder(entry, version, basis, first, settings, cores)
        trials = read_trials(entry.configuration, version)
        if could_generate(first):
            logger.warning(
                "%s is served as tensors, cache and all; --generate serves it as text.", entry.name
            )
        first, classes = get_dialect(first.dialect).scores_as_tensors(first)
        policy, contract = self._defaults.policy, None
        if (listed := entry.configuration.listing) is not None:
            first, contract, max_batch, controls = bind(first, listed, policy.max_batch)
            contract = replace(contract, config=entry.configuration.stated.SerializeToString())
            first = without_unlisted_outputs(
                first, contract, bool(settings.saved or settings.constraints.pins)
            )
            policy = replace(
                policy, max_batch=max_batch, controls=controls, needs_sequence=bool(listed.made_inputs)
            )
            if not settings.saved:
                settings = replace(settings, shapes=typical_shapes(first, contract, settings.shapes))
        models = {entry.name: first}
        if signature is None and plan_file is None:
            models.update((f"{entry.name}.{key}", graph) for key, graph in list(graphs.items())[1:])
        models = dict(get_dialect(first.dialect).share_variables(models))
        policy = replace(policy, **entry.configuration.policy)
        settings = replace(settings, tuning=replace(settings.tuning, max_batch=policy.max_batch))
        for output, names in classes.items():
            logger.info("%s: the columns of %r are the classes %s.", entry.name, output, listing(names))
            policy = replace(policy, labels={output: LabelFile("", names), **policy.labels})
        notes = entry.configuration.notes
        plans, interfaces, plan_ids, offers = {}, {}, [], []
        try:
            for name, graph in models.items():
                plan, wiring = install(
                    self._deployment, graph, name, version.number, settings, cores, _check_servable
                )
                plans[name] = plan
                plan_ids.append(wiring.plan_id)
                terms = contract if name == entry.name else None
                offer = Offer(wiring.plan_id, policy, notes=tuple(notes), contract=terms)
                self._ask_a_gateway("try_version", offer, (), trials, settings.shapes or {})
                offer = self._with_batching(offer, plan, wiring, settings)
                together = tuple(models) if graph.shared_variables else ()
                offers.append(replace(offer, outline=outline_of(plan), sequence_models=together))
                interfaces[name] = _interface(wiring, offer, listed.max_batch_size if listed and terms else 0)
                _log_notes(name, offer)
                # These were for the first signature.
                policy, trials = replace(policy, controls=(), needs_sequence=False), Trials()
                tuning = replace(settings.tuning, samples=())
                constraints = replace(settings.constraints, pins={})
                settings, notes = replace(settings, shapes=None, tuning=tuning, constraints=constraints), []
        except Error:
            for plan_id in plan_ids:
                self._deployment.remove(plan_id)
            raise
        return LoadedVersion(basis, plans, interfaces, offers)

    def _load_decoder(
        self,
        entry: Entry,
        version: Version,
        basis: Basis,
        graph: Graph,
        settings: LoadSettings,
        cores: int | None,
    ) -> LoadedVersion:
        name, configuration = entry.name, entry.configuration
        with self._repository.reading(version):
            graph, files = decoders.read_to_serve(version, configuration, graph, settings)
        plan, wiring = install(self._deployment, graph, name, version.number, settings, cores, lambda _: None)
        try:
            abilities = self._ask_a_gateway("find_abilities", wiring.plan_id, decoder_of(graph))
        except Error:
            self._deployment.remove(wiring.plan_id)
            raise
        policy = replace(self._defaults.policy, **configuration.policy)
        ignored = [f"Ignored in {TRITON_CONFIG}: model_warmup."] * bool(configuration.stated.model_warmup)
        offer = decoders.offer_of(plan, wiring, files, abilities, policy, configuration.notes + ignored)
        _log_notes(name, offer)
        interface = _interface(
            replace(wiring, stateful=False), offer, 0
        )  # its sequences are not its clients'
        return LoadedVersion(basis, {name: plan}, {name: interface}, [offer])

    def _settings(self, graph: Graph, usual: LoadSettings, own: dict[str, Any]) -> LoadSettings:
        settings = usual.overridden(own)
        # The server's options and resources may be meant for the backends of other models.
        remote, pinned = self._deployment.remotes.workers, settings.constraints.pins.values()
        choices = line_up(graph, settings.backends, None, remote, pinned).choices
        prefixes = {name for choice in choices for name in (choice.name, choice.kind)}
        for key, shared in (("options", usual.options), ("resources", usual.resources)):
            fitting = {k: v for k, v in (shared or {}).items() if k.partition(".")[0] in prefixes}
            own[key] = fitting | own.get(key, {})
        return usual.overridden(own)

    def _with_batching(self, offer: Offer, plan: Plan, wiring: Wiring, settings: LoadSettings) -> Offer:
        plan_id, shapes = wiring.plan_id, settings.shapes or {}
        tuned = plan.findings.batch_rows if plan.findings else None
        most = tuned if offer.policy.max_batch is None else offer.policy.max_batch
        if (most or 0) < 2:
            return offer
        rows = get_dialect(plan.graph.dialect).row_independence(_as_served(plan.graph, offer.contract))
        problem = "it keeps state" if wiring.stateful else lacks_batch_dimension(wiring.signature)
        if problem := problem or rows.problem or self._ask_a_gateway("batching_problem", plan_id, shapes):
            return replace(offer, notes=(*offer.notes, f"Batching is off, since {problem.rstrip('.')}."))
        return replace(offer, batch_rows=most, equal_sizes=rows.equal_sizes)

    def _ask_a_gateway(self, method: str, *arguments: object) -> Any:
        """If that one is lost meanwhile, the next is asked."""
        gateway = self._deployment.any_gateway()
        try:
            return gateway.call(method, *arguments)
        except UnavailableError:
            if (other := self._deployment.any_gateway()) is gateway:
                raise
            return other.call(method, *arguments)


def _with_origin(loaded: LoadedVersion, sha256: str, began: float) -> LoadedVersion:
    origin = Origin(sha256, time.time(), time.monotonic() - began)
    return replace(loaded, offers=[replace(offer, origin=origin) for offer in loaded.offers])


def _interface(wiring: Wiring, offer: Offer, max_batch_size: int, steps: Found = ()) -> Interface:
    signature = offer.contract.signature(wiring.signature) if offer.contract else wiring.signature
    return interface_of(signature, offer.policy, max_batch_size, wiring.stateful, steps)


def _log_notes(name: str, offer: Offer) -> None:
    for note in offer.notes:
        logger.warning("%s: %s", name, note)


def _as_served(graph: Graph, contract: Contract | None) -> Graph:
    """With the ranks and sizes to which a configuration holds its inputs, on which batching may rest."""
    if contract is None:
        return graph
    tensors = dict(graph.tensors)
    for spec in contract.inputs.values():
        info = tensors[spec.tensor]
        if listed := spec.info.shape if spec.reshape is None else spec.reshape:
            pairs = zip(listed, info.shape or listed, strict=True)
            tensors[spec.tensor] = replace(info, shape=tuple(own if n is None else n for n, own in pairs))
    return replace(graph, tensors=tensors)


def _check_servable(plan: Plan) -> None:
    check_servable(Signature(plan.graph))
