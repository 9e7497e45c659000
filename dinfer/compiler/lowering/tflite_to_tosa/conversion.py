"""Conversions between ways of storing numbers."""

import math

from dinfer.compiler.lowering.tflite_to_tosa.quantized import Result, is_unsigned
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import FLOAT32, INT32, TosaBuilder, Value, integers
from dinfer.compiler.lowering.tosa.arithmetic import cast, compare, select, truncate
from dinfer.compiler.lowering.tosa.builder import UNSIGNED_SHIFT
from dinfer.ir.graph import Layer


@formula("QUANTIZE")
def quantize(builder: TosaBuilder, layer: Layer) -> Value:
    x, result = builder.read(layer.inputs[0]), Result.of(builder, layer)
    if x.is_float:
        return integers.quantize(x, result.dtype, result.quantization)
    if INT32 in (x.dtype, result.dtype):
        return integers.requantize(x, result.dtype, result.quantization)
    return result.requantize(x)


@formula("DEQUANTIZE")
def dequantize(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    return cast(x, FLOAT32) if x.is_float else integers.dequantize(x)


@formula("DENSIFY")
def densify(builder: TosaBuilder, layer: Layer) -> Value:
    """A sparse constant is made dense as it is read."""
    return builder.read(layer.inputs[0])


@formula("CAST")
def change_type(builder: TosaBuilder, layer: Layer) -> Value:
    """Of stored values. Floats are rounded towards zero and saturate, with NaN the largest. Integers wrap."""
    x, dtype = builder.read(layer.inputs[0]), Result.of(builder, layer).dtype
    if is_unsigned(builder, layer.inputs[0]):
        x = cast(x, INT32) + UNSIGNED_SHIFT
    if x.is_float and dtype.kind == "i":
        x = select(compare("==", x, x), truncate(x), math.inf)
    if is_unsigned(builder, layer.outputs[0]):
        x = x - UNSIGNED_SHIFT if x.is_float else cast(x, INT32).apply("BITWISE_XOR", UNSIGNED_SHIFT)
    return cast(x, dtype)
