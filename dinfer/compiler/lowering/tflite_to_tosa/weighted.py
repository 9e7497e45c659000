"""Convolutions and matrix products.

Float data with integer weights is multiplied by their real values, where LiteRT would round the data too.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import activated, integers_of, window_of
from dinfer.compiler.lowering.tflite_to_tosa.quantized import Result, is_unsigned, reach_of
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT8, INT16, INT32, INT48, TosaBuilder, Value, windows
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.compiler.lowering.tosa.integers import dequantize
from dinfer.compiler.lowering.tosa.movement import broadcast, concat, pad, split
from dinfer.ir.graph import Layer

Product = Callable[[Value, Value, Value | None], Value]
"""Of data, weights and a bias."""


@formula("CONV_2D")
def conv_2d(builder: TosaBuilder, layer: Layer) -> Value:
    def product(x: Value, weights: Value, bias: Value | None) -> Value:
        _, height, width, depth = weights.shape
        if x.dtype == INT16 and 1 < depth < x.shape[3]:
            weights = _ungrouped(weights, x.shape[3] // depth)
        return windows.convolve(x, weights, bias, window_of(layer, x, (height, width)))

    return _weighted(builder, layer, product, channel_axis=0)


def _ungrouped(weights: Value, groups: int) -> Value:
    """With zeros for the other groups' channels, since TOSA cannot join the int48 sums of several."""
    count, depth = weights.shape[0], weights.shape[3]
    parts = enumerate(split(weights, 0, [count // groups] * groups))
    return concat([pad(part, [(0, 0)] * 3 + [(n * depth, (groups - 1 - n) * depth)]) for n, part in parts], 0)


@formula("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(builder: TosaBuilder, layer: Layer) -> Value:
    def product(x: Value, weights: Value, bias: Value | None) -> Value:
        if x.rank != 4 or weights.rank != 4 or weights.shape[0] != 1:
            raise ValueError(f"weights of {list(weights.shape)} do not suit data of {list(x.shape)}")
        return windows.convolve_depthwise(x, weights, bias, window_of(layer, x, weights.shape[1:3]))

    return _weighted(builder, layer, product, channel_axis=3)


@formula("CONV_3D")
def conv_3d(builder: TosaBuilder, layer: Layer) -> Value:
    def product(x: Value, weights: Value, bias: Value | None) -> Value:
        filters = weights.transpose(4, 0, 1, 2, 3)
        return windows.convolve(x, filters, bias, window_of(layer, x, filters.shape[1:4]))

    return _weighted(builder, layer, product, channel_axis=4)


@formula("TRANSPOSE_CONV")
def transpose_conv(builder: TosaBuilder, layer: Layer) -> Value:
    batch, *sizes, channels = integers_of(builder, layer.inputs[0], "result's shape")

    def product(x: Value, weights: Value, bias: Value | None) -> Value:
        if (batch, channels, len(sizes), x.rank, weights.rank) != (x.shape[0], weights.shape[0], 2, 4, 4):
            raise ValueError(f"{list(x.shape)} cannot give {[batch, *sizes, channels]}")
        # What the forward convolution would pad before its data is cropped from the result.
        forward = window_of(layer, replace(x, shape=(batch, *sizes, channels)), weights.shape[1:3])
        axes = zip(x.shape[1:3], forward.stride, forward.kernel, forward.margins, sizes, strict=True)
        margins = [
            (-margin[0], size + margin[0] - (old - 1) * step - taps) for old, step, taps, margin, size in axes
        ]
        return windows.convolve_transposed(x, weights, bias, forward.stride, margins)

    return _weighted(builder, layer, product, channel_axis=0, data_place=2, bias_place=3)


@formula("FULLY_CONNECTED")
def fully_connected(builder: TosaBuilder, layer: Layer) -> Value:
    """As a convolution, since MATMUL has no bias and takes no int8 weights for int16."""
    if layer.attributes.get("weights_format"):
        raise Refusal("its weights are shuffled")

    def product(x: Value, weights: Value, bias: Value | None) -> Value:
        units, depth = weights.shape
        point = windows.Window((1, 1), (1, 1), (1, 1), [(0, 0), (0, 0)])
        return windows.convolve(x.reshape(-1, 1, 1, depth), weights.reshape(units, 1, 1, depth), bias, point)

    rows = _weighted(builder, layer, product, channel_axis=0, rounding="SINGLE_ROUND")
    leading = builder.read(layer.inputs[0]).shape[:-1] if layer.attributes.get("keep_num_dims") else (-1,)
    return rows.reshape(*leading, rows.shape[-1])


@formula("BATCH_MATMUL")
def batch_matmul(builder: TosaBuilder, layer: Layer) -> Value:
    x = _matrices(layer, builder.read(layer.inputs[0]), "adj_x")
    y, result = _matrices(layer, _weights(builder, layer.inputs[1], x), "adj_y"), Result.of(builder, layer)
    if result.dtype == INT32 and (x.zero_point or y.zero_point):
        raise Refusal("its result is int32, for which LiteRT allows no zero points")
    if x.is_float or result.dtype == INT32:
        return windows.matmul(x, y)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if x.dtype == INT16:  # int48 cannot be reshaped, so the operands get MATMUL's own three axes
        y = cast(y, INT16).quantized(y.quantization) if y.dtype == INT8 else y
        x, y = (broadcast(side, (*batch, 1, 1)).reshape(-1, *side.shape[-2:]) for side in (x, y))
    stored = result.store(windows.matmul(x, y), x.scale * y.scale, x.shape[-1] * reach_of(x) * reach_of(y))
    return stored.reshape(*batch, x.shape[-2], y.shape[-1])


def _matrices(layer: Layer, x: Value, flag: str) -> Value:
    if x.rank < 2:
        raise ValueError(f"{list(x.shape)} is not the shape of a matrix")
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2) if layer.attributes.get(flag) else x


def _weighted(
    builder: TosaBuilder,
    layer: Layer,
    product: Product,
    channel_axis: int,
    data_place: int = 0,
    bias_place: int = 2,
    rounding: str = "DOUBLE_ROUND",
) -> Value:
    """Rescaled and activated. `channel_axis` is where the weights have the result's channels."""
    x = builder.read(layer.inputs[data_place])
    weights = _weights(builder, layer.inputs[1], x)
    bias_name = layer.inputs[bias_place] if any(layer.inputs[bias_place:]) else None
    sums = product(x, weights, _bias(builder, bias_name, x) if bias_name else None)
    if x.is_float:
        return activated(layer, sums)
    if weights.quantization is None or weights.quantization.axis not in (None, channel_axis):
        raise Refusal("its weights have neither one scale nor one for each channel of the result")
    steps = [x.scale * scale for scale in weights.quantization.scales]
    # For int48, a bias is taken to be no larger than the sum can be.
    depth = weights.size // sums.shape[-1]
    reach = 2 * depth * reach_of(x) * reach_of(weights) if sums.dtype == INT48 else None
    return activated(layer, Result.of(builder, layer).store(sums, steps, reach, rounding))


def _weights(builder: TosaBuilder, name: str, x: Value) -> Value:
    """In the type that `x` is multiplied by."""
    info = builder.source.tensors[name]
    # Old converters labelled the int8 weights of float layers as uint8.
    is_mislabelled = x.is_float and is_unsigned(builder, name)
    is_packed = str(info.dtype) in ("int2", "int4") and info.quantization is not None
    if (is_mislabelled or is_packed) and info.static_shape is not None:
        if name not in builder.source.constants:
            raise Refusal(f"its {info.dtype} weights are computed at run time, and have to be a constant")
        widened = builder.computed(
            INT8, info.static_shape, lambda: builder.value_of(name, "weight").astype(INT8)
        )
        weights = widened.quantized(info.quantization)
    else:
        weights = builder.read(name)
    if x.is_float and not weights.is_float:
        if weights.quantization and any(weights.quantization.zero_points):
            raise Refusal("its data is float, and its weights have a zero point, which LiteRT does not heed")
        return dequantize(weights)
    return weights


def _bias(builder: TosaBuilder, name: str, x: Value) -> Value:
    """LiteRT adds it as it is stored, whatever scale the file gives it."""
    if x.dtype != INT16:
        return builder.read(name)
    values = builder.value_of(name, "bias of 48 bits")
    if values.dtype.kind != "i":
        raise Refusal(f"its bias is {values.dtype}, and its data int16")
    return builder.computed(INT48, (values.size,), lambda: values)
