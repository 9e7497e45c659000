"""ONNX's answers about layers that work with their axes in any order."""

from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.constants import plain_integers
from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.onnx.patterns.elementwise import is_elementwise
from dinfer.ir.dialects.patterns import Permutation, Store
from dinfer.ir.graph import Graph, Layer

# Each names one axis in an attribute, and this is its default.
_ON_ONE_AXIS = {"ArgMax": 0, "ArgMin": 0, "Concat": 0, "Gather": 0, "Split": 0}
# Each lists its axes in the operand at this place.
_ON_LISTED_AXES = {
    "Slice": 3,
    **{f"Reduce{name}": 1 for name in "L1 L2 Max Mean Min Prod Sum SumSquare".split()},
}
# The second operand of each has a number for every axis, once or twice over.
_ON_EVERY_AXIS = {"Pad", "Tile"}


def data_operands(graph: Graph, layer: Layer) -> int:
    op_type = layer.op_type
    if is_elementwise(graph, layer):
        return len(layer.inputs)
    if opsets.version(graph) < opsets.PADS_AS_OPERAND or not layer.attributes.get("keepdims", 1):
        return 0
    if op_type in ("Concat", "PRelu"):
        return len(layer.inputs)
    if op_type in ("DequantizeLinear", "QuantizeLinear"):
        return graph.tensors[layer.inputs[1]].shape == ()
    if op_type == "Gather":
        return len(graph.tensors[layer.inputs[1]].shape or ()) == 1
    if op_type in _ON_ONE_AXIS:
        return 1
    if listed := _listed_axes(layer):
        return bool(plain_integers(graph, listed))
    return (
        op_type in _ON_EVERY_AXIS
        and not any(layer.inputs[3:])
        and bool(plain_integers(graph, layer.inputs[1]))
    )


def before_transpose(graph: Graph, layer: Layer, order: Permutation, store: Store) -> Layer:
    if layer.op_type in _ON_ONE_AXIS:
        axis = layer.attributes.get("axis", _ON_ONE_AXIS[layer.op_type])
        return replace(layer, attributes={**layer.attributes, "axis": order[axis]})
    if listed := _listed_axes(layer):
        place, numbers = _ON_LISTED_AXES[layer.op_type], np.take(order, plain_integers(graph, listed) or ())
    elif layer.op_type in _ON_EVERY_AXIS:
        given = np.reshape(plain_integers(graph, layer.inputs[1]) or (), (-1, len(order)))
        place, numbers = 1, given[:, np.argsort(order)].reshape(-1)
    else:
        return layer
    old = graph.tensors[layer.inputs[place]]
    new = store(f"{old.name}/transposed", numbers.astype(old.dtype))
    return replace(layer, inputs=(*layer.inputs[:place], new, *layer.inputs[place + 1 :]))


def _listed_axes(layer: Layer) -> str:
    place = _ON_LISTED_AXES.get(layer.op_type, len(layer.inputs))
    return layer.inputs[place] if place < len(layer.inputs) else ""
