"""`auto`: the fastest backend for each segment, among those whose answers are good enough."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from dinfer.planner.balance import fastest_chain
from dinfer.planner.lineup import JUDGE
from dinfer.planner.plan import Candidate
from dinfer.planner.predict import Timed
from dinfer.planner.stages import Piece
from dinfer.tuning.accuracy import inaccuracy
from dinfer.tuning.bench import Tensors
from dinfer.tuning.budget import OutOfTime
from dinfer.tuning.course import Course, Segment
from dinfer.tuning.race import Outcome, race

Chain = tuple[str, ...]
"""A backend for each segment."""

# A smaller gain may be noise, and is not worth a change in the answers.
_WORTHWHILE = 0.96
# One that is this many times slower on the whole model is not timed on its segments.
_HOPELESS = 3.0
_SECONDS_FOR_A_MODEL = 0.35
_CHAINS_TRIED = 4


class Contest:
    def __init__(self, course: Course, contenders: Sequence[str], tolerance: float | None) -> None:
        self._course, self._planner, self._budget = course, course.planner, course.budget
        self._tolerance = tolerance
        self._asked = contenders
        refused = {name: list(self._planner.refusals[name].values()) for name in contenders}
        self.contenders = [name for name in contenders if len(refused[name]) < len(course.graph.layers)]
        self._wholes: dict[str, Outcome] = {}
        self._flaw_in = cache(self._check_segment)
        self.candidates = [
            Candidate(name, "every layer", None, f"It runs none: {refused[name][0].rstrip('.')}.")
            for name in contenders
            if name not in self.contenders
        ]
        self.replicated: Timed | None = None
        """The model on the preferred backends, uncut."""

    def run_heats(self) -> None:
        """The whole model, on each contender that can have it all."""
        self._usual_pieces = self._planner.pieces(None)
        self._usual_name = _name(piece.backend for piece in self._usual_pieces)
        units = [unit for piece in self._usual_pieces for unit in piece.units]
        names = [n for n in self.contenders if n != self._usual_name and self._planner.can_hold(units, n)]
        entries = [
            self._course.parts(self._usual_pieces),
            *([self._course.part(name, units)] for name in names),
        ]
        self._budget.show(0.05, f"timing the whole model on {', '.join([self._usual_name, *names])}")
        self._usual, *others = self._course.first_run(entries, self._seconds_for(len(entries)))
        self._wholes = dict(zip(names, others, strict=True))
        busy = sum(timed.seconds * timed.busy for timed in self._usual.times) / self._usual.seconds
        self.replicated = Timed(self._usual.seconds, busy)

    def rivals(self, segment: Segment) -> Iterator[str]:
        for name in self.contenders:
            whole = self._wholes.get(name)
            hopeless = whole and not whole.error and whole.seconds > _HOPELESS * self._bar
            if not hopeless and self._planner.can_hold(segment.units, name):
                yield name

    def choose(self) -> list[Piece] | None:
        """The winner's pieces, or None if the preferred backends are as good as any."""
        finalists = {name: self._whole_on(name) for name in self._wholes if self._passes_whole(name)}
        with contextlib.suppress(OutOfTime):
            if self._course.segments and (mixed := self._best_mix()):
                finalists.setdefault(_name(piece.backend for piece in mixed), mixed)
        times = {name: self._wholes[name].seconds for name in finalists if name in self._wholes}
        times[self._usual_name] = self._usual.seconds
        with contextlib.suppress(OutOfTime):
            times = self._run_final(finalists) if finalists else times
        rivals = sorted((name for name in finalists if name in times), key=times.__getitem__)
        bar = times[self._usual_name] * _WORTHWHILE if self._usual_competes else float("inf")
        winner = next((name for name in rivals if times[name] < bar), self._usual_name)
        for name in sorted(times, key=times.__getitem__):
            verdict = "Chosen." if name == winner else self._why_not(name, times[name] <= times[winner])
            self.candidates.append(Candidate(name, "every layer", times[name], verdict, name == winner))
        return finalists.get(winner)

    def prefer(self, pieces: Sequence[Piece], slowest: float) -> None:
        """For a pipeline over several devices, which beats the fastest of them alone."""
        lost = "Fewer requests a second than all the devices together."
        self.candidates = [replace(c, chosen=False, verdict=lost) if c.chosen else c for c in self.candidates]
        name = _name(piece.backend for piece in pieces)
        self.candidates.append(
            Candidate(name, "every layer", slowest, "Chosen. The time is its slowest stage's.", True)
        )

    def admits(self, segment: Segment, backend: str) -> bool:
        """Whether the backend may have that segment."""
        outcome = segment.on(backend)
        return bool(outcome and not outcome.error and not self._flaw_in(segment, backend))

    def passes(self, pieces: Sequence[Piece]) -> bool:
        """Whether the model's outputs are good enough when it is run so."""
        (outcome,) = self._course.run([self._course.parts(pieces)], 0)
        flaw = f"It failed: {outcome.problem}" if outcome.error else self._flaw_at_the_end(outcome)
        if flaw:
            self.candidates.append(
                Candidate(_name(piece.backend for piece in pieces), "every layer", None, flaw)
            )
        return not flaw

    @property
    def _usual_competes(self) -> bool:
        """If the user named the contenders and left it out, it only takes what they cannot."""
        return self._usual_pieces[0].backend in self._asked

    @property
    def _bar(self) -> float:
        times = [whole.seconds for whole in self._wholes.values() if not whole.error]
        return self._usual.seconds if self._usual_competes or not times else max(times)

    def _why_not(self, name: str, as_fast: bool) -> str:
        if name == self._usual_name and not self._usual_competes:
            return "It is not among those named."
        return "Too small a gain." if as_fast else "Slower."

    def _seconds_for(self, entries: int) -> float:
        return max(min(_SECONDS_FOR_A_MODEL * entries, self._budget.left / 3), 1e-9)

    def _whole_on(self, backend: str) -> list[Piece]:
        return [Piece(backend, 0, [unit for piece in self._usual_pieces for unit in piece.units])]

    def _passes_whole(self, name: str) -> bool:
        whole = self._wholes[name]
        try:
            if whole.error:
                flaw = f"It failed: {whole.problem}"
            elif self._usual_competes and whole.seconds > self._usual.seconds * 1.1:
                flaw = "Slower."
            else:
                flaw = self._flaw_at_the_end(whole) or self._flaw_inside(name)
        except OutOfTime:
            flaw = "Its answers could not be checked within the time for tuning."
        if flaw:
            self.candidates.append(
                Candidate(name, "every layer", None if whole.error else whole.seconds, flaw)
            )
        return not flaw

    def _flaw_inside(self, backend: str) -> str:
        """A classifier gives the same outputs for any noise, so with made-up inputs its inside counts."""
        if self._course.has_real_samples or self._tolerance is not None:
            return ""
        if not self._course.segments:
            raise OutOfTime
        flawed = (self._where(s) for s in self._course.segments if not self.admits(s, backend))
        return next((f"Its outputs agree on made-up inputs, but {where} do not." for where in flawed), "")

    def _best_mix(self) -> list[Piece] | None:
        """The fastest chain whose segments all pass. Errors can pile up, so then it must pass as a whole."""
        course = self._course
        times = [
            {
                name: found.seconds
                for name in (*self.contenders, s.backend)
                if (found := s.on(name)) and not found.error
            }
            for s in course.segments
        ]
        for segment, options in zip(course.segments, times, strict=True):
            # It stays, but only as a last resort if it does not compete.
            options[segment.backend] *= _WORTHWHILE if segment.backend in self._asked else 1e6
        switches = list(map(course.bench.link().carry, course.bytes_before()))
        for _ in range(_CHAINS_TRIED):
            chain = self._fastest_sound_chain(times, switches)
            moved = [
                index for index, segment in enumerate(course.segments) if chain[index] != segment.backend
            ]
            pieces = course.pieces([(backend, 0) for backend in chain])
            most = self._planner.constraints.max_partitions
            if not moved:
                return None
            if len(pieces) <= (most or len(pieces)) and self.passes(pieces):
                return pieces
            for index in moved[: (len(moved) + 1) // 2]:  # an early error has the most layers to grow in
                del times[index][chain[index]]
        return None

    def _fastest_sound_chain(self, times: list[dict[str, float]], switches: Sequence[float]) -> Chain:
        while True:
            chain = fastest_chain(times, switches)
            pairs = enumerate(zip(self._course.segments, chain, strict=True))
            if not (flawed := [index for index, (segment, name) in pairs if not self.admits(segment, name)]):
                return tuple(chain)
            for index in flawed:
                del times[index][chain[index]]

    def _run_final(self, finalists: dict[str, list[Piece]]) -> dict[str, float]:
        entrants = {self._usual_name: self._usual_pieces, **finalists}
        self._budget.show(0.8, f"timing {', '.join(entrants)} side by side")
        entries = list(map(self._course.parts, entrants.values()))
        outcomes = self._course.run(entries, 2 * self._seconds_for(len(entries)))
        if outcomes[0].error:
            raise OutOfTime  # the heats' times will have to do
        link = self._course.bench.link()
        times = {}
        for name, parts, outcome in zip(entrants, entries, outcomes, strict=True):
            if not outcome.error:
                values = outcome.values[0]
                sizes = (
                    sum(values[n].nbytes for n in part.subgraph.inputs if n in values) for part in parts[1:]
                )
                times[name] = outcome.seconds + sum(map(link.carry, sizes))
        return times

    @cached_property
    def _verdict(self) -> Sequence[Tensors]:
        """The judge's outputs. Where it lacks a layer, the preferred backends' are all that there is."""
        self._budget.show(0.7, f"checking answers against {JUDGE}")
        pieces = [
            Piece(JUDGE if self._planner.supports(piece.units, JUDGE) else piece.backend, 0, piece.units)
            for piece in self._usual_pieces
        ]
        (outcome,) = self._course.run([self._course.parts(pieces)], 0)
        return self._usual.values if outcome.error else outcome.values

    def _flaw_at_the_end(self, outcome: Outcome) -> str:
        names = [name for name in self._course.graph.outputs if name in outcome.values[0]]
        flaw = inaccuracy(
            self._course.graph, names, outcome.values, self._usual.values, self._verdict, self._tolerance
        )
        return flaw and f"Less accurate: {flaw}."

    def _check_segment(self, segment: Segment, backend: str) -> str:
        course, outcome, own = self._course, segment.on(backend), segment.on(segment.backend)
        if backend == segment.backend or outcome is None or own is None:
            return ""
        if segment.on(JUDGE) is None and self._planner.supports(segment.units, JUDGE):
            entry = [course.part(JUDGE, segment.units)]
            (segment.outcomes[JUDGE, "judge"],) = race(course.bench, self._budget, [entry], course.known, 0)
        judge = found if (found := segment.on(JUDGE)) and not found.error else own
        flaw = inaccuracy(
            course.graph, own.values[0], outcome.values, own.values, judge.values, self._tolerance
        )
        if flaw:
            self.candidates.append(
                Candidate(backend, self._where(segment), outcome.seconds, f"Less accurate: {flaw}.")
            )
        return flaw

    def _where(self, segment: Segment) -> str:
        return f"the layers {segment.units[0].layers[0].name!r} to {segment.units[-1].layers[-1].name!r}"


def _name(backends: Iterable[str]) -> str:
    return " > ".join(backend for backend, _ in itertools.groupby(backends))
