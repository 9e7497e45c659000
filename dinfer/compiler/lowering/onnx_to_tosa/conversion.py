"""Conversions between ways of storing numbers."""

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import FLOAT32, INT32, Value, arithmetic, integers
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.compiler.lowering.tosa.builder import UNSIGNED_SHIFT
from dinfer.ir.graph import Array, Quantization


@rule("Cast")
def convert(node: Node) -> Value:
    node.ignore("to", "saturate", "round_mode")  # the result has the first, and the others are for float8
    x, (dtype, _) = node.numeric(0), node.builder.held_as(node.layer.outputs[0])
    if x.is_float and dtype.kind == "i":
        x = cast(arithmetic.truncate(x), INT32)
    if node.is_unsigned(node.layer.outputs[0]):
        x = cast(x, INT32).apply("BITWISE_XOR", UNSIGNED_SHIFT)
    return cast(x, dtype)


@rule("QuantizeLinear")
def quantize(node: Node) -> Value:
    node.ignore("output_dtype", "saturate")
    dtype, _ = node.builder.held_as(node.layer.outputs[0])
    scales, zeros, axis = _parameters(node, node.layer.outputs[0])
    shape = () if axis is None else (-1, *[1] * (node.x.rank - 1 - axis))
    with np.errstate(divide="ignore"):
        steps = arithmetic.widened(node.x) * (1 / scales.astype(np.float64)).reshape(shape)
    if (zeros % 2).any():  # halves go to even numbers before the zero point is added
        steps = cast(cast(steps, INT32), FLOAT32)
    return cast(steps + zeros.reshape(shape), dtype)


@rule("DequantizeLinear")
def dequantize(node: Node) -> Value:
    node.ignore("output_dtype")
    scales, zeros, axis = _parameters(node, node.layer.inputs[0])
    x = node.x.quantized(Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis))
    return cast(integers.dequantize(x), node.builder.held_as(node.layer.outputs[0])[0])


def _parameters(node: Node, quantized: str) -> tuple[Array, Array, int | None]:
    """Scales, zero points as the tensor is held here, and their axis."""
    if node.get("block_size"):
        raise Refusal("it is quantized by blocks, which TOSA is not")
    scales, axis = node.constant(1, "scale").ravel(), node.get("axis", 1)
    zeros = node.constant(2, "zero point").ravel().astype(int) if node.has(2) else np.zeros(scales.size, int)
    zeros -= UNSIGNED_SHIFT if node.is_unsigned(quantized) else 0
    return scales, zeros, node.x.axis(axis) if scales.size > 1 else None
