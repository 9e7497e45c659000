"""Quantized tensors, in ONNX's QDQ form: a float operator between DequantizeLinear and QuantizeLinear.

Engines fuse such a group into an integer kernel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.ir.graph import Array, Quantization, TensorInfo


def is_quantized(info: TensorInfo) -> bool:
    """A scale on a wider integer is only a bias's, which the layer that adds it does not read."""
    return info.quantization is not None and str(info.dtype) in ("int2", "int4", "int8", "uint8", "int16")


def dequantized(value: Value, info: TensorInfo, order: Sequence[int] | None = None) -> Value:
    """`order` is that of a transpose that `value` has been through."""
    return _linear("DequantizeLinear", value, value.dtype, info, order) if is_quantized(info) else value


def quantized(value: Value, info: TensorInfo) -> Value:
    return _linear("QuantizeLinear", value, info.dtype, info)


def unpacked(value: Value, info: TensorInfo) -> Value:
    """Quantized weights for float arithmetic. Unlike a DequantizeLinear, engines compute this only once."""
    quantization = quantization_of(info)
    shape = () if quantization.axis is None else (-1, *[1] * (value.rank - quantization.axis - 1))
    value = value.cast(np.float32)
    if any(quantization.zero_points):
        value -= np.array(quantization.zero_points, np.float32).reshape(shape)
    return value * np.array(quantization.scales, np.float32).reshape(shape)


def real_range(info: TensorInfo) -> tuple[float, float]:
    """The numbers beyond which a quantized tensor saturates, to within half a step."""
    quantization, limits = quantization_of(info), np.iinfo(str(info.dtype))
    scale, zero = quantization.scales[0], quantization.zero_points[0]
    return (limits.min - zero + 0.5) * scale, (limits.max - zero - 0.5) * scale


def quantization_of(info: TensorInfo) -> Quantization:
    if info.quantization is None:
        raise Refusal(f"{info.name!r} is {info.dtype}, and has no scale")
    if not min(info.quantization.scales) >= 0:
        raise Refusal(f"{info.name!r} has a negative scale")
    return info.quantization


def per_channel(numbers: Sequence[float] | Array, dtype: Any) -> Array:
    """A scalar if there is only one."""
    return np.array(numbers if len(numbers) > 1 else numbers[0], dtype)


def _linear(
    op_type: str, value: Value, dtype: Any, info: TensorInfo, order: Sequence[int] | None = None
) -> Value:
    if dtype not in (np.int8, np.uint8):
        raise Refusal(f"{info.name!r} is quantized as {dtype}, and only 8-bit arithmetic is lowered")
    quantization = quantization_of(info)
    scales, zeros = per_channel(quantization.scales, np.float32), per_channel(quantization.zero_points, dtype)
    if quantization.axis is None:
        return value.op(op_type, scales, zeros)
    return value.op(
        op_type, scales, zeros, axis=order.index(quantization.axis) if order else quantization.axis
    )
