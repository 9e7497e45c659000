"""`dinfer.load`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from dinfer.compiler.network import ModelSource, Network, default_name, label_of, read_graphs
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.saved import model_sha256, read_plan
from dinfer.compiler.planner.settings import DEFAULT_TUNE_SECONDS, Constraints, Tuning
from dinfer.errors import LayersFailed, ModelError, UsageError
from dinfer.ir.dialects.files import pick_signature
from dinfer.ir.graph import Graph
from dinfer.measure.tuning import choose_plan
from dinfer.measure.tuning.bench import LocalBench
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.local_hosts import LocalHosts
from dinfer.runtime.model import Model


def load(
    model: ModelSource,
    *,
    backends: str | Sequence[str] | None = None,
    stages: int | None = None,
    threads: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    optimize: bool = True,
    fp16: bool = False,
    fallback: bool = True,
    pins: Mapping[str, str] | None = None,
    keep_slivers: bool = False,
    max_partitions: int | None = None,
    goal: str | None = None,
    tune_seconds: float = DEFAULT_TUNE_SECONDS,
    samples: Sequence[Mapping[str, Any]] = (),
    tolerance: float | None = None,
    plan: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads an .onnx or .tflite file, `hf://owner/repo/file` or a Network, to run in this process.

    Args:
        backends: By preference. The default is the format's own engine, then `reference`. "auto" measures.
        stages: Cut the model into this many stages of similar cost.
        threads: For each engine. The default is all cores.
        signature: One of a TFLite file's signatures. The default is its first.
        shapes: Typical shapes of inputs that have free dimensions, to estimate and measure costs by.
        options: For backends, as in `{"mock.layer_ms": 5}`.
        optimize: False turns every rewrite off, so the layers run as the model has them.
        fp16: Reduce float32 to float16, which changes answers. Inputs and outputs keep their types.
        fallback: False makes a backend's failure an error, where its layers would move to the next backend.
        pins: From patterns for layers' names or operators to backends, as in `{"Conv*": "mock"}`.
        keep_slivers: Keep even the partitions that cost more in boundaries than they can gain.
        max_partitions: Merge partitions until there are no more than this.
        goal: Measure, and plan for "latency" or "throughput".
        tune_seconds: The time that measuring may take.
        samples: Real inputs, each as for `Model.run`, to measure and check candidates on.
        tolerance: Accept a faster candidate whose errors are within this share of an output's peak.
        plan: A file from `dinfer plan --out`, in place of planning.
    """
    settings = LoadSettings(
        backends=backends,
        options=options,
        stages=stages,
        threads=threads,
        shapes=shapes,
        optimization=Optimization(optimize, fp16),
        fallback=fallback,
        constraints=Constraints(pins=pins or {}, keep_slivers=keep_slivers, max_partitions=max_partitions),
        tuning=Tuning(goal=goal, seconds=tune_seconds, samples=samples, tolerance=tolerance),
    )
    graph, settings = pick_graph(model, read_graphs(model), signature, settings, plan)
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
    if decided := [name for name, is_given in _decisions(settings).items() if is_given]:
        raise UsageError(f"A saved plan has made its own choice of {', '.join(decided)}; leave that out.")
    saved = read_plan(Path(plan_file))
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


def _decisions(settings: LoadSettings) -> dict[str, object]:
    """What a saved plan settles. It leaves open what is about the workers, such as threads and replicas."""
    constraints = settings.constraints
    return {
        "backends": settings.backends,
        "options": settings.options,
        "stages": settings.stages,
        "shapes": settings.shapes,
        "optimization": settings.optimization != Optimization(),
        "pins": constraints.pins,
        "partitions": constraints.keep_slivers or constraints.max_partitions,
        "goal": settings.tuning.goal,
    }


def load_graph(graph: Graph, name: str, settings: LoadSettings) -> Model:
    lineup = settings.line_up(graph)
    choices = {choice.name: choice for choice in lineup.choices}
    backend = cache(lambda each: choices[each].create())
    advisors = Advisors(backend, settings.fallback)
    while True:  # each round rules some layers out for a backend
        plan = choose_plan(graph, lineup, advisors, settings, LocalBench(backend))
        instances = [choices[stage.backend].create() for stage in plan.stages]
        try:
            return Model(plan, LocalHosts(name, plan, instances, plan.backends if settings.fallback else ()))
        except LayersFailed as failure:
            advisors.hand_back(failure)
