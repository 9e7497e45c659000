"""The TOSA 1.0 dialect. Its graphs are made by lowering, and are written but never read.

Shapes are static. A constant becomes a CONST or CONST_SHAPE operator only in the file. TOSA has no unsigned
type, so a uint8 tensor is written as int8, for a RESCALE to read as unsigned. int64 stands for int48.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dinfer.errors import UnimplementedError
from dinfer.ir.dialects.dialect import Dialect, ModelFile, Trait
from dinfer.ir.dialects.tosa.writer import serialize
from dinfer.ir.graph import Array, Graph, Layer, Shape, TensorInfo, Weight

_HEAVY = {"CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "MATMUL", "TRANSPOSE_CONV2D"}


class TosaDialect(Dialect):
    name = "tosa"
    engine = "tosa"
    platform = "tosa"

    def read(self, file: ModelFile) -> Mapping[str, Graph]:
        raise UnimplementedError(f"Cannot read {file.path}: give the ONNX or TFLite model that it came from.")

    def write(self, graph: Graph, path: Path) -> None:
        path.write_bytes(serialize(graph))

    def decode(self, info: TensorInfo, weight: Weight) -> Array:
        array = np.frombuffer(weight.view(), info.dtype).reshape(info.static_shape or ())
        return np.require(array, requirements="A")

    def traits(self, graph: Graph, layer: Layer) -> Trait:
        return Trait.HEAVY if layer.op_type in _HEAVY else Trait.NONE

    def is_identity(self, graph: Graph, layer: Layer) -> bool:
        return layer.op_type == "IDENTITY"

    def multiplies(self, layer: Layer, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        results = math.prod(outputs[0])
        match layer.op_type:
            case "MATMUL":
                return results * inputs[0][-1]
            case "DEPTHWISE_CONV2D":
                return results * math.prod(inputs[1][:2])
            case "TRANSPOSE_CONV2D":
                return math.prod(inputs[0]) * math.prod(inputs[1][:-1])
        return results * math.prod(inputs[1][1:])

    def typical_shapes(self, graph: Graph, inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
        return {name: info.static_shape or () for name, info in graph.tensors.items()}
