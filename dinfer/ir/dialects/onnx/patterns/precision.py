"""ONNX's answers about float16."""

from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.onnx.float16 import float32_layers as float32_layers
from dinfer.ir.dialects.onnx.float16 import widened as widened
from dinfer.ir.dialects.onnx.tensors import to_element_type
from dinfer.ir.dialects.patterns import HalfRole
from dinfer.ir.graph import Graph, Layer, TensorInfo

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# Not reductions, divisions, powers or exponentials, for which float16 has too little range.
_FOLLOWERS = set(
    "Add AveragePool Clip Concat Flatten GlobalAveragePool HardSigmoid LeakyRelu MaxPool Mul Relu Reshape "
    "Sigmoid Slice Squeeze Sub Tanh Transpose Unsqueeze".split()
)


def is_conversion(graph: Graph, layer: Layer) -> bool:
    return layer.op == "onnx.Cast"


def conversion(name: str, source: TensorInfo, result: TensorInfo) -> Layer:
    return Layer(name, "onnx.Cast", (source.name,), (result.name,), {"to": to_element_type(result.dtype)})


def half_role(graph: Graph, layer: Layer) -> HalfRole:
    if opsets.version(graph) < opsets.NUMPY_BROADCASTING:  # no engine has float16 kernels for these
        return HalfRole.NONE
    if layer.op_type in _PRODUCTS:
        return HalfRole.COMPUTES
    if layer.op_type == "Gather" and (table := graph.constants.get(layer.inputs[0])):
        return HalfRole.NONE if table.is_small else HalfRole.COMPUTES
    return HalfRole.FOLLOWS if layer.op_type in _FOLLOWERS else HalfRole.NONE
