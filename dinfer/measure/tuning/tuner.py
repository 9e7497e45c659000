"""Tuning, in its order: the search among backends, the stages, their threads and replicas, the prediction."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.compiler.planner.estimates.predict import ClientCall, LinkCost, Timed, predict, predict_replicas
from dinfer.compiler.planner.place import place
from dinfer.compiler.planner.plan import Findings, Prediction
from dinfer.compiler.planner.planning import Planner
from dinfer.compiler.planner.units import Unit
from dinfer.ir.dialects import get_dialect
from dinfer.machine import available_cores
from dinfer.measure.tuning.backend_search import BackendSearch
from dinfer.measure.tuning.batches import choose_batch, may_be_batched
from dinfer.measure.tuning.bench import Bench
from dinfer.measure.tuning.budget import Budget, OutOfTime
from dinfer.measure.tuning.segments import SegmentedModel, Unmeasurable
from dinfer.measure.tuning.staging import StageWorkers, Staging, stage_across, stage_chain
from dinfer.measure.tuning.timing import Part
from dinfer.runtime.load_settings import LoadSettings

_SEGMENTS, _SEGMENTS_FOR_EACH_STAGE, _MOST_SEGMENTS = 8, 12, 64
_LAST_TIMING_SECONDS = 0.3
# More threads must gain this much, since they take cores from other requests.
_WORTH_THE_THREADS = 0.93
# What a boundary between hosts costs, where none could be measured.
_BETWEEN_HOSTS = LinkCost(3e-4, 1 / 500e6)
_SHARE_WORTH_A_HOST = 0.1
_WORTH_THE_DEVICES = 1.05
_MOST_WORKERS_TIMED = 8
_UNCHECKABLE = "Other backends cannot be checked, and so were passed over: the model {}."


class Tuner:
    def __init__(self, planner: Planner, bench: Bench, settings: LoadSettings, budget: Budget) -> None:
        self._planner, self._bench, self._settings, self._budget = planner, bench, settings, budget
        self.goal = settings.tuning.goal or ("throughput" if bench.served else "latency")
        # On a cluster, the cores of this machine say nothing of a worker's.
        self._most_threads = bench.cores or (1 if bench.served else available_cores())
        threads = settings.threads or (self._most_threads if self.goal == "latency" else 1)
        self._model = SegmentedModel(planner, bench, budget, settings.tuning, threads)
        self.samples = self._model.samples
        self._search: BackendSearch | None = None
        self._notes: list[str] = []
        self._failed = False
        self._batch_rows: int | None = None

    @property
    def is_worth_keeping(self) -> bool:
        """Whether another tuning, with as much time, should find the same."""
        return not self._failed and not self._model.lost_a_worker

    def tune(self, searched: Sequence[str]) -> Plan:
        graph, wanted = self._planner.graph, self._settings.stages
        pieces: Sequence[Piece] = self._planner.pieces(wanted)
        groups: Sequence[StageWorkers] = ()
        if searched and get_dialect(graph.dialect).keeps_state(graph):
            self._notes.append(_UNCHECKABLE.format("keeps state"))
        elif searched:
            self._search = BackendSearch(
                self._model, searched, self._settings.tuning.tolerance, self._workers
            )
        asked = self._settings.tuning.max_batch
        batches = (
            bool(searched) and self._bench.served and self.goal == "throughput" and may_be_batched(graph)
        )
        if batches and asked and asked > 1 and not get_dialect(graph.dialect).row_independence(graph).problem:
            self._model.batch_rows = asked
        with self._noting_failure():
            pieces, groups = self._choose_pieces(pieces)
        self._model.batch_rows = 1  # stages are sized, and predictions made, for single requests
        plan = self._planner.plan(pieces, wanted, "another backend was chosen here, by measuring")
        stages = (
            replace(stage, workers=group.addresses) for stage, group in zip(plan.stages, groups, strict=False)
        )
        plan = replace(plan, stages=tuple(stages) or plan.stages)

        self._budget.allow_until(1)
        self._budget.show(0.9, "timing the plan")
        times: Sequence[Timed] = ()
        with self._noting_failure():
            plan, times = self._time_with_best_threads(plan)
        plan = self._place(plan, self.goal if times else None)
        if batches and times and asked is None:
            with self._noting_failure():
                self._choose_batch(plan)
        if self._budget.ran_out:
            self._notes.append(
                f"Not all could be measured in {self._budget.seconds:g} s; --tune-seconds gives more."
            )
        return self._with_findings(plan, times, self.goal)

    def predict_only(self, plan: Plan) -> Plan:
        """Times the plan as it is, to predict from that."""
        plan = self._place(plan, None)
        times: Sequence[Timed] = ()
        with self._noting_failure():
            (times,) = self._time(plan, [[stage.threads or 1 for stage in plan.stages]])
            plan = _with_times(plan, times)
        return plan if self._budget.ran_out else self._with_findings(plan, times, None)

    def _workers(self, backend: str) -> int:
        """Those that would share a backend's requests, if that counts for the goal."""
        if self.goal != "throughput" or not self._bench.served:
            return 1
        return len(self._bench.addresses(backend)) or self._settings.replicas or self._bench.cores or 1

    def _choose_pieces(self, static: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[StageWorkers]]:
        model, budget = self._model, self._budget
        wanted = max(self._settings.stages or 1, len({piece.stage for piece in static}))
        cuts = wanted > len({piece.backend for piece in static})
        budget.allow_until(0.6)
        if self._search and not self._search.time_whole_models():
            self._notes.append(_UNCHECKABLE.format("gives random answers"))
            self._search = None
        search = self._search
        if search is None and not cuts:
            return static, ()
        if not model.samples or (search is None and model.has_real_samples):
            model.first_run([model.parts(static)], 0, samples=1)
        devices = [name for name in (search.backends if search else ()) if self._bench.addresses(name)]
        spreads = self.goal == "throughput" and len(devices) > 1 and self._settings.stages is None
        count = _SEGMENTS_FOR_EACH_STAGE * max(wanted, len(devices)) if cuts or spreads else _SEGMENTS
        with self._noting_failure():
            alternatives = search.alternatives if search else lambda _segment: ()
            model.time_segments(max(wanted, min(count, _MOST_SEGMENTS)), alternatives)
        budget.allow_until(0.92)
        best = search.choose() if search else None
        chosen = self._planner.pieces(self._settings.stages, best) if best else static
        if not model.segments:
            return chosen, ()
        backends = {unit: piece.backend for piece in chosen for unit in piece.units}
        chain = [backends[segment.units[0]] for segment in model.segments]
        staging = stage_chain(model, chain, self._settings.stages or 1)
        if search and spreads:
            with contextlib.suppress(OutOfTime):
                spread = stage_across(model, devices, search.admits)
                if spread and self._beats(spread, staging) and search.passes(spread.pieces):
                    search.prefer(spread.pieces, spread.slowest)
                    staging = spread
        return (staging.pieces, staging.groups) if staging and self._is_allowed(staging) else (chosen, ())

    def _choose_batch(self, placed: Plan) -> None:
        self._budget.show(0.95, "timing batches")
        stages = [placed.stages[partition.stage] for partition in placed.partitions]
        parts = [
            Part(partition.backend, partition.subgraph, stage.threads or 1, next(iter(stage.workers), ""))
            for partition, stage in zip(placed.partitions, stages, strict=True)
        ]
        self._batch_rows, note = choose_batch(self._model, parts)
        self._notes.append(note)

    def _is_allowed(self, staging: Staging) -> bool:
        return len(staging.pieces) <= (self._planner.constraints.max_partitions or math.inf)

    def _beats(self, spread: Staging, chain: Staging | None) -> bool:
        if chain is None:
            return self._is_allowed(spread)
        # A stage's time covers all its standalone workers, but only one of those that are started for it.
        replicas = min(1 if group.addresses else self._workers(group.backend) for group in chain.groups)
        return self._is_allowed(spread) and _WORTH_THE_DEVICES * spread.slowest < chain.slowest / replicas

    def _time_with_best_threads(self, plan: Plan) -> tuple[Plan, Sequence[Timed]]:
        threads = self._model.threads
        choices = [threads] if self._settings.threads or threads == 1 else [threads, 1]
        found = self._time(self._place(plan, None), [[count] * len(plan.stages) for count in choices])
        many, one = found[0], found[-1] or found[0]
        stages, times = [], list(many)
        for stage in plan.stages:
            with_many, with_one = (sum(each[i].seconds for i in stage.partitions) for each in (many, one))
            alone = one is not many and with_many > _WORTH_THE_THREADS * with_one
            for index in stage.partitions if alone else ():
                times[index] = one[index]
            stages.append(replace(stage, threads=1 if alone else threads))
        return _with_times(replace(plan, stages=tuple(stages)), times), times

    def _time(self, placed: Plan, choices: Sequence[Sequence[int]]) -> list[list[Timed]]:
        """Each partition's time, for each choice of the stages' threads. A choice that fails has none.

        On a stage's standalone workers, it is the time that as many alike ones would need to do as much.
        """
        addresses = [stage.workers[:_MOST_WORKERS_TIMED] or ("",) for stage in placed.stages]
        ranks = range(max(map(len, addresses)))
        entries = [
            [
                Part(
                    p.backend,
                    p.subgraph,
                    threads[p.stage],
                    addresses[p.stage][rank % len(addresses[p.stage])],
                )
                for p in placed.partitions
            ]
            for threads in choices
            for rank in ranks
        ]
        seconds = max(min(_LAST_TIMING_SECONDS * len(entries), self._budget.left / 2), 1e-9)
        outcomes = iter(self._model.first_run(entries, seconds, samples=1))
        found = []
        for _ in choices:
            own = [next(outcomes) for _ in ranks]
            each = (
                [o.times[p.index] for o in own[: len(addresses[p.stage])] if o.times]
                for p in placed.partitions
            )
            found.append(
                [Timed(statistics.harmonic_mean(t.seconds for t in times), times[0].busy) for times in each]
                if own[0].times
                else []
            )
        return found

    def _place(self, plan: Plan, goal: str | None) -> Plan:
        settings, bench = self._settings, self._bench
        placed = place(
            plan, bench.addresses, bench.cores, settings.replicas, settings.threads, goal, bench.served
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

    def _with_findings(self, plan: Plan, times: Sequence[Timed], goal: str | None) -> Plan:
        used = {stage.backend for stage in plan.stages}
        candidates = tuple(self._search.verdicts(used) if self._search else ())
        findings = Findings(goal, self._budget.spent, candidates, batch_rows=self._batch_rows)
        if times and self._bench.served:
            sizes = self._model.sizes_at_the_ends()
            client = ClientCall(*sizes, self._bench.client_call(*sizes))
            predicted = predict(plan, times, self._bench.link(), client, self._bench.cores)
            findings = replace(
                findings, predicted=predicted, replicated=self._replicated(plan, times, client)
            )
        return replace(plan, findings=findings, notes=(*plan.notes, *self._notes))

    def _replicated(self, plan: Plan, times: Sequence[Timed], client: ClientCall) -> Prediction | None:
        bench = self._bench
        units = [Unit(list(partition.subgraph.layers)) for partition in plan.partitions]
        if not all(self._planner.room.fits(units, stage.backend) for stage in plan.stages):
            return None
        standalone = {address for stage in plan.stages for address in stage.workers}
        started = sum(stage.replicas or 1 for stage in plan.stages if not stage.workers)
        workers, cores = len(standalone) + started, bench.cores if started else None
        if self._search and self._search.replicated:
            whole, cores = self._search.replicated, bench.cores
            workers = max(workers, self._settings.replicas or bench.cores or 1)
        else:
            seconds = sum(timed.seconds for timed in times)
            whole = Timed(seconds, sum(timed.seconds * timed.busy for timed in times) / seconds)
        return predict_replicas(whole, workers, bench.link(), client, cores)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """What cannot be measured is planned by estimates, as it is with no tuning."""
        try:
            with contextlib.suppress(OutOfTime):
                yield
        except Unmeasurable as failure:
            if not self._failed:
                self._notes.append(f"The model could not be measured: {str(failure).rstrip('.')}.")
            self._failed = True


def _with_times(plan: Plan, times: Sequence[Timed]) -> Plan:
    total = sum(timed.seconds for timed in times)
    stages = []
    for stage in plan.stages:
        seconds = sum(times[index].seconds for index in stage.partitions)
        busy = sum(times[index].seconds * times[index].busy for index in stage.partitions) / seconds
        stages.append(replace(stage, seconds=seconds, busy=busy, cost_share=seconds / total))
    return replace(plan, stages=tuple(stages))
