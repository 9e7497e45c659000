"""TFLite's answers about float16. Its kernels compute in float32, so only weights are reduced."""

import numpy as np

from dinfer.ir.dialects.patterns import HalfRole
from dinfer.ir.graph import Graph, Layer, TensorInfo

_WEIGHTED = {"BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}
_DEQUANTIZE_WITH_FLOAT16 = 3  # the operator's version


def is_conversion(graph: Graph, layer: Layer) -> bool:
    if layer.op == "tflite.DEQUANTIZE":
        return graph.tensors[layer.inputs[0]].dtype == np.float16
    return layer.op == "tflite.CAST"


def conversion(name: str, source: TensorInfo, result: TensorInfo) -> Layer:
    operands = (source.name,), (result.name,)
    if source.dtype == np.float16:  # XNNPACK takes a weight behind this, and no other layer, as fixed
        return Layer(name, "tflite.DEQUANTIZE", *operands, details={"version": _DEQUANTIZE_WITH_FLOAT16})
    return Layer(name, "tflite.CAST", *operands)


def half_role(graph: Graph, layer: Layer) -> HalfRole:
    if layer.op_type not in _WEIGHTED:
        return HalfRole.NONE
    hybrid = any(graph.tensors[name].dtype not in (np.float32, np.int32) for name in layer.reads)
    return HalfRole.NONE if hybrid else HalfRole.STORES


def float32_layers(graph: Graph) -> frozenset[str]:
    """None: LiteRT stores every tensor in the type that the file gives it."""
    return frozenset()


def widened(graph: Graph) -> Graph:
    return graph
