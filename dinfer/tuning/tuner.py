"""Tuning, in its order: the contest of backends, the stages, their threads and replicas, the prediction."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dinfer.dialects import Trait, get_dialect
from dinfer.planner import Plan
from dinfer.planner.machine import available_cores
from dinfer.planner.place import place
from dinfer.planner.plan import Findings
from dinfer.planner.planning import Planner
from dinfer.planner.predict import Link, Timed, predict, predict_replicas
from dinfer.planner.stages import Piece
from dinfer.runtime.load_settings import LoadSettings
from dinfer.tuning.bench import Bench
from dinfer.tuning.budget import Budget, OutOfTime
from dinfer.tuning.contest import Contest
from dinfer.tuning.course import Course, Unmeasurable
from dinfer.tuning.race import Outcome, Part
from dinfer.tuning.staging import Lane, Staging, stage_across, stage_chain

_SEGMENTS, _SEGMENTS_FOR_EACH_STAGE, _MOST_SEGMENTS = 8, 12, 64
_LAST_TIMING_SECONDS = 0.3
# More threads must gain this much, since they take cores from other requests.
_WORTH_THE_THREADS = 0.93
# What a boundary between hosts costs, where none could be measured.
_BETWEEN_HOSTS = Link(3e-4, 1 / 500e6)
_SHARE_WORTH_A_HOST = 0.1


class Tuner:
    def __init__(self, planner: Planner, bench: Bench, settings: LoadSettings, budget: Budget) -> None:
        self._planner, self._bench, self._settings, self._budget = planner, bench, settings, budget
        self.goal = settings.tuning.goal or ("throughput" if bench.served else "latency")
        # On a cluster, the cores of this machine say nothing of a worker's.
        self._most_threads = bench.cores or (1 if bench.served else available_cores())
        threads = settings.threads or (self._most_threads if self.goal == "latency" else 1)
        self._course = Course(planner, bench, budget, settings.tuning, threads)
        self.samples = self._course.samples
        self._contest: Contest | None = None
        self._notes: list[str] = []
        self.finished = True
        """Whether all that was to be measured was."""

    def tune(self, contenders: Sequence[str]) -> Plan:
        pieces: Sequence[Piece] = self._planner.pieces(self._settings.stages)
        lanes: Sequence[Lane] = ()
        if contenders and (reason := _why_answers_vary(self._planner)):
            self._notes.append(
                f"Other backends were not tried: the model {reason}, so one run cannot check them."
            )
        elif contenders:
            self._contest = Contest(self._course, contenders, self._settings.tuning.tolerance)
        with self._noting_failure():
            pieces, lanes = self._choose_pieces(pieces)
        plan = self._planner.plan(
            pieces, self._settings.stages, "another backend was measured to be faster here"
        )
        stages = (replace(stage, workers=lane.sites) for stage, lane in zip(plan.stages, lanes, strict=False))
        self._budget.allow_until(1)
        return self.measure(replace(plan, stages=tuple(stages) or plan.stages), may_resize=True)

    def measure(self, plan: Plan, may_resize: bool) -> Plan:
        """Times the plan as it will run, and predicts from that."""
        placed = self._place(plan, None)
        times: Sequence[Timed] = ()
        with self._noting_failure():
            self._budget.show(0.9, "timing the plan")
            if may_resize:
                plan, times = self._time_with_best_threads(plan)
                placed = self._place(plan, self.goal)
            else:
                threads = [stage.threads or 1 for stage in placed.stages]
                times = self._time(plan, [threads])[0].times
                placed = _with_times(placed, times)
        findings = Findings(
            self.goal if may_resize else None,
            self._budget.spent,
            tuple(self._contest.candidates if self._contest else ()),
        )
        if times and self._bench.served:
            findings = self._with_predictions(findings, placed, times)
        return replace(placed, findings=findings, notes=(*plan.notes, *self._notes))

    def _choose_pieces(self, static: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[Lane]]:
        course, contest, budget = self._course, self._contest, self._budget
        wanted = max(self._settings.stages or 1, len({piece.stage for piece in static}))
        devices = [name for name in (contest.contenders if contest else ()) if self._bench.sites(name)]
        spreads = self.goal == "throughput" and len(devices) > 1 and self._settings.stages is None
        cuts = wanted > len({piece.backend for piece in static})
        if contest is None and not cuts:
            return static, ()
        budget.allow_until(0.6)
        if contest is None:
            course.first_run([course.parts(static)], 0, samples=1)
        else:
            contest.run_heats()
        count = _SEGMENTS_FOR_EACH_STAGE * max(wanted, len(devices)) if cuts or spreads else _SEGMENTS
        with self._noting_failure():
            course.time_segments(
                min(count, _MOST_SEGMENTS), contest.rivals if contest else lambda _segment: ()
            )
        budget.allow_until(0.92)
        winner = contest.choose() if contest else None
        chosen = self._planner.pieces(self._settings.stages, winner) if winner else static
        if not course.segments:
            return chosen, ()
        backends = {unit: piece.backend for piece in chosen for unit in piece.units}
        staging = stage_chain(
            course, [backends[segment.units[0]] for segment in course.segments], self._settings.stages or 1
        )
        if contest and spreads:
            with contextlib.suppress(OutOfTime):
                staging = self._better(staging, stage_across(course, devices, contest.admits), contest)
        most = self._planner.constraints.max_partitions
        if staging is None or len(staging.pieces) > (most or math.inf):
            return chosen, ()
        return staging.pieces, staging.lanes

    def _better(self, chain: Staging | None, spread: Staging | None, contest: Contest) -> Staging | None:
        if (
            spread is None
            or (chain and chain.slowest <= 1.05 * spread.slowest)
            or not contest.passes(spread.pieces)
        ):
            return chain
        contest.prefer(spread.pieces, spread.slowest)
        return spread

    def _time_with_best_threads(self, plan: Plan) -> tuple[Plan, Sequence[Timed]]:
        threads = self._course.threads
        choices = [threads] if self._settings.threads or threads == 1 else [threads, 1]
        many, *one = self._time(plan, [[count] * len(plan.stages) for count in choices])
        stages, times = [], list(many.times)
        for stage in plan.stages:
            seconds = [
                sum(each.times[index].seconds for index in stage.partitions)
                for each in (many, *one)
                if each.times
            ]
            if alone := len(seconds) > 1 and seconds[0] > _WORTH_THE_THREADS * seconds[1]:
                for index in stage.partitions:
                    times[index] = one[0].times[index]
            stages.append(replace(stage, threads=1 if alone else threads))
        return _with_times(replace(plan, stages=tuple(stages)), times), times

    def _time(self, plan: Plan, choices: Sequence[Sequence[int]]) -> list[Outcome]:
        """Once for each choice of the stages' threads. Where a stage has unlike workers, on its first."""
        sites = [next(iter(s.workers or self._bench.sites(s.backend)), "") for s in plan.stages]
        entries = [
            [
                Part(each.backend, each.subgraph, threads[each.stage], sites[each.stage])
                for each in plan.partitions
            ]
            for threads in choices
        ]
        self._course.samples = self._course.samples[:1]
        seconds = max(min(_LAST_TIMING_SECONDS * len(entries), self._budget.left / 2), 1e-9)
        return self._course.first_run(entries, seconds, samples=1)

    def _place(self, plan: Plan, goal: str | None) -> Plan:
        settings, bench = self._settings, self._bench
        placed = place(
            plan, bench.sites, bench.cores, settings.replicas, settings.threads, goal, bench.served
        )
        if goal is None or bench.cores or not bench.served:
            return placed
        stages = []
        for stage in placed.stages:
            sizes = [
                plan.typical_bytes[copy.name] for i in stage.partitions for copy in plan.partitions[i].copies
            ]
            pays = bool(sizes) and _BETWEEN_HOSTS.carry(sum(sizes)) > _SHARE_WORTH_A_HOST * (
                stage.seconds or 0
            )
            stages.append(replace(stage, near_previous=pays))
        return replace(placed, stages=tuple(stages))

    def _with_predictions(self, findings: Findings, plan: Plan, times: Sequence[Timed]) -> Findings:
        bench = self._bench
        sizes = self._course.sizes_at_the_ends()
        planned = predict(plan, times, bench.link(), sizes, bench.cores)
        seconds = sum(timed.seconds for timed in times)
        whole = Timed(seconds, sum(timed.seconds * timed.busy for timed in times) / seconds)
        whole = (self._contest and self._contest.replicated) or whole
        workers = sum(stage.replicas or 1 for stage in plan.stages)
        alone = all(stage.workers for stage in plan.stages) and not self._contest
        replicated = predict_replicas(whole, workers, bench.link(), sizes, None if alone else bench.cores)
        need = sum(stage.memory_bytes for stage in plan.stages)
        fits = all(need <= (stage.memory_limit or need) for stage in plan.stages)
        return replace(findings, predicted=planned, replicated=replicated if fits else None)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """What cannot be measured is planned by estimates, as it is with no tuning."""
        try:
            yield
        except (OutOfTime, Unmeasurable) as failure:
            reason = str(failure) or f"{self._budget.seconds:g} s were too few; --tune-seconds gives more"
            note = f"Not all could be measured: {reason.rstrip('.')}."
            self._notes += [] if note in self._notes else [note]
            self.finished = False


def _with_times(plan: Plan, times: Sequence[Timed]) -> Plan:
    total = sum(timed.seconds for timed in times)
    stages = []
    for stage in plan.stages:
        seconds = sum(times[index].seconds for index in stage.partitions)
        busy = sum(times[index].seconds * times[index].busy for index in stage.partitions) / seconds
        stages.append(replace(stage, seconds=seconds, busy=busy, cost_share=seconds / total))
    return replace(plan, stages=tuple(stages))


def _why_answers_vary(planner: Planner) -> str:
    graph, dialect = planner.graph, get_dialect(planner.graph.dialect)
    if dialect.keeps_state(graph):
        return "keeps state"
    return (
        "draws random numbers" if any(Trait.RANDOM in dialect.traits(graph, x) for x in graph.layers) else ""
    )
