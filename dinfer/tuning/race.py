"""Times alternatives against each other. They take turns, so that a busy moment slows them all."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dinfer.errors import Error, UnavailableError, brief
from dinfer.graph import Array, Graph
from dinfer.planner.predict import Timed
from dinfer.runtime.retry import with_retries
from dinfer.tuning.bench import Bench, Ran, Tensors, Trial
from dinfer.tuning.budget import Budget, OutOfTime

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 60
# The first run of a turn finds the caches full of another's data, and perhaps its threads still spinning.
_SETTLING_SECONDS, _MOST_RUNS_IN_A_TURN = 0.012, 5


class Part(NamedTuple):
    backend: str
    subgraph: Graph
    threads: int
    site: str = ""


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


def race(
    bench: Bench,
    budget: Budget,
    entries: Sequence[Sequence[Part]],
    samples: Sequence[Tensors],
    seconds: float,
) -> list[Outcome]:
    """Runs every sample once, and times the first for about `seconds`. With 0, it times nothing."""
    outcomes = [Outcome() for _ in entries]
    runners: list[tuple[Outcome, list[_Runner]]] = []
    with contextlib.ExitStack() as cleanup:
        for parts, outcome in zip(entries, outcomes, strict=True):
            with _blaming(outcome):
                own = []
                for part in parts:
                    budget.check()
                    trial = bench.open(part.backend, part.site, part.subgraph, part.threads)
                    own.append(_Runner(cleanup.enter_context(trial), part))
                outcome.values = [_run_through(own, sample, budget) for sample in reversed(samples)][::-1]
                runners.append((outcome, own))
        end = time.monotonic() + seconds
        for done in range(_MOST_ROUNDS if seconds else 0):
            if done and (budget.left <= 0 or (done >= _LEAST_ROUNDS and time.monotonic() > end)):
                break
            for outcome, own in runners:
                with _blaming(outcome):
                    if outcome.error is None:
                        _take_turn(own)
        for outcome, own in runners if seconds else ():
            outcome.times = [runner.timed() for runner in own] if outcome.error is None else []
    return outcomes


class _Runner:
    def __init__(self, trial: Trial, part: Part) -> None:
        self._trial, self._names, self._threads = trial, part.subgraph.inputs, part.threads
        self.times: list[float] = []
        self._cpu = self._wall = 0.0

    def run(self, known: Tensors) -> Tensors:
        self._inputs = {name: known[name] for name in self._names}
        return self.run_again().outputs

    def run_for_cpu(self) -> float:
        """A run that also shows how busy it keeps its process. Gives its time."""
        before, seconds = self._trial.cpu_seconds(), self.run_again().seconds
        self._cpu, self._wall = self._cpu + self._trial.cpu_seconds() - before, self._wall + seconds
        return seconds

    def timed(self) -> Timed:
        """A process also works between its runs, which would swamp the figure for a short one."""
        return Timed(statistics.median_low(self.times), min(self._cpu / (self._wall or 1), self._threads))

    def run_again(self) -> Ran:
        return with_retries(lambda: self._trial.run(self._inputs))


def _take_turn(runners: Sequence[_Runner]) -> None:
    """The parts run in their order, as they will: each finds the caches as the one before left them."""
    laps = [[runner.run_for_cpu() for runner in runners]]
    while sum(map(sum, laps)) < _SETTLING_SECONDS and len(laps) < _MOST_RUNS_IN_A_TURN:
        laps.append([runner.run_again().seconds for runner in runners])
    for runner, *times in zip(runners, *(laps[1:] or laps), strict=True):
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
