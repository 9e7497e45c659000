"""A loaded partition, which moves to the next backend when its own fails, and later moves back."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dinfer.backend import LayersFailed, Workload
from dinfer.backend.registry import BackendChoice, installed
from dinfer.backoff import Backoff
from dinfer.errors import BackendError, Error, InputError, LimitError, TransientError, brief
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.python import PYTHON
from dinfer.ir.graph import BOUNDARY_INPUTS, Array, Graph
from dinfer.runtime.decoding.stage import compile_steps
from dinfer.runtime.layer_timer import LayerTimer
from dinfer.runtime.program import Program
from dinfer.runtime.retry import with_retries
from dinfer.runtime.wiring import PartitionSpec

logger = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 300.0

# None of these says that the backend is broken.
_KINDS: dict[type[Exception], type[Error]] = {
    InputError: InputError,
    TransientError: TransientError,
    LimitError: LimitError,
    MemoryError: LimitError,
}
_NOT_PERSISTENT = tuple(_KINDS)


@dataclass(frozen=True)
class Degradation:
    backend: str
    """Where the partition runs for now."""
    reason: str


Replan = Callable[[Graph, Sequence[BackendChoice], int], tuple[Workload, str]]
"""Compiles a subgraph on other backends with so many threads, and names those that it used."""
State = dict[str, Any]
Ran = tuple[Mapping[str, Array], Workload, State | None]
"""The outputs, the workload that gave them, and the state that it left."""


class LoadedPartition:
    """Tier 0 is the host's own backend. Tier n is the partition planned again from its nth fallback on.

    The fallbacks run in the same process, so the request that met the fault is answered at once, with no
    help from the coordinator. The core calls `preferred` by itself, and `run` only if there is none, if that
    fails, or if layers are to be timed.
    """

    def __init__(
        self,
        spec: PartitionSpec,
        backend: str,
        compile_own: Callable[[], Workload],
        replan: Replan,
        threads: int,
        hand_back: bool,
    ) -> None:
        self.spec = spec
        self.degradation: Degradation | None = None
        self.preferred: Workload | None = None
        self.boundary: Sequence[str] = spec.subgraph.details.get(BOUNDARY_INPUTS, ())
        self.keeps_state = get_dialect(spec.subgraph.dialect).keeps_state(spec.subgraph)
        self._fallbacks = [choice for choice in spec.fallbacks if choice.kind in installed()]
        self._names = [backend, *(choice.name for choice in self._fallbacks)]
        self._compile_own, self._replan = compile_own, replan
        self._threads = threads
        self._lock = threading.Lock()
        self._tier = 0
        self._spares: dict[int, Workload] = {}
        self._backends_of: dict[int, str] = {}
        self._retry = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        first: Exception | None = None
        for tier in range(len(self._names)):
            try:
                self._settle(tier, self._compile(tier), first)
                return
            except Exception as problem:
                if tier == 0 and hand_back and isinstance(problem, LayersFailed) and self._has_all(problem):
                    raise LayersFailed(problem.reasons, backend, spec.key.model) from None
                if spec.subgraph.dialect == PYTHON:  # nothing else can run it, and the error names the model
                    raise
                first = first or problem
        raise BackendError(f"{backend} could not compile {self._label}: {_text(first)}") from first

    @property
    def program(self) -> Program | None:
        """If there is one, the core gives it the requests, and never calls `run`."""
        return self._workload if isinstance(self._workload, Program) else None

    @property
    def _label(self) -> str:
        return f"partition {self.spec.key.position} of {self.spec.key.model!r}"

    def new_timer(self) -> LayerTimer:
        return LayerTimer()

    def run(
        self,
        inputs: Mapping[str, Array],
        known: tuple[Workload, State] | None,
        in_sequence: bool,
        timer: LayerTimer | None,
        problem: Exception | None,
    ) -> Ran:
        """`known` is what the sequence's last step left. `problem` is what the core's own call has raised."""
        try:
            if known:  # its state suits only the workload that made it
                if problem:
                    raise problem
                return _call(*known, inputs, timer)
            if problem is None and self._tier and time.monotonic() >= self._retry.due:
                return self._run_on_best(0, inputs, in_sequence, timer)
            try:
                if problem:
                    raise problem
                return _call(self._workload, {} if in_sequence else None, inputs, timer)
            except _NOT_PERSISTENT:
                raise
            except Exception as failure:
                return self._run_on_best(
                    1 if problem else self._tier + 1, inputs, in_sequence, timer, failure
                )
        except Exception as failure:
            raise self._in_context(failure) from failure
        finally:
            problem = None  # or its traceback would tie this frame, and the inputs' leases, in a cycle

    def _run_on_best(
        self,
        start: int,
        inputs: Mapping[str, Array],
        in_sequence: bool,
        timer: LayerTimer | None,
        first: Exception | None = None,
    ) -> Ran:
        """The partition moves only if another tier answers. If none does, the request may be the cause."""
        with self._lock:
            if start == 0:
                self._retry.fail(time.monotonic())
            try:
                for tier in range(start, len(self._names)):
                    try:
                        workload = self._workload if tier == self._tier else self._compile_again(tier)
                        ran = _call(workload, {} if in_sequence else None, inputs, timer)
                    except Exception as problem:
                        if tier >= self._tier and isinstance(problem, _NOT_PERSISTENT):
                            raise
                        first = first or problem
                    else:
                        self._settle(tier, workload, first)
                        return ran
                assert first is not None
                raise first
            finally:
                first = None  # as in `run`

    def _compile_again(self, tier: int) -> Workload:
        """A spare is kept, or each bad request would cost a compilation."""
        if tier == 0:
            return self._compile(tier)
        if tier not in self._spares:
            self._spares[tier] = self._compile(tier)
        return self._spares[tier]

    def _compile(self, tier: int) -> Workload:
        if tier == 0:
            return with_retries(self._compile_own)

        def replan(subgraph: Graph) -> Workload:
            fallbacks = self._fallbacks[tier - 1 :]
            workload, self._backends_of[tier] = self._replan(subgraph, fallbacks, self._threads)
            return workload

        return compile_steps(self.spec.subgraph, replan)

    def _settle(self, tier: int, workload: Workload, cause: Exception | None) -> None:
        self._workload, self.preferred = workload, None if tier else workload
        if tier == self._tier:
            return
        self._tier = tier
        if tier == 0:
            logger.warning("Recovered: %s is back on %s.", self._label, self._names[0])
            self.degradation = None
            self._retry.reset()
            self._spares.clear()
            return
        backends = self._backends_of[tier]
        self.degradation = Degradation(backends, f"{self._names[0]} failed: {_text(cause)}")
        if not self._retry.failures:  # a move between fallbacks is no new failure of its own backend
            self._retry.fail(time.monotonic())
        logger.warning("Degraded: %s runs on %s, since %s", self._label, backends, self.degradation.reason)

    def _has_all(self, failure: LayersFailed) -> bool:
        names = {layer.name for layer in self.spec.subgraph.layers}
        return bool(failure.reasons) and names.issuperset(failure.reasons)

    def _in_context(self, problem: Exception) -> Error:
        key = self.spec.key
        kind = next((kind for cause, kind in _KINDS.items() if isinstance(problem, cause)), BackendError)
        return kind(
            f"Partition {key.position} of {key.model!r} failed on {self._names[self._tier]}: {_text(problem)}"
        )


def _call(
    workload: Workload, state: State | None, inputs: Mapping[str, Array], timer: LayerTimer | None
) -> Ran:
    outputs = timer.run(workload, inputs, state) if timer else workload.run(inputs, None, state)
    return outputs, workload, state


def _text(problem: Exception | None) -> str:
    return brief(problem if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}", 1000)
