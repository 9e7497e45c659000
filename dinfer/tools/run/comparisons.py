"""A run's outputs against those of files, other backends or the stock interpreter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer.ir.tensorfiles import ReadOptions, TensorFile
from dinfer.measure.verify.difference import Difference, Tolerance, difference
from dinfer.tools.run.iterations import Iteration, Tensors

Expected = Callable[[Iteration], Tensors]


@dataclass(frozen=True)
class Finding:
    output: str
    iteration: int
    difference: Difference
    byte_rmse: float | None
    used: float
    """The error over what the tolerance allows."""

    @property
    def passed(self) -> bool:
        return self.used <= 1

    def as_json(self) -> dict[str, Any]:
        own = {"name": self.output, "iteration": self.iteration, "passed": self.passed}
        return own | {"byte_rmse": self.byte_rmse} | self.difference.as_json()


class Comparison:
    """Checks every iteration, and keeps each output's worst."""

    def __init__(
        self, against: str, expected: Expected, outputs: Sequence[TensorInfo], tolerance: Tolerance
    ) -> None:
        self.against, self.tolerance = against, tolerance
        self.worst: dict[str, Finding] = {}
        self._expected, self._outputs = expected, outputs

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.worst.values() if not finding.passed]

    def check(self, iteration: Iteration) -> None:
        expected = self._expected(iteration)
        for info in self._outputs:
            got, want = iteration.outputs[info.name], expected[info.name]
            found = difference(got, want, info)
            used = self.tolerance.used_by(found)
            if info.name not in self.worst or used > self.worst[info.name].used:
                self.worst[info.name] = Finding(
                    info.name, iteration.number, found, byte_rmse(got, want), used
                )


class ExpectedFiles:
    """Outputs that an earlier run wrote. The files are read at once, so that they may be written again."""

    def __init__(
        self,
        paths: Sequence[Path],
        of_iteration: Callable[[int], Mapping[Path, Sequence[TensorInfo]]],
        real: bool,
    ) -> None:
        self._files = {path: TensorFile(path) for path in paths}
        self._of_iteration, self._options = of_iteration, ReadOptions(real, real_flag="-l")
        self._arrays: dict[tuple[Path, TensorInfo], Array] = {}

    def __call__(self, iteration: Iteration) -> Tensors:
        expected = {}
        for path, infos in self._of_iteration(iteration.number).items():
            for info in infos:
                actual = iteration.outputs[info.name]
                key = path, replace(info, dtype=actual.dtype, shape=actual.shape)
                if key not in self._arrays:
                    self._arrays[key] = self._files[path].read(key[1], self._options)
                expected[info.name] = self._arrays[key]
        return expected


def by_input_set(answers: Sequence[Tensors]) -> Expected:
    return lambda iteration: answers[iteration.input_set]


def byte_rmse(actual: Array, expected: Array) -> float | None:
    """ExecuteNetwork's measure, which scripts look for: over the raw bytes, read as unsigned."""
    if actual.dtype.hasobject or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return None
    first, second = (np.frombuffer(array.tobytes(), np.uint8) for array in (actual, expected))
    squares = np.square(first.astype(np.int32) - second)
    return float(np.sqrt(squares.mean())) if squares.size else 0.0
