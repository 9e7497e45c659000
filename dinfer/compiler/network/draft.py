"""A network so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dinfer.ir.graph import Graph, Layer, TensorInfo, Weight


@dataclass
class Draft:
    dialect: str
    details: dict[str, Any]
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """Each tensor that is an output, to the name that callers know it by."""
    layers: list[Layer] = field(default_factory=list)
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    constants: dict[str, Weight] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """Those of layers, tensors and outputs together, since TFLite calls a layer by its result."""
    numbers: dict[str, int] = field(default_factory=dict)
    """For each kind of call, the number in the last name that was made up for one."""

    def fresh_name(self, kind: str) -> str:
        number = self.numbers.get(kind, 1)
        while f"{kind}_{number}" in self.names:
            number += 1
        self.numbers[kind] = number
        return f"{kind}_{number}"

    def graph(self, name: str) -> Graph:
        """A snapshot, which later calls do not change."""
        infos = [replace(info, name=self.outputs.get(key, key)) for key, info in self.tensors.items()]
        if self.dialect == "onnx":  # there the scales are operands, and no tensor has any
            infos = [replace(info, quantization=None) for info in infos]
        tensors = {info.name: info for info in infos}
        inputs, outputs = tuple(self.inputs), tuple(self.outputs.values())
        graph = Graph(self.dialect, name, inputs, outputs, (), tensors, details=dict(self.details))
        return graph.with_layers((renamed(layer, self.outputs) for layer in self.layers), self.constants)


def renamed(layer: Layer, names: Mapping[str, str]) -> Layer:
    """The layer with other names for some of its tensors."""
    return replace(
        layer,
        inputs=tuple(names.get(name, name) for name in layer.inputs),
        outputs=tuple(names.get(name, name) for name in layer.outputs),
    )
