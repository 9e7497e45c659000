"""TFLite's answers about transposes and reshapes."""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.patterns import Permutation, Store
from dinfer.ir.dialects.tflite.moved_data import keeps_values, second_operand
from dinfer.ir.dialects.tflite.shapes import known_shapes as known_shapes
from dinfer.ir.dialects.tflite.tensors import stored_shape
from dinfer.ir.graph import Graph, Layer, Shape, TensorInfo

_RESHAPES = {"EXPAND_DIMS", "RESHAPE", "SQUEEZE"}


def permutation(graph: Graph, layer: Layer) -> Permutation | None:
    given = second_operand(graph, layer) if layer.op == "tflite.TRANSPOSE" else None
    if not given:
        return None
    order = tuple(axis + len(given) if axis < 0 else axis for axis in given)
    return order if sorted(order) == list(range(len(order))) else None


def with_permutation(transpose: Layer, source: str, order: Permutation, store: Store) -> Layer:
    return replace(transpose, inputs=(source, store(f"{transpose.name}/perm", np.array(order, np.int32))))


def permuted(info: TensorInfo, order: Permutation) -> TensorInfo | None:
    per_channel = info.quantization is not None and info.quantization.axis is not None
    if info.shape is None or len(info.shape) != len(order) or per_channel:
        return None
    details = dict(info.details)
    if "stored_shape" in details:
        details["stored_shape"] = tuple(stored_shape(info)[axis] for axis in order)
    return replace(info, shape=tuple(info.shape[axis] for axis in order), details=details)


def is_reshape(graph: Graph, layer: Layer) -> bool:
    return layer.op_type in _RESHAPES and keeps_values(graph, layer)


def states_shape(graph: Graph, reshape: Layer) -> bool:
    return reshape.op_type == "RESHAPE"


def as_reshape(graph: Graph, layer: Layer, source: str, shape: Shape, store: Store) -> Layer | None:
    target = store(f"{layer.outputs[0]}/shape", np.array(shape, np.int32))
    return replace(layer, op="tflite.RESHAPE", inputs=(source, target), attributes={}, details={})
