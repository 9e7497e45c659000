"""Times alternatives against each other. They take turns, so that a busy moment slows them all."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dinfer.compiler.planner.estimates.predict import Timed
from dinfer.errors import Error, UnavailableError, brief
from dinfer.ir.graph import Array, Graph
from dinfer.measure.tuning.bench import Bench, LoadedPart, Ran, Tensors
from dinfer.measure.tuning.budget import Budget, OutOfTime
from dinfer.runtime.retry import with_retries

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 60
# The first run of a turn finds the caches full of another's data, and perhaps its threads still spinning.
_SETTLING_SECONDS, _MOST_RUNS_IN_A_TURN = 0.012, 5
# They bound the time that batches add: for one batch in the backend search, and for one run of every size.
_LONGEST_BATCH_SECONDS, _LONGEST_ROUND_SECONDS = 0.1, 0.4


class Part(NamedTuple):
    backend: str
    subgraph: Graph
    threads: int
    address: str = ""


@dataclass
class Outcome:
    """Of one entry: some parts that run one after another."""

    values: list[dict[str, Array]] = field(default_factory=list)
    """For each sample, what the parts computed."""
    times: list[Timed] = field(default_factory=list)
    """For each part."""
    error: Exception | None = None

    @property
    def seconds(self) -> float:
        return sum(timed.seconds for timed in self.times)

    @property
    def was_lost(self) -> bool:
        """Whether its worker died or could not be reached."""
        return isinstance(self.error, UnavailableError)

    @property
    def problem(self) -> str:
        return brief(self.error if isinstance(self.error, Error) else repr(self.error), 300)


def measure(
    bench: Bench,
    budget: Budget,
    entries: Sequence[Sequence[Part]],
    samples: Sequence[Tensors],
    seconds: float,
    copies: int = 1,
) -> list[Outcome]:
    """Runs every sample once, and times the first for about `seconds`. With 0, it times nothing.

    What is timed is a batch of up to that many `copies` of it, and the times are each copy's share.
    """
    outcomes = [Outcome() for _ in entries]
    runners: list[tuple[Outcome, list[_Runner]]] = []
    with contextlib.ExitStack() as cleanup:
        for parts, outcome in zip(entries, outcomes, strict=True):
            with _blaming(outcome):
                own = list(map(_Runner, _open(bench, budget, parts, cleanup), parts))
                outcome.values = [_run_through(own, sample, budget) for sample in reversed(samples)][::-1]
                if seconds and copies > 1 and not runners:
                    copies = _copies_taken(own, samples[0], copies, budget)
                if seconds and copies > 1:
                    _run_through(own, joined(samples[0], copies), budget)
                runners.append((outcome, own))
        if seconds:
            _time_in_turns(runners, budget, seconds, copies)
    return outcomes


def measure_batches(
    bench: Bench, budget: Budget, parts: Sequence[Part], sample: Tensors, sizes: Sequence[int]
) -> dict[int, Outcome]:
    """Times one entry on so many copies of the sample. The sizes double, and it leaves out the slow ones."""
    outcomes: dict[int, Outcome] = {}
    runners: list[tuple[Outcome, list[_Runner]]] = []
    with contextlib.ExitStack() as cleanup:
        loaded: list[LoadedPart] = []
        for copies in sizes:
            outcome = outcomes[copies] = Outcome()
            with _blaming(outcome):
                loaded = loaded or _open(bench, budget, parts, cleanup)
                own = list(map(_Runner, loaded, parts))
                outcome.values = [_run_through(own, joined(sample, copies), budget)]
                runners.append((outcome, own))
                # An engine may do much of its compiling in the first run of a shape.
                latest = sum(runner.run_again().seconds for runner in own)
            # A round with the next size would take up to twice that size's time, so 4 times this one's.
            if outcome.error is not None or 4 * latest > min(_LONGEST_ROUND_SECONDS, budget.left / 4):
                break
        if len(runners) > 1:
            _time_in_turns(runners, budget, _LONGEST_ROUND_SECONDS)
    return outcomes


def joined(sample: Tensors, copies: int) -> Tensors:
    return {name: np.concatenate([array] * copies) for name, array in sample.items()}


def _open(
    bench: Bench, budget: Budget, parts: Sequence[Part], cleanup: contextlib.ExitStack
) -> list[LoadedPart]:
    loaded = []
    for part in parts:
        budget.check()
        loaded.append(
            cleanup.enter_context(bench.open(part.backend, part.address, part.subgraph, part.threads))
        )
    return loaded


def _copies_taken(runners: Sequence["_Runner"], sample: Tensors, most: int, budget: Budget) -> int:
    """As many as are quick to run, or 1 if the model fails on a batch, and so will be served without."""
    alone = sum(runner.run_again().seconds for runner in runners)
    copies = max(1, min(most, int(_LONGEST_BATCH_SECONDS / alone)))
    with _blaming(Outcome()):
        _run_through(runners, joined(sample, copies), budget)
        return copies
    _run_through(runners, sample, budget)
    return 1


def _time_in_turns(
    runners: Sequence[tuple[Outcome, Sequence["_Runner"]]], budget: Budget, seconds: float, copies: int = 1
) -> None:
    end = time.monotonic() + seconds
    for done in range(_MOST_ROUNDS):
        if done and (budget.left <= 0 or (done >= _LEAST_ROUNDS and time.monotonic() > end)):
            break
        for outcome, own in runners:
            with _blaming(outcome):
                if outcome.error is None:
                    _take_turn(own)
    for outcome, own in runners:
        outcome.times = [runner.timed(copies) for runner in own] if outcome.error is None else []


class _Runner:
    def __init__(self, loaded: LoadedPart, part: Part) -> None:
        self._loaded, self._names, self._threads = loaded, part.subgraph.inputs, part.threads
        self.times: list[float] = []
        self._cpu = self._wall = 0.0

    def run(self, known: Tensors) -> Tensors:
        self._inputs = {name: known[name] for name in self._names}
        return self.run_again().outputs

    def run_for_cpu(self) -> float:
        """A run that also shows how busy it keeps its process. Gives its time."""
        before, seconds = self._loaded.cpu_seconds(), self.run_again().seconds
        self._cpu, self._wall = self._cpu + self._loaded.cpu_seconds() - before, self._wall + seconds
        return seconds

    def timed(self, copies: int) -> Timed:
        """A process also works between its runs, which would swamp the figure for a short one."""
        busy = min(self._cpu / (self._wall or 1), self._threads)
        return Timed(statistics.median_low(self.times) / copies, busy)

    def run_again(self) -> Ran:
        return with_retries(lambda: self._loaded.run(self._inputs))


def _take_turn(runners: Sequence[_Runner]) -> None:
    """The parts run in their order, as they will: each finds the caches as the one before left them."""
    passes = [[runner.run_for_cpu() for runner in runners]]
    while sum(map(sum, passes)) < _SETTLING_SECONDS and len(passes) < _MOST_RUNS_IN_A_TURN:
        passes.append([runner.run_again().seconds for runner in runners])
    for runner, *times in zip(runners, *(passes[1:] or passes), strict=True):
        runner.times += times


def _run_through(runners: Sequence[_Runner], sample: Tensors, budget: Budget) -> dict[str, Array]:
    values: dict[str, Array] = {}
    for runner in runners:
        budget.check()
        values.update(runner.run({**sample, **values}))
    return values


@contextlib.contextmanager
def _blaming(outcome: Outcome) -> Iterator[None]:
    """A candidate may fail in any way, and that only rules it out."""
    try:
        yield
    except OutOfTime:
        raise
    except Exception as error:
        outcome.error = error
