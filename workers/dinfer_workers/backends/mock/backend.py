"""The mock backend and its workload."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from dinfer.backend import (
    Array,
    Backend,
    BackendError,
    Counter,
    Device,
    DeviceWorkload,
    Graph,
    Layer,
    LayersFailed,
    LayerTime,
    Workload,
)
from dinfer.errors import UsageError
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.patterns import IN_FLOAT32
from dinfer_workers.backends.mock.memory import MockMemory, MockTensor
from dinfer_workers.backends.reference import ReferenceBackend

_CORES = 4
_SHORTEST_BUSY_PERIOD_SECONDS = 0.005
_ALLOCATIONS = Counter("MockCounters", "allocations", "Tensors allocated on the device")
_COPIES = Counter("MockCounters", "copies", "Copies into and out of the device")
_BUSY = Counter("MockCounters", "busy", "Time in runs; cores take turns", "microseconds", cores=_CORES)


class MockBackend(Backend):
    """A layer with `unoptimizable` in its name stays untouched, and one with `uncompilable` fails."""

    summary = "Either format: Add and 2-D convolution, or what `ops` lists, on the reference kernels"
    defaults: ClassVar = {"ops": "", "layer_ms": 0.0}

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        if not 0 <= self.options["layer_ms"] < float("inf"):
            raise UsageError(f"The mock's layer_ms must be 0 or more, not {self.options['layer_ms']}.")
        self._ops = {op.strip().lower() for op in self.options["ops"].split(",")} - {""}
        self.kernels = ReferenceBackend()
        self.memory = MockMemory()
        self._busy_seconds = [0.0] * _CORES
        self._next_core = itertools.cycle(range(_CORES))

    def device(self) -> Device:
        return Device("mock", relative_speed=self.kernels.device().relative_speed)

    def counters(self) -> Mapping[Counter, tuple[float, ...]]:
        return {
            _ALLOCATIONS: (self.memory.allocations,),
            _COPIES: (self.memory.copies_in + self.memory.copies_out,),
            _BUSY: tuple(seconds * 1e6 for seconds in self._busy_seconds),
        }

    def activate_counters(self, counters: Sequence[Counter], period_seconds: float) -> None:
        if _BUSY in counters and period_seconds < _SHORTEST_BUSY_PERIOD_SECONDS:
            raise BackendError(f"it reads `busy` at most every {_SHORTEST_BUSY_PERIOD_SECONDS * 1000:g} ms")

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        reason = f"it supports only {self.options['ops'] or 'Add and 2-D convolution'}"
        refused = {layer.name: reason for layer in subgraph.layers if not self._takes(subgraph, layer)}
        return {**self.kernels.support(subgraph), **refused}

    def compile(self, subgraph: Graph) -> Workload:
        if failed := [layer.name for layer in subgraph.layers if "uncompilable" in layer.name]:
            raise LayersFailed(dict.fromkeys(failed, "the mock fails layers named so"))
        self.kernels.threads = self.threads
        return MockWorkload(self, subgraph)

    def count_run(self, seconds: float) -> None:
        self._busy_seconds[next(self._next_core)] += seconds

    def _takes(self, graph: Graph, layer: Layer) -> bool:
        if layer.op == "onnx.Cast" and layer.name in graph.details.get(IN_FLOAT32, ()):
            return True  # a conversion at a boundary, which changes nothing
        if self._ops:
            return not self._ops.isdisjoint(("all", layer.op.lower(), layer.op_type.lower()))
        if layer.op == "onnx.Conv":
            return any(len(graph.tensors[name].shape or ()) == 4 for name in layer.inputs[:2])
        return layer.op in ("onnx.Add", "tflite.ADD", "tflite.CONV_2D")


class MockWorkload(DeviceWorkload):
    """Neighbouring layers are substituted by one step, and each untouched one is a step of its own.

    What passes between steps takes device memory, but never leaves the device.
    """

    def __init__(self, backend: MockBackend, subgraph: Graph) -> None:
        super().__init__(backend.memory)
        self._backend = backend
        self._outputs = subgraph.outputs
        self._seconds = backend.options["layer_ms"] * len(subgraph.layers) / 1000
        self.parts = _split(subgraph)
        self._steps = [backend.kernels.compile(part) for part in self.parts]
        self._waited: Callable[[int], None] = lambda _ns: None

    def execute(
        self, inputs: Mapping[str, MockTensor], state: MutableMapping[str, Any] | None
    ) -> Mapping[str, MockTensor]:
        start, memory = time.perf_counter(), self._backend.memory
        made: dict[str, MockTensor] = {}
        try:
            for part, step in zip(self.parts, self._steps, strict=True):
                feeds = {name: (made.get(name) or inputs[name]).value for name in part.inputs}
                for name, array in step.run(feeds, None, state).items():
                    made[name] = memory.allocate(array)
                    made[name].value = array
            if (remaining := start + self._seconds - time.perf_counter()) > 0:
                time.sleep(remaining)
                self._waited(int(remaining * 1e9))
            self._backend.count_run(time.perf_counter() - start)
            return {name: made.pop(name) for name in self._outputs}
        finally:
            for handle in made.values():
                memory.release(handle)

    @contextlib.contextmanager
    def timed(self, inputs: Mapping[str, Array], record: Callable[[LayerTime], None]) -> Iterator[Workload]:
        """The layers share the wait that `layer_ms` asks for equally."""
        times: list[LayerTime] = []
        waits: list[int] = []
        twin = copy.copy(self)
        with contextlib.ExitStack() as stack:
            twin._steps = [stack.enter_context(step.timed({}, times.append)) for step in self._steps]
            twin._waited = waits.append
            yield twin
        for index, layer in enumerate(times):
            before, after = (sum(waits) * count // len(times) for count in (index, index + 1))
            record(replace(layer, start_ns=layer.start_ns + before, end_ns=layer.end_ns + after))


def _split(graph: Graph) -> list[Graph]:
    groups = [
        list(layers)
        for _, layers in itertools.groupby(graph.layers, lambda x: "unoptimizable" in x.name and x.name)
    ]
    if len(groups) == 1 or get_dialect(graph.dialect).keeps_state(graph):  # state cannot span steps
        return [graph]

    def results(layers: list[Layer]) -> list[str]:
        inside = set(layers)
        written = (name for layer in layers for name in layer.writes)
        return [n for n in written if n in graph.outputs or not inside.issuperset(graph.consumers.get(n, ()))]

    return [graph.subgraph(layers, results(layers)) for layers in groups]
