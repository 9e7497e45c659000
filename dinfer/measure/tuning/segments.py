"""A model as a chain of segments between narrow cuts, and what has been measured of each."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dinfer.compiler.planner.cuts.stages import Piece
from dinfer.compiler.planner.planning import Planner
from dinfer.compiler.planner.settings import Tuning
from dinfer.compiler.planner.units import Unit
from dinfer.errors import InputError
from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Array, Graph
from dinfer.measure.tuning.bench import Bench, Tensors
from dinfer.measure.tuning.budget import Budget
from dinfer.measure.tuning.timing import Outcome, Part, measure
from dinfer.measure.verify.difference import EXACT, difference
from dinfer.measure.verify.random_inputs import random_inputs
from dinfer.runtime.signature import Signature

Location = tuple[str, str]
"""A backend, and the address of a standalone worker or else nothing."""

_REPEATS = 4
_SECONDS_FOR_A_SEGMENT = 0.08


class Unmeasurable(Exception):
    """Its text says why."""


@dataclass(eq=False)
class Segment:
    backend: str
    """The one that the order of preference gives it to."""
    units: Sequence[Unit]
    outcomes: dict[Location, Outcome] = field(default_factory=dict)
    """All on the same inputs, which are what the preferred backends computed before it."""

    def on(self, backend: str) -> Outcome | None:
        found = (outcome for (name, _), outcome in self.outcomes.items() if name == backend)
        return min(found, key=lambda outcome: math.inf if outcome.error else outcome.seconds, default=None)


def rows_of(sample: Tensors) -> int:
    """0 if its tensors differ in that."""
    first, *others = {array.shape[:1] for array in sample.values()}
    return first[0] if first and not others else 0


class SegmentedModel:
    def __init__(self, planner: Planner, bench: Bench, budget: Budget, tuning: Tuning, threads: int) -> None:
        self.planner, self.bench, self.budget, self.threads = planner, bench, budget, threads
        self.segments: Sequence[Segment] = ()
        self._answer: Tensors = {}
        self.has_real_samples = bool(tuning.samples)
        self.samples: Sequence[Tensors] = [
            self.graph.left_out | Signature(self.graph).check_inputs(sample) for sample in tuning.samples
        ]
        self.lost_a_worker = False
        self.batch_rows = 1
        """Whole models are timed in batches of up to this many rows."""
        self.known: list[dict[str, Array]] = []
        """For each sample: its inputs, and what crosses between the segments."""

    @property
    def graph(self) -> Graph:
        return self.planner.graph

    def part(self, backend: str, units: Iterable[Unit], address: str = "") -> Part:
        addresses = self.bench.addresses(backend)
        return Part(
            backend,
            self.planner.subgraph(list(units), backend),
            self.threads,
            address or next(iter(addresses), ""),
        )

    def parts(self, pieces: Sequence[Piece]) -> list[Part]:
        return [self.part(piece.backend, piece.units) for piece in self.planner.pieces(None, pieces)]

    def measure(
        self, entries: Sequence[Sequence[Part]], samples: Sequence[Tensors], seconds: float, copies: int = 1
    ) -> list[Outcome]:
        outcomes = measure(self.bench, self.budget, entries, samples, seconds, copies)
        self.lost_a_worker |= any(outcome.was_lost for outcome in outcomes)
        return outcomes

    def run(
        self, entries: Sequence[Sequence[Part]], seconds: float, samples: Sequence[Tensors] = ()
    ) -> list[Outcome]:
        """Whole models. Side by side, if there is surely room."""
        samples = samples or self.samples
        rows = rows_of(samples[0]) if self.batch_rows > 1 else 0
        backends = {part.backend for parts in entries for part in parts}
        for copies in (max(self.batch_rows // rows, 1) if rows else 1, 1):
            if all(self.planner.room.is_roomy(backend, len(entries), copies) for backend in backends):
                return self.measure(entries, samples, seconds, copies)
        return [self._one_by_one(parts, samples, seconds / len(entries)) for parts in entries]

    def first_run(self, entries: Sequence[Sequence[Part]], seconds: float, samples: int) -> list[Outcome]:
        """On up to that many samples. If there are none, it makes up some that the first entry takes."""
        for tried in [self.samples[:samples]] if self.samples else self._made_up(samples):
            outcomes = self.run(entries, seconds, tried)
            if (error := outcomes[0].error) is None:
                self.samples, self._answer = self.samples or tried, outcomes[0].values[0]
                return outcomes
            if not isinstance(error, InputError):
                raise Unmeasurable(f"it failed: {outcomes[0].problem}")
            if self.has_real_samples:
                raise InputError(f"The model refuses a sample: {error}")
        raise Unmeasurable(f"it refuses made-up inputs, so give a sample ({outcomes[0].problem})")

    def answers_vary(self, parts: Sequence[Part]) -> bool:
        """A dialect takes any custom operator to be possibly random, so only more runs can tell."""
        dialect = get_dialect(self.graph.dialect)
        if not any(Trait.RANDOM in dialect.traits(self.graph, layer) for layer in self.graph.layers):
            return False
        (outcome,) = self.run([parts], 0, [self.samples[0]] * _REPEATS)
        return outcome.error is not None or any(
            not isinstance(value, np.ndarray) or not EXACT.admits(difference(again[name], value))
            for again in outcome.values[1:]
            for name, value in outcome.values[0].items()
        )

    def _made_up(self, count: int) -> Iterator[Sequence[Tensors]]:
        sets = (random_inputs(self.graph, self.planner.shapes, seed) for seed in range(count))
        try:
            for samples in zip(*sets, strict=True):
                yield [self.graph.left_out | sample for sample in samples]
        except InputError as error:
            raise Unmeasurable(f"no inputs can be made up for it ({error})") from None

    def _one_by_one(self, parts: Sequence[Part], samples: Sequence[Tensors], seconds: float) -> Outcome:
        """As one entry, but with only one part loaded at a time."""
        whole = Outcome([{} for _ in samples])
        for part in parts:
            known = [{**sample, **values} for sample, values in zip(samples, whole.values, strict=True)]
            (outcome,) = self.measure([[part]], known, seconds / len(parts))
            if outcome.error is not None:
                return outcome
            whole.times += outcome.times
            for values, more in zip(whole.values, outcome.values, strict=True):
                values.update(more)
        return whole

    def time_segments(self, count: int, alternatives: Callable[[Segment], Iterable[str]]) -> None:
        """Each on its own backend and on its alternatives, at every address of theirs."""
        self.known = [dict(sample) for sample in self.samples]
        segments = [Segment(piece.backend, piece.units) for piece in self.planner.segments(count)]
        for index, segment in enumerate(segments):
            self.budget.show(
                0.2 + 0.5 * index / len(segments), f"timing segment {index + 1} of {len(segments)}"
            )
            backends = dict.fromkeys([segment.backend, *alternatives(segment)])
            locations = [
                (backend, address)
                for backend in backends
                for address in self.bench.addresses(backend) or [""]
            ]
            seconds = min(
                _SECONDS_FOR_A_SEGMENT * len(locations), self.budget.left / (len(segments) - index) / 2
            )
            entries = [[self.part(backend, segment.units, address)] for backend, address in locations]
            outcomes = self.measure(entries, self.known, max(seconds, 1e-9))
            segment.outcomes = dict(zip(locations, outcomes, strict=True))
            if (own := segment.on(segment.backend) or outcomes[0]).error is not None:
                raise Unmeasurable(f"a segment failed: {own.problem}")
            for known, values in zip(self.known, own.values, strict=True):
                known.update(values)
        self.segments = segments

    def sizes_at_the_ends(self) -> tuple[int, int]:
        """The bytes of a request and of its answer."""
        ends = self.samples[0].values(), (self._answer.get(name) for name in self.graph.outputs)
        request, answer = (sum(getattr(array, "nbytes", 0) for array in arrays) for arrays in ends)
        return request, answer

    def bytes_before(self) -> list[int]:
        """What a cut before each segment would have to carry."""
        sizes = [0] * (len(self.segments) + 1)
        parts = [self.planner.subgraph(each.units, each.backend) for each in self.segments]
        last_read = {name: index for index, part in enumerate(parts) for name in part.inputs}
        for index, part in enumerate(parts):
            for name in filter(last_read.__contains__, part.outputs):
                size = getattr(self.known[0].get(name), "nbytes", 0)
                sizes[index + 1] += size
                sizes[last_read[name] + 1] -= size
        return list(itertools.accumulate(sizes[:-1]))

    def pieces(self, keys: Sequence[tuple[str, int]]) -> list[Piece]:
        """From each segment's backend, and its place among that backend's stages."""
        stages: dict[tuple[str, int], int] = {}
        pieces: list[Piece] = []
        for key, segment in zip(keys, self.segments, strict=True):
            stage = stages.setdefault(key, len(stages))
            if pieces and pieces[-1].stage == stage:
                pieces[-1] = replace(pieces[-1], units=[*pieces[-1].units, *segment.units])
            else:
                pieces.append(Piece(key[0], stage, segment.units))
        return pieces
