"""A transparent proxy around any backend, through which faults are injected."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dinfer import _core
from dinfer.backend import (
    Allocator,
    Backend,
    BackendError,
    Counter,
    Device,
    DeviceWorkload,
    Graph,
    Layer,
    LayerTime,
    Workload,
    registry,
)
from dinfer.backend.discovery import compile_on, discovered
from dinfer.ir.graph import Array
from dinfer.runtime.faults.rules import Call, Faults
from dinfer.runtime.program import Program

Result = TypeVar("Result")


@contextlib.contextmanager
def inject(backend: str) -> Iterator[Faults]:
    """Wraps each backend of this name that this process makes meanwhile, as `dinfer.load` does."""
    faults = Faults()
    try:
        with registry.wrapping(backend, lambda real: FaultyBackend(real, faults)):
            yield faults
    finally:
        faults.reset()


class FaultyBackend(Backend):
    def __init__(self, real: Backend, faults: Faults) -> None:
        super().__init__(real.options)
        vars(self).update(summary=real.summary, concurrency=real.concurrency, resources=real.resources)
        vars(self).update(models_take_turns=real.models_take_turns)
        self._real, self._faults = real, faults
        faults.backends.append(real)

    def device(self) -> Device:
        return self._call("discovery", "", lambda: self._faults.device or self._real.device())

    def counters(self) -> Mapping[Counter, Sequence[float]]:
        return self._real.counters()

    def activate_counters(self, counters: Sequence[Counter], period_seconds: float) -> None:
        self._real.activate_counters(counters, period_seconds)

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        return discovered(self._real).infer_dtypes(subgraph)

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        refusals = dict(
            self._call("support", subgraph.name, lambda: discovered(self._real).support(subgraph))
        )
        device = self._faults.device
        if device is not None and device.feature_level is not None:
            for layer in subgraph.layers:
                if (level := _level_of(subgraph, layer)) > device.feature_level:
                    refusals[layer.name] = (
                        f"it needs level {level}, and {device.name} has {device.feature_level}"
                    )
        return refusals

    def compile(self, subgraph: Graph) -> Workload:
        device, needed = self._faults.device, sum(weight.length for weight in subgraph.weights())
        if device is not None and device.memory_bytes is not None and needed > device.memory_bytes:
            raise BackendError(
                f"its weights take {needed} bytes, and {device.name} has {device.memory_bytes}"
            )
        real = self._call("compile", subgraph.name, lambda: compile_on(self._real, subgraph, self.threads))
        if isinstance(real, Program):
            return _FaultyProgram(real, self._faults, subgraph.name)
        return _FaultyWorkload(real, self._faults, subgraph.name)

    def _call(self, stage: str, subject: str, real: Callable[[], Result]) -> Result:
        return self._faults.apply(Call(stage, subject), real)[0]


def _level_of(graph: Graph, layer: Layer) -> int:
    """A TFLite operator's version, or an ONNX model's opset."""
    return int(layer.details.get("version") or graph.details.get("opsets", {}).get("", 1))


class _FaultyProgram(Program):
    """Its tensors pass only between the core and the model, so no rule can read or corrupt them."""

    def __init__(self, real: Program, faults: Faults, name: str) -> None:
        self._real, self._faults, self._name = real, faults, name
        self.schedule, self.config, self.thread = real.schedule, real.config, real.thread

    def execute(self, requests: list[_core.Exchange]) -> None:
        self._faults.apply(Call("execute", self._name), lambda: self._real.execute(requests))

    def close(self) -> None:
        self._real.close()


@dataclass(eq=False, slots=True)
class _Handle:
    real: Any
    given: Any = None
    corrupt: bool = False


class _FaultyWorkload(DeviceWorkload, Allocator):
    def __init__(self, real: Workload, faults: Faults, name: str) -> None:
        self._wrapped, self._faults, self._name = real, faults, name
        self._real = real if isinstance(real, DeviceWorkload) else _OnHost(real)
        super().__init__(self)

    @contextlib.contextmanager
    def timed(self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]) -> Iterator[Workload]:
        with self._wrapped.timed(inputs, record) as twin:
            yield _FaultyWorkload(twin, self._faults, self._name)

    def in_place(
        self, buffers: Mapping[str, tuple[str, Array]]
    ) -> Callable[[Mapping[str, Array]], Mapping[str, Array]] | None:
        """Nothing is allocated or copied for such a run, so only the rules for `execute` apply."""
        if (real := self._wrapped.in_place(buffers)) is None:
            return None

        def run(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
            made, corrupt = self._faults.apply(Call("execute", self._name), lambda: real(inputs))
            return {name: _corrupted(array) for name, array in made.items()} if corrupt else made

        return run

    def allocate(self, like: Array) -> _Handle:
        return _Handle(self._call("allocate", "", lambda: self._real.allocator.allocate(like)), like)

    def copy_in(self, handle: _Handle, array: Array) -> None:
        self._call("memcopy", ":in", lambda: self._real.allocator.copy_in(handle.real, array))

    def copy_out(self, handle: _Handle) -> Array:
        array = self._call("memcopy", ":out", lambda: self._real.allocator.copy_out(handle.real))
        return _corrupted(array) if handle.corrupt else array

    def release(self, handle: _Handle) -> None:
        """The real handle goes whatever the fault, so that a test's own faults leak nothing."""
        handle.given = None
        try:
            self._call("release", "", lambda: None)
        finally:
            self._real.allocator.release(handle.real)

    def execute(
        self, inputs: Mapping[str, _Handle], state: MutableMapping[str, Any] | None
    ) -> Mapping[str, _Handle]:
        made, corrupt = self._faults.apply(
            Call("execute", self._name),
            lambda: self._real.execute({name: handle.real for name, handle in inputs.items()}, state),
            lambda: [handle.given for handle in inputs.values()],
        )
        return {name: _Handle(handle, corrupt=corrupt) for name, handle in made.items()}

    def _call(self, stage: str, suffix: str, real: Callable[[], Result]) -> Result:
        return self._faults.apply(Call(stage, self._name + suffix), real)[0]


def _corrupted(array: Array) -> Array:
    """With another first element."""
    changed = array.copy()
    if changed.size:
        first = changed.flat[0]
        changed.flat[0] = first + b"?" if changed.dtype.hasobject else first == 0
    return changed


class _OnHost(DeviceWorkload, Allocator):
    """Gives a backend with no device the same stages as one with. A handle is a list of one array."""

    def __init__(self, real: Workload) -> None:
        self._real = real
        super().__init__(self)

    def allocate(self, like: Array) -> list[Array]:
        return []

    def copy_in(self, handle: list[Array], array: Array) -> None:
        handle.append(array)

    def copy_out(self, handle: list[Array]) -> Array:
        return handle[0]

    def release(self, handle: list[Array]) -> None:
        handle.clear()

    def execute(
        self, inputs: Mapping[str, list[Array]], state: MutableMapping[str, Any] | None
    ) -> Mapping[str, list[Array]]:
        results = self._real.run({name: handle[0] for name, handle in inputs.items()}, None, state)
        return {name: [array] for name, array in results.items()}
