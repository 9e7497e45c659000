"""ONNX's answers about transposes and reshapes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.patterns import KnownShape, Permutation, Store
from dinfer.ir.graph import Graph, Layer, Shape, TensorInfo

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


def known_shapes(graph: Graph) -> Mapping[str, KnownShape]:
    """Names of dimensions are dropped: nothing makes two that have one name equal."""
    return {
        name: tuple(dim if isinstance(dim, int) else None for dim in info.shape)
        for name, info in graph.tensors.items()
        if info.shape is not None and not _may_be_only_declared(graph, name)
    }


def _may_be_only_declared(graph: Graph, name: str) -> bool:
    """Where inference leaves gaps in an output's shape, the file's own word fills them, and may be stale."""
    if name in graph.consumers or name not in graph.producers:
        return False
    layer = graph.producers[name]
    return not (
        layer.op_type in _RESHAPES
        and graph.tensors[layer.inputs[0]].static_shape is not None
        and all(operand in graph.constants for operand in layer.reads[1:])
    )


def permutation(graph: Graph, layer: Layer) -> Permutation | None:
    if layer.op != "onnx.Transpose":
        return None
    if "perm" in layer.attributes:
        order = tuple(layer.attributes["perm"])
        return order if sorted(order) == list(range(len(order))) else None
    shape = graph.tensors[layer.inputs[0]].shape
    return tuple(reversed(range(len(shape)))) if shape else None


def with_permutation(transpose: Layer, source: str, order: Permutation, store: Store) -> Layer:
    return replace(transpose, inputs=(source,), attributes={"perm": order})


def permuted(info: TensorInfo, order: Permutation) -> TensorInfo | None:
    if info.shape is None or len(info.shape) != len(order):
        return replace(info, shape=None)
    return replace(info, shape=tuple(info.shape[axis] for axis in order))


def is_reshape(graph: Graph, layer: Layer) -> bool:
    return layer.op_type in _RESHAPES


def states_shape(graph: Graph, reshape: Layer) -> bool:
    if reshape.op_type != "Reshape" or len(reshape.inputs) < 2:
        return False
    if reshape.attributes.get("allowzero"):
        return True
    target = plain_integers(graph, reshape.inputs[1])
    return target is not None and 0 not in target  # a zero copies a size from the input


def as_reshape(graph: Graph, layer: Layer, source: str, shape: Shape, store: Store) -> Layer | None:
    if opsets.version(graph) < opsets.SHAPE_AS_OPERAND:
        return None
    target = store(f"{layer.outputs[0]}/shape", np.array(shape, np.int64))
    return replace(layer, op="onnx.Reshape", inputs=(source, target), attributes={}, details={})
