"""From a graph and its settings to a plan: saved, by the order of backends, cached, or tuned."""

import contextlib
from collections import Counter
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.estimates.steps import first_step
from dinfer.compiler.planner.lineup import Lineup, default_backends
from dinfer.compiler.planner.place import place
from dinfer.compiler.planner.planning import Planner
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.errors import Error, InputError, UsageError
from dinfer.ir.graph import Graph, Shape
from dinfer.ir.graph.decoder import decoder_of
from dinfer.measure.tuning.bench import Bench
from dinfer.measure.tuning.budget import Budget
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.signature import Signature

# A prediction that nobody asked for is made only if it is quick.
_PREDICTION_SECONDS, _SLOWEST_RUN_SECONDS, _LARGEST_MODEL_BYTES = 3.0, 0.5, 512 << 20
_MOST_LAYERS = 3000  # an engine can take longer than all of planning to compile more


def choose_plan(
    graph: Graph,
    lineup: Lineup,
    advisors: Advisors,
    settings: LoadSettings,
    bench: Bench,
    predict: bool = False,
) -> Plan:
    """Its stages have their replicas and threads. With `predict`, even a plan that is not tuned is timed."""
    if decoder_of(graph) is None:
        return _choose(graph, lineup, advisors, settings, bench, predict)
    if settings.shapes or settings.tuning.samples:
        raise UsageError("A decoder is planned for steps of one token; leave out shapes and samples.")
    if bench.cores and settings.saved is None:  # one stream is in one stage at a time
        replicas = settings.replicas or 1
        settings = replace(
            settings, replicas=replicas, threads=settings.threads or max(bench.cores // replicas, 1)
        )
    plan = _choose(graph, lineup, advisors, settings, bench, predict=False)
    # A prediction is for requests that each take one run.
    return replace(plan, findings=plan.findings and replace(plan.findings, predicted=None, replicated=None))


def _choose(
    graph: Graph, lineup: Lineup, advisors: Advisors, settings: LoadSettings, bench: Bench, predict: bool
) -> Plan:
    saved, searched = settings.saved, () if settings.saved else lineup.searched
    bench.get_ready(searched)
    advisors.may_be_absent.update(lineup.unnamed)
    needed = [choice.name for choice in lineup.choices if searched]
    needed += [stage.backend for stage in saved.stages] if saved else []
    planner = Planner(
        graph,
        lineup.choices,
        advisors,
        settings.shapes or _shapes_of_a_sample(graph, settings),
        settings.optimization,
        settings.constraints,
        needed,
        bench.memory,
    )
    if saved is not None:
        return _resized(planner.plan_as_saved(saved), settings, bench)
    plan = planner.plan(planner.pieces(settings.stages), settings.stages)
    if not plan.partitions:
        return plan
    stages = Counter(stage.backend for stage in plan.stages)
    may_be_unlike = any(count > 1 and len(bench.addresses(backend)) > 1 for backend, count in stages.items())
    is_small = sum(stage.memory_bytes - stage.cache_bytes for stage in plan.stages) <= _LARGEST_MODEL_BYTES
    if searched or settings.tuning.goal or (may_be_unlike and is_small and settings.tuning.tune_seconds):
        return _tuned(graph, planner, lineup, advisors, settings, bench)
    if predict and settings.tuning.tune_seconds and _is_quick(planner, plan):
        from dinfer.measure.tuning.tuner import Tuner

        budget = Budget(min(_PREDICTION_SECONDS, settings.tuning.tune_seconds), quiet=True)
        return Tuner(planner, bench, settings, budget).predict_only(plan)
    return _placed(plan, settings, bench)


def _shapes_of_a_sample(graph: Graph, settings: LoadSettings) -> dict[str, Shape]:
    free = [name for name in graph.inputs if graph.tensors[name].static_shape is None]
    with contextlib.suppress(InputError):  # whatever runs it will say so
        if free and settings.tuning.samples:
            sample = Signature(graph).check_inputs(settings.tuning.samples[0])
            return {
                name: sample[name].shape
                for name in free
                if graph.tensors[name].dtype is not None and name in sample
            }
    return {}


def _is_quick(planner: Planner, plan: Plan) -> bool:
    """A loop may run for ever on made-up inputs."""
    costs = planner.costs
    work = ((each.backend, sum(costs.work[x] for x in each.subgraph.layers)) for each in plan.partitions)
    size = sum(stage.memory_bytes for stage in plan.stages) + max(costs.bytes.values())
    return (
        len(plan.graph.layers) <= _MOST_LAYERS
        and not any(layer.bodies for layer in plan.graph.layers)
        and sum(planner.estimated_seconds(*entry) for entry in work) <= _SLOWEST_RUN_SECONDS
        and size <= _LARGEST_MODEL_BYTES
    )


def _resized(plan: Plan, settings: LoadSettings, bench: Bench) -> Plan:
    """A saved prediction holds only for the workers that it was made for."""
    placed = _placed(plan, settings, bench)
    if placed.findings is None or placed.stages == plan.stages:
        return placed
    return replace(placed, findings=replace(placed.findings, predicted=None, replicated=None))


def _placed(plan: Plan, settings: LoadSettings, bench: Bench) -> Plan:
    return place(plan, bench.addresses, bench.cores, settings.replicas, settings.threads, None, bench.served)


def _tuned(
    graph: Graph, planner: Planner, lineup: Lineup, advisors: Advisors, settings: LoadSettings, bench: Bench
) -> Plan:
    from dinfer.measure.tuning.cache import CachedPlan
    from dinfer.measure.tuning.tuner import Tuner

    if decoder := decoder_of(graph):
        settings = replace(settings, tuning=replace(settings.tuning, samples=[first_step(graph, decoder)]))
    tuner = Tuner(planner, bench, settings, Budget(settings.tuning.tune_seconds))
    present = [choice for choice in lineup.choices if advisors.is_present(choice.name)]
    machines = [(choice, bench.fingerprint(choice.name), bench.addresses(choice.name)) for choice in present]
    tuning = replace(settings.tuning, goal=tuner.goal, samples=())
    facts = (
        replace(settings, tuning=tuning, backends=None, options=None),
        lineup.searched,
        bench.cores,
        bench.served,
    )
    cache = CachedPlan(graph, tuner.samples, [*facts, *machines])
    if (saved := cache.read()) and saved.findings:
        with contextlib.suppress(Error):  # a backend has since failed to compile a layer
            return planner.plan_as_saved(replace(saved, findings=replace(saved.findings, cached=True)))
    plan = tuner.tune(lineup.searched)
    if lineup.searched:
        plan = replace(plan, backends=_with_safe_fallbacks(plan, lineup))
    if tuner.is_worth_keeping:
        cache.write(SavedPlan.of(plan))
    return plan


def _with_safe_fallbacks(plan: Plan, lineup: Lineup) -> tuple[BackendChoice, ...]:
    """A chosen backend may fall back to the usual backends, but nothing to one that was not checked."""
    usual = [c for c in lineup.choices if c.name in default_backends(plan.graph)]
    used = {stage.backend for stage in plan.stages}
    return (*(c for c in lineup.choices if c.name in used and c not in usual), *usual)
