"""`dinfer.load`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from dinfer.compiler.network import ModelSource, Network, default_name, label_of, read_graphs
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.saved import model_sha256, read_plan
from dinfer.errors import LayersFailed, ModelError, UsageError
from dinfer.ir.dialects.files import pick_signature
from dinfer.ir.graph import Graph
from dinfer.measure.tuning import choose_plan
from dinfer.measure.tuning.bench import LocalBench
from dinfer.options.functions import with_keywords
from dinfer.options.model import LoadOptions
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.local_hosts import LocalHosts
from dinfer.runtime.model import Model


@with_keywords(LoadOptions)
def load(model: ModelSource, options: LoadOptions) -> Model:
    """Loads an .onnx or .tflite file, `hf://owner/repo/file` or a Network, to run in this process."""
    settings = LoadSettings.of(options)
    graph, settings = pick_graph(model, read_graphs(model), options.signature, settings, options.plan)
    return load_graph(graph, default_name(model), settings)


def pick_graph(
    source: ModelSource,
    graphs: Mapping[str, Graph],
    signature: str | None,
    settings: LoadSettings,
    plan_file: str | os.PathLike[str] | None,
) -> tuple[Graph, LoadSettings]:
    """The signature to run and its settings, which a saved plan decides if there is one."""
    if plan_file is None:
        return pick_signature(graphs, signature, label_of(source)), settings
    if isinstance(source, Network):
        raise UsageError("A saved plan is for a model's file, not for a Network.")
    if decided := settings.settled_by_a_saved_plan():
        raise UsageError(f"A saved plan has made its own choice of {', '.join(decided)}; leave that out.")
    saved = read_plan(Path(plan_file))
    if saved.generate != settings.generate:
        made = (
            "with --generate, so it needs that too" if saved.generate else "without --generate; make it again"
        )
        raise UsageError(f"{plan_file} was made {made}.")
    if signature not in (None, saved.signature or next(iter(graphs))):
        raise UsageError(f"{plan_file} is not a plan for the signature {signature!r}.")
    if saved.model_sha256 != (found := model_sha256(graphs.values())):
        raise ModelError(
            f"{plan_file} is a plan for another model: its hash begins {saved.model_sha256[:12]!r}, "
            f"and that of {label_of(source)} {found[:12]!r}. Make the plan again."
        )
    return pick_signature(graphs, saved.signature, label_of(source)), replace(
        settings,
        backends=[f"{each.name}={each.kind}" for each in saved.backends],
        options={
            f"{each.name}.{key}": value for each in saved.backends for key, value in each.options.items()
        },
        shapes=saved.shapes,
        optimization=Optimization(saved.optimize, saved.fp16),
        saved=saved,
    )


def load_graph(graph: Graph, name: str, settings: LoadSettings) -> Model:
    return Model(*load_hosts(graph, name, settings))


def load_hosts(graph: Graph, name: str, settings: LoadSettings) -> tuple[Plan, LocalHosts]:
    lineup = settings.line_up(graph)
    choices = {choice.name: choice for choice in lineup.choices}
    backend = cache(lambda each: choices[each].create())
    advisors = Advisors(backend, settings.fallback)
    while True:  # each round rules some layers out for a backend
        plan = choose_plan(graph, lineup, advisors, settings, LocalBench(backend))
        instances = [choices[stage.backend].create() for stage in plan.stages]
        try:
            return plan, LocalHosts(name, plan, instances, plan.backends if settings.fallback else ())
        except LayersFailed as failure:
            advisors.hand_back(failure)
