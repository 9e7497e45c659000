"""Reductions, and the normalizations that are made of them."""

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import BOOL, Value
from dinfer.compiler.lowering.tosa.arithmetic import cast, mean, reduce, widened

_OPERATORS = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PRODUCT",
    "ReduceSum": "REDUCE_SUM",
}
_OF_BOOLEANS = {"ReduceMax": "REDUCE_ANY", "ReduceMin": "REDUCE_ALL"}


@rule(*_OPERATORS, "ReduceMean")
def reduction(node: Node) -> Value:
    x, keep_axes = node.x, bool(node.get("keepdims", 1))
    default = [] if node.get("noop_with_empty_axes") else range(x.rank)
    axes = node.numbers("axes", 1) or default
    if node.op_type == "ReduceMean":
        return mean(x, axes, keep_axes)
    return reduce((_OF_BOOLEANS if x.dtype == BOOL else _OPERATORS)[node.op_type], x, axes, keep_axes)


@rule("GlobalAveragePool")
def global_average_pool(node: Node) -> Value:
    return mean(node.x, range(2, node.x.rank))


@rule("GlobalMaxPool")
def global_max_pool(node: Node) -> Value:
    return reduce("REDUCE_MAX", node.x, range(2, node.x.rank))


@rule("BatchNormalization")
def batch_normalization(node: Node) -> Value:
    node.ignore("momentum")
    if node.get("training_mode") or not node.get("spatial", 1):
        raise Refusal("it is in training mode, or has statistics for each pixel")
    roles = enumerate(("scale", "bias", "mean", "variance"), start=1)
    scale, bias, centre, variance = (node.constant(place, role).astype(np.float64) for place, role in roles)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
        shift = bias - centre * factor
    shape = (-1, *[1] * (node.x.rank - 2))
    return node.x.apply("MUL", factor.reshape(shape)).apply("ADD", shift.reshape(shape))


@rule("InstanceNormalization")
def instance_normalization(node: Node) -> Value:
    x, scale, bias = node.inputs
    shape = (-1, *[1] * (x.rank - 2))
    return _standardized(node, range(2, x.rank)) * scale.reshape(*shape) + bias.reshape(*shape)


@rule("LayerNormalization")
def layer_normalization(node: Node) -> Value:
    node.ignore("stash_type")  # the statistics are in float32, as by default
    result = _standardized(node, range(node.x.axis(node.get("axis", -1)), node.x.rank)) * node.input(1)
    return result + node.input(2) if node.has(2) else result


def _standardized(node: Node, axes: range) -> Value:
    x = widened(node.x)
    centred = x - mean(x, axes)
    variance = mean(centred * centred, axes)
    return cast(centred * (variance + node.get("epsilon", 1e-5)).apply("RSQRT"), node.x.dtype)
