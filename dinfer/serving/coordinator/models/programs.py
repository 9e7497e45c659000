"""Brings a Python model or an ensemble to where it can take requests. Neither is planned."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dinfer.backend.registry import BackendChoice, parse_choices
from dinfer.compiler.planner import Partition, Plan, Stage
from dinfer.errors import ModelError
from dinfer.formatting import counted
from dinfer.ir.dialects.python import PYTHON, program_graph
from dinfer.ir.graph import Graph
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Wiring, new_plan_id, wire
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.placement.resources import GPU, Resources, resources_by_backend
from dinfer.serving.gateway.catalogue import Offer, Policy
from dinfer.serving.gateway.monitoring.outline import outline_of
from dinfer.serving.gateway.triton_json import as_json
from dinfer.serving.repository import Configuration, Entry, Repository, Version, program
from dinfer.serving.repository.config_message import from_dict
from dinfer.serving.repository.ensemble import Found, check_ensemble
from dinfer.serving.repository.stated_contract import stated_contract
from dinfer.serving.repository.triton_config import read_message

logger = logging.getLogger(__name__)

ENSEMBLE = "ensemble"

# Of a GPU. As on Triton, instances share it with each other and with other Python models.
_GPU_SHARE = 0.01


class Loaded(NamedTuple):
    plan: Plan
    wiring: Wiring
    offer: Offer
    max_batch_size: int


class _Workers(NamedTuple):
    choice: BackendChoice
    standalone: tuple[str, ...]
    resources: Resources
    on_a_gpu: bool
    notes: list[str]


def load_program(
    repository: Repository,
    deployment: Deployment,
    entry: Entry,
    version: Version,
    usual: LoadSettings,
    policy: Policy,
) -> Loaded:
    """Of the server's settings, it takes only those for workers. A failure leaves nothing of it."""
    configuration, name = entry.configuration, entry.name
    own = {"resources": {**_for_python(usual.resources), **configuration.load.get("resources", {})}}
    settings = usual.overridden({**configuration.load, **own, "fallback": False})
    choice, addresses, resources, on_a_gpu, notes = _choose_workers(deployment, configuration, settings)
    instances = len(addresses) or settings.replicas or 1
    config = program.script_config(configuration, name, instances, on_a_gpu)
    script = Path(str(version.source)).relative_to(configuration.folder).as_posix()
    logger.info("Starting %s of %s", counted(instances, "instance"), name)
    with repository.reading(version):
        files = program.shipped_files(configuration, version)
        graph = program_graph(files, script, name, version.number, as_json(config), str(configuration.folder))

    stage = Stage(choice.name, (0,), 1.0, replicas=instances, workers=addresses)
    plan = Plan(graph, (Partition(0, choice.name, 0, graph, ()),), (stage,), {}, {}, backends=(choice,))
    wiring, specs = wire(plan, name, (), version.number)
    stateful = config.HasField("sequence_batching")
    wiring, specs, mark = deployment.identify(
        plan, replace(wiring, is_program=True, stateful=stateful), specs
    )
    with deployment.planning({choice.name: resources}, ()):
        deployment.add(plan, wiring, specs, mark, settings)
    try:
        completed = deployment.worker_with(wiring.plan_id).program_config(wiring.plan_id)
        config = program.normalized(from_dict(completed), name)
        found = read_message(config, configuration.folder, "python")
        assert found.listing is not None
        contract, most = stated_contract(found.listing, config), found.listing.max_batch_size
        controls = tuple(
            each._replace(shape=(1,) * bool(most) + each.shape) for each in found.listing.controls
        )
        policy = _policy(
            policy, entry, **found.policy, controls=controls, needs_sequence=stateful, max_batch=most
        )
    except Exception:
        deployment.remove(wiring.plan_id)
        raise
    rows = most if most > 1 and config.HasField("dynamic_batching") else None
    outline = outline_of(plan) | {"script": script, "files": len(files)}
    offer = Offer(
        wiring.plan_id, policy, rows, (*configuration.notes, *notes), outline=outline, contract=contract
    )
    return Loaded(plan, wiring, offer, most)


def _choose_workers(deployment: Deployment, configuration: Configuration, settings: LoadSettings) -> _Workers:
    remote, wants_a_gpu = deployment.remotes.of_kind(PYTHON), program.wants_a_gpu(configuration)
    options = _for_python(settings.options)
    options |= {f"{PYTHON}.environment": settings.environment} if settings.environment else {}
    (choice,) = parse_choices(f"{remote[0].info.backend if remote else PYTHON}={PYTHON}", options)
    resources = resources_by_backend(settings.resources, [choice], deployment.remotes.workers)[choice.name]
    notes = program.check_environment(configuration, is_chosen=bool(remote or choice.environment))
    if remote and options:
        raise ModelError(
            f"Python models run on the `dinfer worker` at {remote[0].address}, "
            f"so their environment is for its own command to name, with -O {PYTHON}.environment=NAME."
        )
    if remote:
        return _Workers(choice, tuple(client.address for client in remote), resources, wants_a_gpu, notes)
    if wants_a_gpu and GPU not in resources:
        if deployment.has_any(GPU):
            resources = {**resources, GPU: _GPU_SHARE}
        else:
            notes.append("Its instances are KIND_CPU, since no node has a GPU.")
    if choice.environment:  # nodes are found fit or unfit by a backend's name
        choice = replace(choice, name=f"{PYTHON}-{choice.environment}")
    return _Workers(choice, (), resources, bool(resources.get(GPU)), notes)


def _for_python(given: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (given or {}).items() if key.startswith(f"{PYTHON}.")}


def load_ensemble(
    deployment: Deployment, entry: Entry, version: Version, steps: Found, policy: Policy
) -> Loaded:
    """Its plan has no stage, since the gateways run its steps."""
    configuration, name = entry.configuration, entry.name
    assert configuration.listing is not None
    if not configuration.listing.outputs:
        raise ModelError("An ensemble's config must list its inputs and its outputs.")
    config, most = program.normalized(configuration.stated, name), configuration.listing.max_batch_size
    config.platform, config.backend = ENSEMBLE, ""
    contract = stated_contract(configuration.listing, config)
    models = check_ensemble(contract, most, configuration.steps, steps)
    decoupled = config.model_transaction_policy.decoupled = any(model.decoupled for model in models)

    plan = Plan(Graph(ENSEMBLE, name, (), (), (), {}), (), (), {}, {})
    stateful = any(model.stateful for model in models)
    wiring = Wiring(
        name, version.number, new_plan_id(), ENSEMBLE, Signature(plan.graph), (), 0, {}, (), stateful
    )
    wiring, specs, mark = deployment.identify(plan, wiring, ())
    deployment.add(plan, wiring, specs, mark, LoadSettings())
    offer = Offer(
        wiring.plan_id,
        _policy(policy, entry, decoupled=decoupled, max_batch=most),
        notes=tuple(configuration.notes),
        outline=outline_of(plan),
        contract=replace(contract, config=config.SerializeToString()),
    )
    return Loaded(plan, wiring, offer, most)


def _policy(usual: Policy, entry: Entry, **settled: Any) -> Policy:
    """The server's --max-batch and --batch-delay are for models that have a graph."""
    values = {"batch_delay": 0.0, **entry.configuration.policy, **settled}
    return replace(usual, **values)
