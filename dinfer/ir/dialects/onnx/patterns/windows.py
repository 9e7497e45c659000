"""ONNX's answers about convolution and pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.constants import plain_integers, plain_number, plain_value
from dinfer.ir.dialects.onnx import opsets
from dinfer.ir.dialects.patterns import BatchNorm, Feeder, KnownShape, Padding
from dinfer.ir.graph import Graph, Layer

_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv"}
_POOLS = {"AveragePool", "MaxPool"}
_DEFAULT_EPSILON = 1e-5


def padding(graph: Graph, layer: Layer) -> Padding | None:
    if layer.op != "onnx.Pad" or layer.attributes.get("mode", b"constant") != b"constant":
        return None
    axes_name = ""
    if opsets.version(graph) < opsets.PADS_AS_OPERAND:
        pads, value = layer.attributes.get("pads"), layer.attributes.get("value", 0.0)
    else:
        _, pads_name, value_name, axes_name = (*layer.inputs, "", "")[:4]
        pads, value = plain_integers(graph, pads_name), plain_number(graph, value_name) if value_name else 0.0
    if not pads or len(pads) % 2 or min(pads) < 0 or value is None:
        return None
    amounts = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    if not axes_name:
        return Padding(amounts, value)
    axes, shape = plain_integers(graph, axes_name), graph.tensors[layer.inputs[0]].shape
    if axes is None or not shape or len(axes) != len(amounts):
        return None
    by_axis = {axis % len(shape): amount for axis, amount in zip(axes, amounts, strict=True)}
    return Padding(tuple(by_axis.get(axis, (0, 0)) for axis in range(len(shape))), value)


def with_padding(
    graph: Graph, layer: Layer, padding: Padding, shapes: Mapping[str, KnownShape]
) -> Layer | None:
    if layer.op_type not in _CONVOLUTIONS | _POOLS or padding.amounts[:2] != ((0, 0), (0, 0)):
        return None
    attributes = dict(layer.attributes)
    if attributes.pop("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        return None
    added = [amount[side] for side in (0, 1) for amount in padding.amounts[2:]]
    own = attributes.get("pads", (0,) * len(added))
    if not added or len(own) != len(added) or padding.value != _neutral_value(graph, layer):
        return None
    attributes["pads"] = pads = tuple(map(sum, zip(own, added, strict=True)))
    if layer.op_type in _POOLS and not _pool_can_pad(layer, pads):
        return None
    if layer.op_type == "AveragePool":
        # One divisor cannot count the zeros that were data and leave out the pool's own padding.
        leaves_own_out = any(own) and not attributes.get("count_include_pad")
        if leaves_own_out or opsets.version(graph) < opsets.POOL_COUNTS_PADDING:
            return None
        attributes["count_include_pad"] = 1
    return replace(layer, attributes=attributes)


def _neutral_value(graph: Graph, layer: Layer) -> float | None:
    """What the layer's own padding amounts to."""
    if layer.op_type == "MaxPool":
        dtype = graph.tensors[layer.inputs[0]].dtype
        # No float is: engines treat a window that holds -inf or NaN differently when the pool pads.
        return np.iinfo(dtype).min if dtype is not None and dtype.kind in "iu" else None
    if layer.op_type in ("ConvInteger", "QLinearConv") and any(layer.inputs[2:3]):
        return plain_number(graph, layer.inputs[2])
    return 0


def _pool_can_pad(pool: Layer, pads: Sequence[int]) -> bool:
    """Every window must still hold some data, and neither the last window nor any index may move."""
    kernel = pool.attributes["kernel_shape"]
    return (
        len(pool.writes) == 1
        and not pool.attributes.get("ceil_mode")
        and set(pool.attributes.get("dilations", ())) <= {1}
        and len(pads) == 2 * len(kernel)
        and all(pad < size for pad, size in zip(pads, kernel * 2, strict=True))
    )


def batch_norm(graph: Graph, last: Layer, feeder: Feeder) -> BatchNorm | None:
    if last.op != "onnx.BatchNormalization" or len(last.outputs) != 1:
        return None
    # The oldest form trains unless it is told not to.
    testing = opsets.version(graph) >= opsets.NUMPY_BROADCASTING or last.attributes.get("is_test")
    if not testing or last.attributes.get("training_mode") or not last.attributes.get("spatial", 1):
        return None
    found = (plain_value(graph, name) for name in last.inputs[1:])
    values = [value.astype(np.float64) for value in found if value is not None and value.ndim == 1]
    if len(values) != 4 or len({value.shape for value in values}) != 1:
        return None
    gain, offset, mean, variance = values
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + last.attributes.get("epsilon", _DEFAULT_EPSILON))
        return BatchNorm((last,), last.inputs[0], scale, offset - mean * scale)


def filter_axis(graph: Graph, layer: Layer) -> int | None:
    return 0 if layer.op == "onnx.Conv" else None


def ending_as(convolution: Layer, last: Layer) -> Layer:
    return replace(convolution, outputs=last.outputs)
