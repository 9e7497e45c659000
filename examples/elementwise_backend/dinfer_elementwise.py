"""A complete backend, for a pretend device that does only elementwise arithmetic on float32."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import numpy as np

from dinfer.backend import Array, Backend, Graph, InputError, Layer, Workload, constant_value

KERNELS: dict[str, Callable[..., Array]] = {
    op: kernel
    for ops, kernel in {
        ("onnx.Add", "tflite.ADD"): np.add,
        ("onnx.Sub", "tflite.SUB"): np.subtract,
        ("onnx.Mul", "tflite.MUL"): np.multiply,
        ("onnx.Tanh", "tflite.TANH"): np.tanh,
        ("onnx.Relu", "tflite.RELU"): lambda x: np.maximum(x, 0),
    }.items()
    for op in ops
}


class ElementwiseBackend(Backend):
    summary = "Either format: Add, Sub, Mul, Tanh and Relu on float32"
    defaults: ClassVar = {"max_rank": 4}

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        reasons = {layer.name: self._objection(subgraph, layer) for layer in subgraph.layers}
        return {name: reason for name, reason in reasons.items() if reason}

    def compile(self, subgraph: Graph) -> Workload:
        return ElementwiseWorkload(subgraph)

    def _objection(self, graph: Graph, layer: Layer) -> str | None:
        if layer.op not in KERNELS:
            return "it has no kernel for this operator"
        # An option that is ignored gives a wrong answer, so refuse those that change the result.
        if layer.attributes.get("fused_activation_function") or layer.attributes.get("broadcast"):
            return "it has no fused activations, and broadcasts only as NumPy does"
        for name in layer.reads + layer.writes:
            tensor = graph.tensors[name]
            if tensor.dtype != np.float32:
                return f"it takes only float32, not {tensor.dtype}"
            if tensor.shape is None:
                return "it must know how many dimensions each tensor has"
            if len(tensor.shape) > self.options["max_rank"]:
                return f"it takes at most {self.options['max_rank']} dimensions"
        return None


class ElementwiseWorkload(Workload):
    def __init__(self, subgraph: Graph) -> None:
        self._layers = subgraph.layers
        self._outputs = subgraph.outputs
        self._constants = {name: constant_value(subgraph, name).copy() for name in subgraph.constants}

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        values = {**self._constants, **inputs}
        for layer in self._layers:
            try:
                result = KERNELS[layer.op](*(values[name] for name in layer.inputs))
            except ValueError as error:  # free dimensions that do not broadcast
                raise InputError(f"Layer {layer.name!r} cannot take these shapes: {error}") from None
            values[layer.outputs[0]] = np.asarray(result)  # NumPy gives a scalar for rank 0
        return {name: values[name] for name in self._outputs}
