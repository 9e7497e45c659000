"""TFLite's answers about convolution and pooling."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinfer.ir.dialects.constants import plain_number, plain_value
from dinfer.ir.dialects.patterns import BatchNorm, Feeder, KnownShape, Padding
from dinfer.ir.dialects.tflite.moved_data import second_operand
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import Array, Graph, Layer, TensorInfo

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
_FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}
WINDOWED = {*_FILTER_AXES, "AVERAGE_POOL_2D", "MAX_POOL_2D"}

_ACTIVATION = "fused_activation_function"
_RANK = 4


def window_of(layer: Layer, weights: KnownShape | None) -> list[tuple[int, int]] | None:
    """The span and stride of a WINDOWED layer along the height, and along the width."""
    options = layer.attributes
    if layer.op_type in _FILTER_AXES:
        sizes = weights[1:3] if weights and len(weights) == _RANK else (None, None)
    else:
        sizes = (options.get("filter_height"), options.get("filter_width"))
    window = [
        ((size - 1) * options.get(f"dilation_{axis}_factor", 1) + 1, options[f"stride_{axis}"])
        for size, axis in zip(sizes, "hw", strict=True)
        if size and f"stride_{axis}" in options
    ]
    return window if len(window) == 2 else None


def padding(graph: Graph, layer: Layer) -> Padding | None:
    pads = second_operand(graph, layer) if layer.op_type in ("PAD", "PADV2") else None
    if not pads or len(pads) % 2 or min(pads) < 0:
        return None
    given = any(layer.inputs[2:])
    value = plain_number(graph, layer.inputs[2]) if given else _zero(graph.tensors[layer.inputs[0]])
    return None if value is None else Padding(tuple(zip(pads[::2], pads[1::2], strict=True)), value)


def with_padding(
    graph: Graph, layer: Layer, padding: Padding, shapes: Mapping[str, KnownShape]
) -> Layer | None:
    """A layer has no amounts of its own, so the padding must be just what SAME would add."""
    if layer.op_type not in WINDOWED or layer.attributes.get("padding") != VALID:
        return None
    if len(padding.amounts) != _RANK or padding.amounts[::3] != ((0, 0), (0, 0)):
        return None
    window = window_of(layer, shapes.get(layer.inputs[1]) if len(layer.inputs) > 1 else None)
    shape = shapes.get(layer.inputs[0], (None,) * _RANK)
    if window is None or len(shape) != _RANK or padding.value != _neutral_value(graph, layer):
        return None
    if not all(map(_is_same_padding, shape[1:3], padding.amounts[1:3], window)):
        return None
    return replace(layer, attributes={**layer.attributes, "padding": SAME})


def _is_same_padding(size: int | None, amounts: tuple[int, int], window: tuple[int, int]) -> bool:
    (before, after), (span, stride) = amounts, window
    if size is None and stride > 1:
        return False
    size = size or 1  # with a stride of one, SAME adds as much to any size
    steps = (size - 1) // stride
    needed = max(steps * stride + span - size, 0)
    return before == needed // 2 and (size + before + after - span) // stride == steps


def _neutral_value(graph: Graph, layer: Layer) -> float | None:
    """What the layer's own padding amounts to. An average leaves that out of its divisor, as no value can."""
    data = graph.tensors[layer.inputs[0]]
    if data.dtype is None or layer.op_type == "AVERAGE_POOL_2D":
        return None
    if layer.op_type == "MAX_POOL_2D":
        # No float is: engines treat a window that holds -inf or NaN differently when the pool pads.
        return np.iinfo(data.dtype).min if data.dtype.kind in "iu" else None
    hybrid = data.dtype.kind == "f" and graph.tensors[layer.inputs[1]].dtype != data.dtype
    return None if hybrid else _zero(data)  # a hybrid layer quantizes its data, padding included


def _zero(info: TensorInfo) -> int:
    is_integer = info.dtype is not None and info.dtype.kind in "iu"
    return info.quantization.zero_points[0] if info.quantization and is_integer else 0


def batch_norm(graph: Graph, last: Layer, feeder: Feeder) -> BatchNorm | None:
    """TFLite has no such operator. Converters write a MUL and an ADD."""
    added = _per_channel(graph, last) if last.op == "tflite.ADD" else None
    if added is None or (first := feeder(last, added[0])) is None:
        return None
    multiplied = _per_channel(graph, first) if first.op == "tflite.MUL" else None
    if multiplied is None or first.attributes.get(_ACTIVATION):
        return None
    # A convolution has no kernel for the later activations, TANH and SIGN_BIT.
    if last.attributes.get(_ACTIVATION, 0) > schema.ActivationFunctionType.RELU6:
        return None
    return BatchNorm((first, last), *multiplied, added[1])


def _per_channel(graph: Graph, layer: Layer) -> tuple[str, Array] | None:
    """A binary layer's data, and its other operand if that is a float32 constant along the channels."""
    if len(layer.inputs) != 2:
        return None
    for data, other in (layer.inputs, layer.inputs[::-1]):
        value = plain_value(graph, other)
        if value is not None and value.dtype == np.float32 and 0 < value.ndim <= _RANK:
            return (data, value.reshape(-1)) if value.shape[-1] == value.size else None
    return None


def filter_axis(graph: Graph, layer: Layer) -> int | None:
    return None if layer.attributes.get(_ACTIVATION) else _FILTER_AXES.get(layer.op_type)


def ending_as(convolution: Layer, last: Layer) -> Layer:
    attributes = {**convolution.attributes, _ACTIVATION: last.attributes.get(_ACTIVATION, 0)}
    return replace(convolution, outputs=last.outputs, attributes=attributes)
