"""From a graph and its settings to a plan: saved, by the order of backends, cached, or tuned."""

import contextlib
from collections import Counter
from dataclasses import replace

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error
from dinfer.graph import Graph
from dinfer.planner import Plan
from dinfer.planner.lineup import Lineup, default_backends
from dinfer.planner.place import place
from dinfer.planner.planning import Planner
from dinfer.planner.saved import SavedPlan
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from dinfer.tuning.bench import Bench
from dinfer.tuning.budget import Budget

# A prediction that nobody asked for is made only if it is quick.
_GLANCE_SECONDS, _SLOWEST_RUN_SECONDS, _LARGEST_MODEL_BYTES = 3.0, 0.5, 512 << 20


def choose_plan(
    graph: Graph,
    lineup: Lineup,
    advisors: Advisors,
    settings: LoadSettings,
    bench: Bench,
    predict: bool = False,
) -> Plan:
    """Its stages have their replicas and threads. With `predict`, even a plan that is not tuned is timed."""
    bench.get_ready(lineup.contenders)
    advisors.may_be_absent.update(lineup.contenders)
    needed = [*lineup.contenders, *(choice.name for choice in lineup.choices if lineup.contenders)]
    needed += [stage.backend for stage in settings.saved.stages] if settings.saved else []
    planner = Planner(
        graph,
        lineup.choices,
        advisors,
        settings.shapes,
        settings.optimization,
        settings.constraints,
        needed,
        bench.served,
    )
    if settings.saved is not None:
        return _placed(planner.plan_as_saved(settings.saved), settings, bench)
    plan = planner.plan(planner.pieces(settings.stages), settings.stages)
    if not plan.partitions:
        return plan
    stages = Counter(stage.backend for stage in plan.stages)
    may_be_unlike = any(count > 1 and len(bench.sites(backend)) > 1 for backend, count in stages.items())
    if lineup.contenders or settings.tuning.goal or may_be_unlike:
        return _tuned(graph, planner, lineup, advisors, settings, bench)
    if predict and settings.tuning.seconds and _is_quick(planner, plan):
        from dinfer.tuning.tuner import Tuner

        budget = Budget(min(_GLANCE_SECONDS, settings.tuning.seconds), quiet=True)
        return Tuner(planner, bench, settings, budget).measure(plan, may_resize=False)
    return _placed(plan, settings, bench)


def _is_quick(planner: Planner, plan: Plan) -> bool:
    work = (
        (each.backend, sum(planner.costs.work[x] for x in each.subgraph.layers)) for each in plan.partitions
    )
    seconds = sum(planner.estimated_seconds(*entry) for entry in work)
    return (
        seconds <= _SLOWEST_RUN_SECONDS and sum(s.memory_bytes for s in plan.stages) <= _LARGEST_MODEL_BYTES
    )


def _placed(plan: Plan, settings: LoadSettings, bench: Bench) -> Plan:
    return place(plan, bench.sites, bench.cores, settings.replicas, settings.threads, None, bench.served)


def _tuned(
    graph: Graph, planner: Planner, lineup: Lineup, advisors: Advisors, settings: LoadSettings, bench: Bench
) -> Plan:
    from dinfer.tuning.cache import CachedPlan
    from dinfer.tuning.tuner import Tuner

    tuner = Tuner(planner, bench, settings, Budget(settings.tuning.seconds))
    present = [choice for choice in lineup.choices if advisors.is_present(choice.name)]
    machines = [(choice, bench.fingerprint(choice.name), bench.sites(choice.name)) for choice in present]
    tuning = replace(settings.tuning, goal=tuner.goal, samples=())
    facts = (
        replace(settings, tuning=tuning, backends=None, options=None),
        lineup.contenders,
        bench.cores,
        bench.served,
    )
    cache = CachedPlan(graph, tuner.samples, [*facts, *machines])
    if (saved := cache.read()) and saved.findings:
        with contextlib.suppress(Error):  # a backend has since failed to compile a layer
            return planner.plan_as_saved(replace(saved, findings=replace(saved.findings, cached=True)))
    plan = tuner.tune(lineup.contenders)
    if lineup.contenders:
        plan = replace(plan, backends=_with_safe_fallbacks(plan, lineup))
    if tuner.finished:
        cache.write(SavedPlan.of(plan))
    return plan


def _with_safe_fallbacks(plan: Plan, lineup: Lineup) -> tuple[BackendChoice, ...]:
    """A winner may fall back to the usual backends, but nothing to a contender that was not checked."""
    usual = [c for c in lineup.choices if c.name in default_backends(plan.graph)]
    used = {stage.backend for stage in plan.stages}
    return (*(c for c in lineup.choices if c.name in used and c not in usual), *usual)
