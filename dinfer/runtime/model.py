"""A loaded model."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol, Self

from dinfer import _core
from dinfer.compiler.planner import Plan
from dinfer.errors import UsageError
from dinfer.ir.graph import Array, TensorInfo
from dinfer.runtime.partition import Degradation
from dinfer.runtime.profiling import Probe, recording
from dinfer.runtime.telemetry.profile import Profile, Recorder
from dinfer.runtime.wiring import Wiring


class Hosts(Protocol):
    """Where a model's partitions are: in this process, or on workers."""

    wiring: Wiring
    driver_id: str
    executor: _core.Executor
    routed: _core.Plan

    def degraded(self) -> Mapping[int, Degradation]: ...

    def open_probes(self) -> contextlib.AbstractContextManager[Sequence[Probe]]: ...

    def close(self) -> None: ...


class Model:
    """What `dinfer.load` returns. It is safe to use from many threads."""

    def __init__(self, plan: Plan, hosts: Hosts) -> None:
        self._plan, self._hosts, self._wiring = plan, hosts, hosts.wiring
        self._executor, self._routed = hosts.executor, hosts.routed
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
        key = _sequence_key(sequence) if sequence is not None and self._wiring.stateful else ""
        if (recorder := self._recorder) is None:
            results = self._executor.run(self._routed, arrays, wanted.values(), key)
        else:
            results = self._executor.run(
                self._routed,
                arrays,
                wanted.values(),
                key,
                traced=True,
                layers=recorder.layers,
                report=lambda _compute_ns, spans: recorder.add_request(spans),
            )
        return {name: results[tensor] for name, tensor in wanted.items()}

    def end_sequence(self, sequence: int | str) -> None:
        """Frees a sequence's state. Its id then starts fresh."""
        self._executor.end_sequence(self._routed, _sequence_key(sequence))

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
