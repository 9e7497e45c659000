"""`auto`: the fastest backend for each segment, among those whose answers are good enough."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from dinfer.compiler.planner.cuts.balance import fastest_chain
from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.compiler.planner.estimates.predict import Timed
from dinfer.compiler.planner.lineup import JUDGE
from dinfer.compiler.planner.plan import WHOLE, Candidate
from dinfer.formatting import counted, shortened
from dinfer.ir.dialects import get_dialect
from dinfer.measure.tuning.accuracy import inaccuracy
from dinfer.measure.tuning.bench import Tensors
from dinfer.measure.tuning.budget import OutOfTime
from dinfer.measure.tuning.segments import Segment, SegmentedModel
from dinfer.measure.tuning.timing import Outcome, Part

# A smaller gain may be noise, and is not worth a change in the answers.
_WORTHWHILE = 0.96
# One this many times slower on the whole model is left off the shortlist, or is not timed on its segments.
_CLEARLY_SLOWER, _HOPELESS = 1.1, 3.0
_LAST_RESORT = 1e6
_SECONDS_FOR_A_MODEL = 0.35
_CHAINS_TRIED = 4
_MADE_UP_SAMPLES = 2
# The judge is slow, and the budget can stop it only between parts.
_JUDGED_PARTS = 8
_NAMES_SHOWN = 4


class Timing(NamedTuple):
    seconds: float
    cost: float
    """What counts for the goal: the seconds, each shared among the workers that its backend has."""


class BackendSearch:
    def __init__(
        self,
        model: SegmentedModel,
        searched: Sequence[str],
        tolerance: float | None,
        workers: Callable[[str], int],
    ) -> None:
        """`workers` is how many of a backend's count for the goal."""
        self._model, self._planner, self._budget = model, model.planner, model.budget
        self._tolerance, self._workers = tolerance, workers
        self._asked = searched
        # If the user named the backends and left the engine out, it only takes what they cannot.
        self._usual_is_searched = get_dialect(model.graph.dialect).engine in searched
        self._usual_pieces = self._planner.pieces(None)
        self._usual_name = _name(self._usual_pieces)
        refused = {name: list(self._planner.refusals[name].values()) for name in searched}
        self.backends = [name for name in searched if len(refused[name]) < len(model.graph.layers)]
        self._wholes: dict[str, Outcome] = {}
        self._timings: dict[str, Timing] = {}
        self._flaw_in = cache(self._check_segment)
        self.candidates = [
            Candidate(name, WHOLE, None, f"It runs none: {refused[name][0].rstrip('.')}.")
            for name in searched
            if name not in self.backends
        ]
        self.replicated: Timed | None = None
        """The uncut model on the preferred backends, if they were searched and not chosen."""

    def time_whole_models(self) -> bool:
        """The whole model, on each backend that can have it all. False if its answers are random."""
        model, units = self._model, self._whole_on("")[0].units
        names = [n for n in self.backends if n != self._usual_name and self._planner.can_hold(units, n)]
        entries = [model.parts(self._usual_pieces), *([model.part(name, units)] for name in names)]
        self._budget.show(0.05, f"timing the whole model on {', '.join([self._usual_name, *names])}")
        samples = len(model.samples) or _MADE_UP_SAMPLES
        outcomes = model.first_run(entries, self._seconds_for(len(entries)), samples)
        self._usual, self._wholes = outcomes[0], dict(zip(names, outcomes[1:], strict=True))
        self._timings = self._timings_of([self._usual_name, *names], entries, outcomes)
        return not model.answers_vary(entries[0])

    def alternatives(self, segment: Segment) -> Iterator[str]:
        """One that has taken its worker down would do so again, and use up the time."""
        for name in self.backends:
            crashed = name in self._wholes and self._wholes[name].was_lost
            if not (crashed or self._is_slower(name, _HOPELESS)) and self._planner.can_hold(
                segment.units, name
            ):
                yield name

    def choose(self) -> list[Piece] | None:
        """The best pieces, or None if the preferred backends are as good as any."""
        shortlist = {name: self._whole_on(name) for name in self._wholes if self._passes_whole(name)}
        timings = {name: self._timings[name] for name in (self._usual_name, *shortlist)}
        with contextlib.suppress(OutOfTime):
            if self._model.segments and (mixed := self._best_mix(shortlist)):
                # With other cuts, the same backends can come in the same order as is usual.
                shortlist[_name(mixed) + ", cut elsewhere" * (_name(mixed) == self._usual_name)] = mixed
        with contextlib.suppress(OutOfTime):
            timings = (shortlist and self._time_shortlist(shortlist)) or timings
        ranked = sorted(timings, key=lambda name: timings[name].cost)
        bar = timings[self._usual_name].cost * _WORTHWHILE if self._usual_is_searched else math.inf
        best = next((n for n in ranked if n in shortlist and timings[n].cost < bar), self._usual_name)
        for name in ranked:
            verdict = "Chosen." if name == best else self._why_not(name, timings[name], timings[best])
            self.candidates.append(Candidate(name, WHOLE, timings[name].seconds, verdict, name == best))
        if best in shortlist:
            self._note_usual_is_replaced(timings[self._usual_name].seconds)
        return shortlist.get(best)

    def prefer(self, pieces: Sequence[Piece], slowest: float) -> None:
        """For a pipeline over several devices, which beats the fastest of them alone."""
        lost = "Fewer requests a second than all the devices together."
        self.candidates = [replace(c, chosen=False, verdict=lost) if c.chosen else c for c in self.candidates]
        verdict = "Chosen. The time is its slowest stage's."
        self.candidates.append(Candidate(_name(pieces), WHOLE, slowest, verdict, True))
        self._note_usual_is_replaced(self._usual.seconds)

    def verdicts(self, used: Collection[str]) -> list[Candidate]:
        """The candidates, among which each backend that got no layer has a verdict of its own."""
        judged = {*used, *(each.backends for each in self.candidates if each.layers == WHOLE)}
        rest = (name for name in self._asked if name not in judged)
        return [*self.candidates, *(Candidate(name, WHOLE, None, self._why_unused(name)) for name in rest)]

    def _why_unused(self, name: str) -> str:
        outcomes = [found for segment in self._model.segments if (found := segment.on(name))]
        if tried := next((each for each in self.candidates if name in each.backends.split(" > ")), None):
            why = f"It was tried as {tried.backends} on {tried.layers}. {tried.verdict}"
        elif failed := next((each for each in outcomes if each.error), None):
            why = f"It failed: {failed.problem}"
        elif outcomes:
            why = "It gains too little on the parts that it can run."
        elif self._budget.ran_out or not self._model.segments:
            why = "It could not be timed."
        else:
            why = "It can hold no part of the model."
        if refusals := self._planner.refusals[name]:
            layer, reason = next(iter(refusals.items()))
            such = f"such as {shortened(layer)!r}: {reason.rstrip('.')}"
            return f"{why} It refuses {counted(len(refusals), 'layer')}, {such}."
        return why

    def admits(self, segment: Segment, backend: str) -> bool:
        """Whether the backend may have that segment."""
        outcome = segment.on(backend)
        return bool(outcome and not outcome.error and not self._flaw_in(segment, backend))

    def passes(self, pieces: Sequence[Piece]) -> bool:
        """Whether the model's outputs are good enough when it is run so."""
        (outcome,) = self._model.run([self._model.parts(pieces)], 0)
        flaw = f"It failed: {outcome.problem}" if outcome.error else self._flaw_at_the_end(outcome)
        if flaw:
            self.candidates.append(Candidate(_name(pieces), WHOLE, None, flaw))
        return not flaw

    def _note_usual_is_replaced(self, seconds: float) -> None:
        busy = sum(timed.seconds * timed.busy for timed in self._usual.times) / self._usual.seconds
        # A prediction is for single requests, of which a batch's time says little.
        if self._usual_is_searched and self._model.batch_rows == 1:
            self.replicated = Timed(seconds, busy)

    def _is_slower(self, name: str, factor: float) -> bool:
        """Whether the whole model cost that many times more there than on the preferred backends."""
        timing, usual = self._timings.get(name), self._timings[self._usual_name]
        return self._usual_is_searched and timing is not None and timing.cost > factor * usual.cost

    def _why_not(self, name: str, timing: Timing, best: Timing) -> str:
        if name == self._usual_name and not self._usual_is_searched:
            return "It is not among those named."
        if timing.cost <= best.cost:
            return "Too small a gain."
        return "Slower." if timing.seconds > best.seconds else "Its workers give fewer requests a second."

    def _seconds_for(self, entries: int) -> float:
        return max(min(_SECONDS_FOR_A_MODEL * entries, self._budget.left / 3), 1e-9)

    def _whole_on(self, backend: str) -> list[Piece]:
        return [Piece(backend, 0, [unit for piece in self._usual_pieces for unit in piece.units])]

    def _passes_whole(self, name: str) -> bool:
        whole = self._wholes[name]
        try:
            if whole.error:
                flaw = f"It failed: {whole.problem}"
            elif self._is_slower(name, _CLEARLY_SLOWER):
                flaw = self._why_not(name, self._timings[name], self._timings[self._usual_name])
            else:
                flaw = self._flaw_at_the_end(whole) or self._flaw_inside(name)
        except OutOfTime:
            flaw = "Its answers could not be checked within the time for tuning."
        if flaw:
            self.candidates.append(Candidate(name, WHOLE, None if whole.error else whole.seconds, flaw))
        return not flaw

    def _flaw_inside(self, backend: str) -> str:
        """A classifier gives the same outputs for any noise, so with made-up inputs its inside counts."""
        if self._model.has_real_samples:
            return ""
        if not self._model.segments:
            return "Its outputs agree on made-up inputs, but its inner layers could not be checked."
        flawed = (self._where(s) for s in self._model.segments if not self.admits(s, backend))
        return next(
            (f"Its outputs agree on made-up inputs, but those of {where} do not." for where in flawed), ""
        )

    def _best_mix(self, shortlist: Collection[str]) -> list[Piece] | None:
        """The fastest chain whose segments all pass. Errors can pile up, so then it must pass as a whole."""
        model = self._model
        costs = [
            {
                name: found.seconds / self._workers(name)
                for name in (*self.backends, segment.backend)
                if (found := segment.on(name)) and not found.error
            }
            for segment in model.segments
        ]
        for segment, options in zip(model.segments, costs, strict=True):
            options[segment.backend] *= _WORTHWHILE if segment.backend in self._asked else _LAST_RESORT
        for _ in range(_CHAINS_TRIED):
            chain = self._cheapest_sound_chain(costs)
            moved = [i for i, backend in enumerate(chain) if backend != model.segments[i].backend]
            if not moved:
                return None
            pieces = model.pieces([(backend, 0) for backend in chain])
            if _name(pieces) in shortlist:
                return None
            was_rejected = (
                len(pieces) == 1
                and chain[0] in self._wholes
                and not self._is_slower(chain[0], _CLEARLY_SLOWER)
            )
            if not was_rejected and self.passes(pieces):
                return pieces
            for index in moved[: (len(moved) + 1) // 2]:  # an early error has the most layers to grow in
                del costs[index][chain[index]]
        return None

    def _cheapest_sound_chain(self, costs: list[dict[str, float]]) -> list[str]:
        """A backend for each segment. What fails its check is struck from `costs`."""
        model, link = self._model, self._model.bench.link()
        workers = min(self._workers(name) for options in costs for name in options)
        switches = [link.carry(size) / workers for size in model.bytes_before()]
        while True:
            chain = fastest_chain(costs, switches, self._planner.constraints.max_partitions)
            flawed = [i for i, name in enumerate(chain) if not self.admits(model.segments[i], name)]
            if not flawed:
                return chain
            for index in flawed:
                del costs[index][chain[index]]

    def _time_shortlist(self, shortlist: Mapping[str, list[Piece]]) -> dict[str, Timing]:
        """Empty if the preferred backends fail in it, since then there is no bar."""
        compared = {self._usual_name: self._usual_pieces, **shortlist}
        self._budget.show(0.8, f"timing {', '.join(compared)} side by side")
        entries = list(map(self._model.parts, compared.values()))
        outcomes = self._model.run(entries, 2 * self._seconds_for(len(entries)), self._model.samples[:1])
        if outcomes[0].error:
            return {}
        for name, outcome in zip(compared, outcomes, strict=True):
            if outcome.error:
                self.candidates.append(Candidate(name, WHOLE, None, f"It failed: {outcome.problem}"))
        return self._timings_of(compared, entries, outcomes)

    def _timings_of(
        self, names: Iterable[str], entries: Sequence[Sequence[Part]], outcomes: Sequence[Outcome]
    ) -> dict[str, Timing]:
        """Of those that did not fail, with what their boundaries take."""
        link, timings = self._model.bench.link(), {}
        for name, parts, outcome in zip(names, entries, outcomes, strict=True):
            if outcome.error is None:
                values, times = outcome.values[0], [timed.seconds for timed in outcome.times]
                for index, part in list(enumerate(parts))[1:]:
                    times[index] += link.carry(
                        sum(values[n].nbytes for n in part.subgraph.inputs if n in values)
                    )
                shares = (seconds / self._workers(p.backend) for p, seconds in zip(parts, times, strict=True))
                timings[name] = Timing(sum(times), sum(shares))
        return timings

    @cached_property
    def _verdict(self) -> Sequence[Tensors]:
        """The judge's outputs. Where it lacks a layer, the preferred backends' are all that there is."""
        self._budget.show(0.7, f"checking answers against {JUDGE}")
        parts = [
            self._model.part(JUDGE if self._planner.supports(p.units, JUDGE) else p.backend, p.units)
            for p in self._planner.segments(_JUDGED_PARTS)
        ]
        (outcome,) = self._model.run([parts], 0)
        return self._usual.values if outcome.error else outcome.values

    def _flaw_at_the_end(self, outcome: Outcome) -> str:
        names = [name for name in self._model.graph.outputs if name in outcome.values[0]]
        flaw = inaccuracy(
            self._model.graph, names, outcome.values, self._usual.values, self._verdict, self._tolerance
        )
        return flaw and f"Less accurate: {flaw}."

    def _check_segment(self, segment: Segment, backend: str) -> str:
        model, outcome, own = self._model, segment.on(backend), segment.on(segment.backend)
        if backend == segment.backend or outcome is None or own is None:
            return ""
        if segment.on(JUDGE) is None and self._planner.supports(segment.units, JUDGE):
            entry = [model.part(JUDGE, segment.units)]
            (segment.outcomes[JUDGE, "judge"],) = model.measure([entry], model.known, 0)
        judge = found if (found := segment.on(JUDGE)) and not found.error else own
        flaw = inaccuracy(
            model.graph, own.values[0], outcome.values, own.values, judge.values, self._tolerance
        )
        if flaw:
            self.candidates.append(
                Candidate(backend, self._where(segment), outcome.seconds, f"Less accurate: {flaw}.")
            )
        return flaw

    def _where(self, segment: Segment) -> str:
        first, last = (shortened(segment.units[end].layers[end].name) for end in (0, -1))
        return f"the layer {first!r}" if first == last else f"the layers {first!r} to {last!r}"


def _name(pieces: Iterable[Piece]) -> str:
    names = [backend for backend, _ in itertools.groupby(piece.backend for piece in pieces)]
    return " > ".join(names if len(names) <= _NAMES_SHOWN else [*names[:3], f"{len(names) - 3} more"])
