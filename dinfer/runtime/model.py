"""A loaded model."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol, Self

from dinfer.errors import ModelError, UsageError
from dinfer.graph import Array, TensorInfo
from dinfer.planner import Plan
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.profiling import Probe, recording
from dinfer.runtime.retry import with_retries
from dinfer.runtime.wiring import Wiring
from dinfer.telemetry.profile import Profile, Recorder


class Hosts(Protocol):
    """Where a model's partitions are: in this process, or on workers."""

    wiring: Wiring
    driver_id: str

    def degraded(self) -> Mapping[int, Degradation]: ...

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, str],
        sequence: str,
        recorder: Recorder | None,
    ) -> Mapping[str, Array]:
        """One attempt. The values of `outputs` are the tensors to give."""

    def end_sequence(self, sequence: str) -> None: ...

    def open_probes(self) -> contextlib.AbstractContextManager[Sequence[Probe]]: ...

    def close(self) -> None: ...


class Model:
    """What `dinfer.load` returns. It is safe to use from many threads."""

    def __init__(self, plan: Plan, hosts: Hosts) -> None:
        self._plan, self._hosts, self._wiring = plan, hosts, hosts.wiring
        self._broken_sequences: set[str] = set()
        self._closed = False
        self._profiling = threading.Lock()
        self._recorder: Recorder | None = None
        self._finalizer = weakref.finalize(self, hosts.close)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._wiring.signature.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._wiring.signature.outputs

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def degraded(self) -> Mapping[int, Degradation]:
        """By index, the partitions that run on a fallback for now. Each has a `backend` and a `reason`."""
        return self._hosts.degraded()

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        sequence: int | str | None = None,
    ) -> dict[str, Array]:
        """Gives the outputs named, or all of them.

        A model with internal state starts fresh, unless the run continues a `sequence`.
        """
        if self._closed:
            raise UsageError("The model is closed.")
        signature = self._wiring.signature
        arrays, wanted = signature.check_inputs(inputs), signature.check_outputs(outputs)
        if sequence is not None and self._wiring.stateful:
            results = self._step(arrays, wanted, _sequence_key(sequence))
        else:
            results = with_retries(lambda: self._hosts.run(arrays, wanted, "", self._recorder))
        return {name: results[tensor] for name, tensor in wanted.items()}

    def _step(
        self, inputs: Mapping[str, Array], wanted: Mapping[str, str], sequence: str
    ) -> Mapping[str, Array]:
        """A step is never run again, and one that fails may have moved part of the state on."""
        if sequence in self._broken_sequences:
            raise ModelError("A step of this sequence failed, so its state is lost; end it and start again.")
        try:
            return self._hosts.run(inputs, wanted, sequence, self._recorder)
        except BaseException:
            self._broken_sequences.add(sequence)
            raise

    def end_sequence(self, sequence: int | str) -> None:
        """Frees a sequence's state. Its id then starts fresh."""
        self._broken_sequences.discard(key := _sequence_key(sequence))
        self._hosts.end_sequence(key)

    @contextlib.contextmanager
    def profile(self, *, layers: bool = False, counter_period: float | None = None) -> Iterator[Profile]:
        """Measures every run that starts meanwhile, from any thread.

        Args:
            layers: Time each layer too, where the engine tells. That can make a run far slower.
            counter_period: Read the counters of the runtime and the backends this often, in seconds.
        """
        if self._closed:
            raise UsageError("The model is closed.")
        if not self._profiling.acquire(blocking=False):
            raise UsageError("The model is being profiled already; end that profile first.")
        try:
            name, hosts = self._wiring.name, self._hosts
            with recording(
                name, self._plan, hosts.driver_id, hosts.open_probes, layers, counter_period
            ) as recorder:
                self._recorder = recorder
                try:
                    yield Profile(recorder)
                finally:
                    self._recorder = None
        finally:
            self._profiling.release()

    def close(self) -> None:
        self._closed = True
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sequence_key(sequence: int | str) -> str:
    if not isinstance(sequence, Integral | str):
        raise UsageError(f"A sequence's id is an integer or a string, not {type(sequence).__name__}.")
    return f"text {sequence}" if isinstance(sequence, str) else f"number {sequence}"
