"""A loaded partition, which moves to the next backend when its own fails, and later moves back."""

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from dinfer.backend import LayersFailed, LayerTime, Workload
from dinfer.backend.discovery import compile_on
from dinfer.backend.registry import BackendChoice, installed
from dinfer.dialects import get_dialect
from dinfer.errors import BackendError, Error, InputError, LimitError, ModelError, TransientError, brief
from dinfer.graph import BOUNDARY_INPUTS, Array, Graph
from dinfer.planner import make_plan
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.retry import with_retries
from dinfer.runtime.tracing import LayerTimer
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


class SequenceKey(NamedTuple):
    """Each driver has names of its own."""

    driver: str
    name: str


@dataclass(slots=True)
class Totals:
    runs: int = 0
    failures: int = 0
    queue_ns: int = 0
    compute_ns: int = 0
    boundary_bytes: int = 0


class LoadedPartition:
    """Tier 0 is the host's own backend. Tier n is the partition planned again from its nth fallback on.

    The fallbacks run in the same process, so the request that met the fault is answered at once, with no
    help from the coordinator.
    """

    def __init__(
        self,
        spec: PartitionSpec,
        backend: str,
        compile_own: Callable[[], Workload],
        threads: int,
        hand_back: bool,
    ) -> None:
        self.spec = spec
        self.degradation: Degradation | None = None
        self.totals = Totals()
        self.boundary: Sequence[str] = spec.subgraph.details.get(BOUNDARY_INPUTS, ())
        self.keeps_state = get_dialect(spec.subgraph.dialect).keeps_state(spec.subgraph)
        self.sequences: dict[SequenceKey, tuple[Workload, dict[str, Any]]] = {}
        self._fallbacks = [choice for choice in spec.fallbacks if choice.kind in installed()]
        self._names = [backend, *(choice.name for choice in self._fallbacks)]
        self._compile_own = compile_own
        self._threads = threads
        self._lock = threading.Lock()
        self._tier = 0
        self._spares: dict[int, Workload] = {}
        self._retry_seconds, self._retry_at = FIRST_RETRY_SECONDS, 0.0
        first: Exception | None = None
        for tier in range(len(self._names)):
            try:
                self._settle(tier, self._compile(tier), first)
                return
            except Exception as problem:
                if tier == 0 and hand_back and isinstance(problem, LayersFailed) and self._has_all(problem):
                    raise LayersFailed(problem.reasons, backend, spec.key.model) from None
                first = first or problem
        raise BackendError(f"{backend} could not compile {self._label}: {_text(first)}") from first

    @property
    def _label(self) -> str:
        return f"partition {self.spec.key.position} of {self.spec.key.model!r}"

    def run(
        self,
        inputs: Mapping[str, Array],
        sequence: SequenceKey | None,
        continues: bool = False,
        timer: LayerTimer | None = None,
    ) -> Mapping[str, Array]:
        known = self.sequences.get(sequence) if sequence else None
        if continues and known is None and self.keeps_state:
            raise ModelError(
                f"The state of this sequence is gone from {self._label}: the sequence has ended, or its "
                "worker was lost or replaced. Start a new one."
            )
        try:
            if known:  # its state suits only the workload that made it
                workload, state = known
                return timer.run(workload, inputs, state) if timer else workload.run(inputs, None, state)
            if self._tier and time.monotonic() >= self._retry_at:
                return self._run_on_best(0, inputs, sequence, timer)
            try:
                return self._start(self._workload, inputs, sequence, timer)
            except _NOT_PERSISTENT:
                raise
            except Exception as problem:
                return self._run_on_best(self._tier + 1, inputs, sequence, timer, problem)
        except Exception as problem:
            raise self._in_context(problem) from problem

    def _start(
        self,
        workload: Workload,
        inputs: Mapping[str, Array],
        sequence: SequenceKey | None,
        timer: LayerTimer | None,
    ) -> Mapping[str, Array]:
        state: dict[str, Any] | None = {} if sequence else None
        outputs = timer.run(workload, inputs, state) if timer else workload.run(inputs, None, state)
        if sequence and state is not None and (state or self.keeps_state):
            self.sequences[sequence] = workload, state
        return outputs

    def _run_on_best(
        self,
        start: int,
        inputs: Mapping[str, Array],
        sequence: SequenceKey | None,
        timer: LayerTimer | None,
        first: Exception | None = None,
    ) -> Mapping[str, Array]:
        """The partition moves only if another tier answers. If none does, the request may be the cause."""
        with self._lock:
            if start == 0:
                self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
                self._retry_at = time.monotonic() + self._retry_seconds
            for tier in range(start, len(self._names)):
                try:
                    workload = self._workload if tier == self._tier else self._compile_again(tier)
                    outputs = self._start(workload, inputs, sequence, timer)
                except Exception as problem:
                    if tier >= self._tier and isinstance(problem, _NOT_PERSISTENT):
                        raise
                    first = first or problem
                else:
                    self._settle(tier, workload, first)
                    return outputs
        assert first is not None
        raise first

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
        return _Replanned(self.spec.subgraph, self._fallbacks[tier - 1 :], self._threads)

    def _settle(self, tier: int, workload: Workload, cause: Exception | None) -> None:
        self._workload = workload
        if tier == self._tier:
            return
        self._tier = tier
        if tier == 0:
            logger.warning("Recovered: %s is back on %s.", self._label, self._names[0])
            self.degradation, self._retry_seconds = None, FIRST_RETRY_SECONDS
            self._spares.clear()
            return
        assert isinstance(workload, _Replanned)
        self.degradation = Degradation(workload.backends, f"{self._names[0]} failed: {_text(cause)}")
        self._retry_at = time.monotonic() + self._retry_seconds
        logger.warning(
            "Degraded: %s runs on %s, since %s", self._label, workload.backends, self.degradation.reason
        )

    def _has_all(self, failure: LayersFailed) -> bool:
        names = {layer.name for layer in self.spec.subgraph.layers}
        return bool(failure.reasons) and names.issuperset(failure.reasons)

    def _in_context(self, problem: Exception) -> Error:
        key = self.spec.key
        kind = next((kind for cause, kind in _KINDS.items() if isinstance(problem, cause)), BackendError)
        return kind(
            f"Partition {key.position} of {key.model!r} failed on {self._names[self._tier]}: {_text(problem)}"
        )


class _Replanned(Workload):
    """A partition cut up among other backends, whose parts run one after another."""

    def __init__(self, subgraph: Graph, choices: Sequence[BackendChoice], threads: int) -> None:
        backend = cache(lambda name: next(choice for choice in choices if choice.name == name).create())
        unhinted = replace(subgraph, layers=tuple(replace(layer, hint=None) for layer in subgraph.layers))
        partitions = make_plan(unhinted, choices, Advisors(backend, fallback=True)).partitions
        self.backends = ", ".join(dict.fromkeys(partition.backend for partition in partitions))
        self._outputs = subgraph.outputs
        self._parts = [
            (partition.subgraph.inputs, compile_on(backend(partition.backend), partition.subgraph, threads))
            for partition in partitions
        ]

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        values = dict(inputs)
        for index, (names, workload) in enumerate(self._parts):
            own = None if state is None else state.get(str(index), {})
            values.update(workload.run({name: values[name] for name in names}, None, own))
            if state is not None and own:
                state[str(index)] = own
        return {name: values[name] for name in self._outputs}

    @contextlib.contextmanager
    def timed(self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]) -> Iterator[Workload]:
        """Only a part that reads nothing from another can be told its inputs beforehand."""
        twin = copy.copy(self)
        with contextlib.ExitStack() as stack:
            twin._parts = [
                (names, stack.enter_context(workload.timed({name: inputs[name] for name in names}, record)))
                if all(name in inputs for name in names)
                else (names, workload)
                for names, workload in self._parts
            ]
            yield twin


def _text(problem: Exception | None) -> str:
    return brief(problem if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}", 1000)
