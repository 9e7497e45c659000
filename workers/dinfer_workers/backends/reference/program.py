"""Runs kernels one after another, for any dialect."""

import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dinfer.backend import LayerTime
from dinfer.errors import BackendError, InputError, brief, listing
from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel

# Callers choose the outputs, so there is no end to the schedules that they could ask for.
_MOST_SCHEDULES = 16

MEMORY = "\0memory"
"""The name, which no tensor has, under which steps and bodies are handed the `Memory` of their run."""


def read_only(value: Any) -> Any:
    """A view through which a faulty kernel cannot change the array. Other values are left as they are."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def plain_booleans(array: Array) -> Array:
    """Any byte but 0 is true, yet NumPy's operators count on 1. Other types are left as they are."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == np.bool_ else array


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    op: str
    kernel: Kernel
    reads: tuple[str, ...]
    """The empty name stands for an operand that the kernel is not given, here and in `writes`."""
    writes: tuple[str, ...]
    dtypes: tuple[np.dtype[Any] | None, ...]

    @property
    def label(self) -> str:
        return f"{self.name!r} ({self.op})"

    def execute(self, values: MutableMapping[str, Any]) -> None:
        operands = [values[name] if name else None for name in self.reads]
        try:
            results = self.kernel(*operands)
        except (InputError, ValueError, IndexError, ArithmeticError) as error:
            shapes = ", ".join(str(list(item.shape)) for item in operands if isinstance(item, np.ndarray))
            raise InputError(
                f"Layer {self.label} cannot run on operands of shape {shapes}: {brief(error, 600)}"
            ) from error
        except Exception as error:
            raise BackendError(f"Layer {self.label} failed: {brief(error, 600)}") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(self.writes[len(results) :]):
            raise BackendError(f"Layer {self.label} gave only {len(results)} of its outputs.")
        for name, dtype, result in zip(self.writes, self.dtypes, results, strict=False):
            if name:
                # NumPy turns rank-0 results into scalars.
                is_tensor = dtype is not None or isinstance(result, np.generic)
                values[name] = np.asarray(result, dtype) if is_tensor else result


@dataclass(frozen=True, slots=True)
class _Schedule:
    needs: frozenset[str]
    """What must be fed."""
    steps: tuple[tuple[Step, tuple[str, ...]], ...]
    """Each step, with the values that nothing needs after it."""


class Program:
    def __init__(self, steps: Sequence[Step], constants: Mapping[str, Any]) -> None:
        self._steps = steps
        self._constants = constants
        self._schedules: dict[tuple[str, ...], _Schedule] = {}

    def run(
        self,
        feeds: Mapping[str, Any],
        wanted: tuple[str, ...],
        record: Callable[[LayerTime], None] | None = None,
    ) -> Mapping[str, Any]:
        """The values of at least `wanted`. They may share memory with the feeds and constants."""
        schedule = self._schedules.get(wanted) or self._schedule(wanted)
        if missing := schedule.needs.difference(feeds):
            raise InputError(f"No value was given for the input {listing(sorted(missing))}.")
        values = {**feeds, **self._constants}
        for step, finished in schedule.steps:
            if record is None:
                step.execute(values)
            else:
                start = time.monotonic_ns()
                step.execute(values)
                record(LayerTime(step.name, step.op, start, time.monotonic_ns()))
            for name in finished:
                del values[name]
        return values

    def _schedule(self, wanted: tuple[str, ...]) -> _Schedule:
        live = set(wanted)
        steps = []
        for step in reversed(self._steps):
            if live.isdisjoint(step.writes) and MEMORY not in step.reads:
                continue
            reads, writes = set(step.reads) - {""}, set(step.writes) - {""}
            steps.append((step, tuple((reads | writes) - live)))
            live -= writes
            live |= reads
        schedule = _Schedule(frozenset(live.difference(self._constants)), tuple(reversed(steps)))
        if len(self._schedules) < _MOST_SCHEDULES:
            self._schedules[wanted] = schedule
        return schedule
