"""What the layers with weights share: their operands as real numbers, and the fused activation."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx import quantization
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import is_quantized, quantization_of

BOUNDS = {"RELU": (0, math.inf), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1)}
_FUSED = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}


def activated(b: OnnxBuilder, value: Value) -> Value:
    code = b.option("fused_activation_function")
    if not code:
        return value
    if code not in _FUSED:
        raise Refusal(f"its fused activation, number {code}, is not a clamp")
    low, high = BOUNDS[_FUSED[code]]
    if is_quantized(b.result):
        least, most = quantization.real_range(b.result)
        if low <= least and most <= high:  # converters choose the scale so that saturation does the work
            return value
    return clamped(value, low, high)


def clamped(value: Value, low: float, high: float) -> Value:
    if high < math.inf:
        return value.op("Clip", low, high)
    return value.op("Relu") if value.dtype.kind == "f" else value.op("Max", low)


def weights(b: OnnxBuilder, place: int, order: Sequence[int] | None = None, data: int = 0) -> Value:
    """Transposed by `order`. With float data, 8-bit weights (a hybrid layer) become floats."""
    value, info = b.packed(place) if is_quantized(b.info(data)) else (b.stored(place), b.info(place))
    order = order or range(value.rank)
    if is_quantized(b.info(data)):
        quantization_of(info)
        return quantization.dequantized(value.transpose(order), info, order)
    if b.info(data).dtype != np.float32:
        raise Refusal(f"{b.info(data).name!r} is neither float32 nor quantized")
    if value.dtype == np.uint8:  # how old converters labelled int8, with a zero point that means nothing
        scales = quantization_of(info)
        info = replace(info, quantization=replace(scales, zero_points=(0,) * len(scales.scales)))
        value = value.cast(np.int8)
    real = value.cast(np.float32) if value.dtype.kind == "f" else quantization.unpacked(value, info)
    return real.transpose(order)


def bias(b: OnnxBuilder, place: int, data: int = 0) -> Value | None:
    """LiteRT adds an integer one to the sums as it is stored, whatever scale the file gives it."""
    if not b.has(place):
        return None
    value = b.stored(place)
    value = value if value.rank == 1 else value.reshape([-1])
    if not is_quantized(b.info(data)):
        return value
    scales = quantization_of(b.info(data)).scales[0] * np.array(quantization_of(b.info(1)).scales)
    zeros = quantization.per_channel(np.zeros_like(scales), np.int32)
    return value.op("DequantizeLinear", quantization.per_channel(scales, np.float32), zeros, axis=0)
