"""A pretend accelerator: it takes only some operators, and gives right answers at a chosen speed."""

import time
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

from dinfer.backend import Backend, Graph, Layer, Workload
from dinfer.errors import UsageError
from dinfer.graph import Array
from dinfer_workers.backends.reference import ReferenceBackend


class MockBackend(Backend):
    summary = "Either format: Add and 2-D convolution, or what `ops` lists, on the reference kernels"
    defaults: ClassVar = {"ops": "", "layer_ms": 0.0}

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        if not 0 <= self.options["layer_ms"] < float("inf"):
            raise UsageError(f"The mock's layer_ms must be 0 or more, not {self.options['layer_ms']}.")
        self._ops = {op.strip().lower() for op in self.options["ops"].split(",")} - {""}
        self._kernels = ReferenceBackend()

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        reason = f"it supports only {self.options['ops'] or 'Add and 2-D convolution'}"
        refused = {layer.name: reason for layer in subgraph.layers if not self._takes(subgraph, layer)}
        return {**self._kernels.support(subgraph), **refused}

    def compile(self, subgraph: Graph) -> Workload:
        seconds = self.options["layer_ms"] * len(subgraph.layers) / 1000
        return _Delayed(self._kernels.compile(subgraph), seconds)

    def _takes(self, graph: Graph, layer: Layer) -> bool:
        if self._ops:
            return not self._ops.isdisjoint(("all", layer.op.lower(), layer.op_type.lower()))
        if layer.op == "onnx.Conv":
            return any(len(graph.tensors[name].shape or ()) == 4 for name in layer.inputs[:2])
        return layer.op in ("onnx.Add", "tflite.ADD", "tflite.CONV_2D")


class _Delayed(Workload):
    def __init__(self, workload: Workload, seconds: float) -> None:
        self._workload = workload
        self._seconds = seconds

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        finish = time.perf_counter() + self._seconds
        results = self._workload.run(inputs, outputs, state)
        if (remaining := finish - time.perf_counter()) > 0:
            time.sleep(remaining)
        return results
