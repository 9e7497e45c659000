"""Convolutions, and their transposes."""

import struct
from collections.abc import Sequence

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx import windows
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Size, Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import dequantized, is_quantized, quantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule
from dinfer.compiler.lowering.tflite_to_onnx.weighted import activated, bias, weights
from dinfer.ir.dialects.tflite.windows import SAME

# From each operator's order of its weights' axes to ONNX's.
_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2),
}
# MediaPipe stores a C struct: padding, then the strides across and down.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_SAME, _MEDIAPIPE_VALID = 1, 2


def finished(b: OnnxBuilder, result: Value) -> Value:
    """Activated and quantized before the transpose, which would otherwise split what an engine fuses."""
    result = activated(b, result)
    return (quantized(result, b.result) if is_quantized(b.result) else result).channels_last()


@rule("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D")
def convolution(b: OnnxBuilder) -> Value:
    order = _ORDERS[b.layer.op_type]
    data, filters = dequantized(windows.image(b, 0, len(order)), b.info(0)), weights(b, 1, order)
    window = windows.sliding(b, data, filters.dims[2:])
    return finished(b, data.op("Conv", filters, bias(b, 2), group=_groups(b, data, filters), **window))


def _groups(b: OnnxBuilder, data: Value, filters: Value) -> int:
    """The file's word will do for the channels, since an engine checks them against the weights."""
    count, depth = filters.dims[:2]
    stated = (b.info(0).shape or (None,))[-1]
    channels = data.dims[1] or (stated if isinstance(stated, int) else None)
    if channels is None and count and b.option("depth_multiplier"):
        channels = count // b.option("depth_multiplier")
    if not channels or not depth or not count:
        raise Refusal("the number of its channels is not known before it runs")
    if channels % depth or count % (channels // depth):
        raise Refusal(f"{count} filters of depth {depth} do not suit {channels} channels")
    return channels // depth


@rule("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_convolution(b: OnnxBuilder) -> Value:
    order = _ORDERS[b.layer.op_type]
    data = dequantized(windows.image(b, 2, len(order)), b.info(2))
    filters, lengths = weights(b, 1, order, data=2), b.stored(0).entries()[1:-1]
    is_same, steps = b.option("padding") == SAME, windows.steps(b, len(order) - 2)
    return finished(b, _spread(data, filters, bias(b, 3, data=2), lengths, is_same, *steps))


@rule("CUSTOM:Convolution2DTransposeBias")
def mediapipe_transposed_convolution(b: OnnxBuilder) -> Value:
    options = b.option("custom_options", b"")
    if len(options) < _MEDIAPIPE_OPTIONS.size:
        raise Refusal("its options hold no padding and strides")
    padding, across, down = _MEDIAPIPE_OPTIONS.unpack_from(options)
    if padding not in (_MEDIAPIPE_SAME, _MEDIAPIPE_VALID) or min(across, down) < 1:
        raise Refusal("its padding is neither SAME nor VALID, or a stride is not positive")
    data, filters = windows.image(b, 0), weights(b, 1, _ORDERS["TRANSPOSE_CONV"])
    spans, is_same = windows.spans_of(filters.dims[2:], (1, 1)), padding == _MEDIAPIPE_SAME
    # Several sizes suit one input, and XNNPACK takes the one that the file states.
    stated = (b.result.shape or (None,) * 4)[1:3]
    lengths = [
        known if isinstance(known, int) else data.size(axis) * stride + (0 if is_same else span - stride)
        for known, axis, stride, span in zip(stated, (2, 3), (down, across), spans, strict=True)
    ]
    return _spread(data, filters, bias(b, 2), lengths, is_same, (down, across), (1, 1)).channels_last()


def _spread(
    data: Value,
    filters: Value,
    offsets: Value | None,
    lengths: Sequence[Size],
    is_same: bool,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """The result is a part of all that the windows cover, and may reach past the last."""
    spans = windows.spans_of(filters.dims[2:], dilations)
    before, after = [], []
    for axis, (length, span, stride) in enumerate(zip(lengths, spans, strides, strict=True), start=2):
        before.append(windows.same_padding(length, span, stride) // 2 if is_same else 0)
        after.append(data.size(axis) * stride + (span - stride) - before[-1] - length)
    window = {"strides": tuple(strides), "dilations": tuple(dilations)}
    ends = [end for end, stride in zip(after, strides, strict=True) if isinstance(end, int) and -end < stride]
    if len(ends) == len(after):
        pads, extra = (*before, *(max(end, 0) for end in ends)), tuple(max(-end, 0) for end in ends)
        return data.op("ConvTranspose", filters, offsets, pads=pads, output_padding=extra, **window)
    whole = data.op("ConvTranspose", filters, **window)
    result = whole.op("Pad", [-cut for cut in (0, 0, *before, 0, 0, *after)])
    return result + offsets.unsqueeze(range(1, data.rank - 1)) if offsets else result
