"""The limit: the engine in a loop, in one process for each core, with no server and no load generator."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from contenders.contender import Window
from contenders.models import Model
from contenders.processes import Program, running
from dinfer.machine import available_cores


class BareEngine:
    def __init__(self, loops: Sequence[Program]) -> None:
        self._loops = loops

    def prepare(self, model: Model) -> str:
        """Its answers are those that the others are checked against."""
        self.throughput(model, 0.2)
        return ""

    def throughput(self, model: Model, seconds: float) -> Window:
        return _timed(self._loops, seconds)

    def latency(self, model: Model, seconds: float) -> Window:
        return _timed(self._loops[:1], seconds)

    def cpu_seconds(self) -> float:
        return sum(loop.cpu_seconds() for loop in self._loops)


def _timed(loops: Sequence[Program], seconds: float) -> Window:
    for loop in loops:
        loop.write_line(seconds)
    rates, medians, cpus = np.transpose([json.loads(loop.read_line(seconds + 60)) for loop in loops])
    return Window(float(rates.sum()), float(medians.mean()), float(np.average(cpus, weights=rates)))


@contextlib.contextmanager
def engine_loop(model: Model) -> Iterator[Program]:
    """Once the model is loaded and has run."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "inputs.npz"), **model.samples[0])
        with running([sys.executable, "-m", "contenders.bare_loop", model.path, inputs]) as loop:
            loop.read_line()
            yield loop


@contextlib.contextmanager
def start(models: Sequence[Model]) -> Iterator[BareEngine]:
    [model] = models
    with contextlib.ExitStack() as stack:
        yield BareEngine([stack.enter_context(engine_loop(model)) for _ in range(available_cores())])
