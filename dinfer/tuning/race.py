"""Times alternatives against each other. They take turns, so that a busy moment slows them all."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dinfer.errors import Error, brief
from dinfer.graph import Array, Graph
from dinfer.planner.predict import Timed
from dinfer.tuning.bench import Bench, Tensors, Trial
from dinfer.tuning.budget import Budget, OutOfTime

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 60
# The first run of a turn finds the caches full of another's data, and perhaps its threads still spinning.
_SETTLING_SECONDS = 0.005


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
                for backend, subgraph, threads, site in parts:
                    budget.check()
                    own.append(
                        _Runner(cleanup.enter_context(bench.open(backend, site, subgraph, threads)), subgraph)
                    )
                outcome.values = [_run_through(own, sample, budget) for sample in reversed(samples)][::-1]
                runners.append((outcome, own))
        end = time.monotonic() + seconds
        for done in range(_MOST_ROUNDS if seconds else 0):
            if done and (budget.left <= 0 or (done >= _LEAST_ROUNDS and time.monotonic() > end)):
                break
            for outcome, own in runners:
                with _blaming(outcome):
                    for runner in own if outcome.error is None else ():
                        runner.take_turn()
        for outcome, own in runners if seconds else ():
            outcome.times = [runner.timed() for runner in own] if outcome.error is None else []
    return outcomes


def one_by_one(
    bench: Bench, budget: Budget, parts: Sequence[Part], samples: Sequence[Tensors], seconds: float
) -> Outcome:
    """As one entry, but with only one part loaded at a time."""
    whole = Outcome([{} for _ in samples])
    for part in parts:
        known = [{**sample, **values} for sample, values in zip(samples, whole.values, strict=True)]
        (outcome,) = race(bench, budget, [[part]], known, seconds / len(parts))
        if outcome.error is not None:
            return outcome
        whole.times += outcome.times
        for values, more in zip(whole.values, outcome.values, strict=True):
            values.update(more)
    return whole


class _Runner:
    def __init__(self, trial: Trial, subgraph: Graph) -> None:
        self._trial, self._names = trial, subgraph.inputs
        self._times: list[float] = []
        self._cpu = self._wall = 0.0

    def run(self, known: Tensors) -> Tensors:
        self._inputs = {name: known[name] for name in self._names}
        return self._trial.run(self._inputs).outputs

    def take_turn(self) -> None:
        cpu, times = self._trial.cpu_seconds(), [self._trial.run(self._inputs).seconds]
        while sum(times) < _SETTLING_SECONDS and len(times) < 5:
            times.append(self._trial.run(self._inputs).seconds)
        self._cpu, self._wall = self._cpu + self._trial.cpu_seconds() - cpu, self._wall + sum(times)
        self._times += times[1:] or times

    def timed(self) -> Timed:
        return Timed(statistics.median_low(self._times), self._cpu / (self._wall or 1))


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
