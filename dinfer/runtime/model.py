"""A loaded model, and `dinfer.load`."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Any, Protocol, Self

from dinfer.backend.registry import check_installed, parse_choices
from dinfer.dialects.files import pick_signature
from dinfer.errors import LayersFailed, ModelError, UsageError
from dinfer.graph import Array, Graph, TensorInfo
from dinfer.network import ModelSource, default_name, label_of, read_graphs
from dinfer.passes import Optimization
from dinfer.planner import Plan, make_plan
from dinfer.planner.place import available_cores, default_backends
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.local_hosts import LocalHosts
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


def load(
    model: ModelSource,
    *,
    backends: str | Sequence[str] | None = None,
    stages: int | None = None,
    threads: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    optimize: bool = True,
    fp16: bool = False,
    fallback: bool = True,
) -> Model:
    """Loads an .onnx or .tflite file, `hf://owner/repo/file` or a Network, to run in this process.

    Args:
        backends: By preference. The default is the format's own engine, then `reference`.
        stages: Cut the model into this many stages of similar cost.
        threads: For each engine. The default is all cores.
        signature: One of a TFLite file's signatures. The default is its first.
        shapes: Typical shapes of inputs that have free dimensions, to estimate costs by.
        options: For backends, as in `{"mock.layer_ms": 5}`.
        optimize: False turns every rewrite off, so the layers run as the model has them.
        fp16: Reduce float32 to float16, which changes answers. Inputs and outputs keep their types.
        fallback: False makes a backend's failure an error, where its layers would move to the next backend.
    """
    settings = LoadSettings(
        backends, options, stages, threads, None, shapes, Optimization(optimize, fp16), fallback
    )
    graph = pick_signature(read_graphs(model), signature, label_of(model))
    return load_graph(graph, default_name(model), settings)


def load_graph(graph: Graph, name: str, settings: LoadSettings) -> Model:
    names = default_backends(graph) if settings.backends is None else settings.backends
    listed = parse_choices(names, settings.options)
    check_installed(choice.kind for choice in listed)
    choices = {choice.name: choice for choice in listed}
    advisors = Advisors(cache(lambda backend: choices[backend].create()), settings.fallback)
    threads, fallbacks = settings.threads or available_cores(), listed if settings.fallback else ()
    while True:  # each round rules some layers out for a backend
        plan = make_plan(graph, listed, advisors, settings.stages, settings.shapes, settings.optimization)
        instances = [choices[stage.backend].create() for stage in plan.stages]
        try:
            return Model(plan, LocalHosts(name, plan, instances, threads, fallbacks))
        except LayersFailed as failure:
            advisors.hand_back(failure)
