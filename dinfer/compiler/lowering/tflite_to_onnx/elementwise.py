"""Arithmetic, activations, logic and conversions."""

import math
from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import (
    dequantized,
    is_quantized,
    quantization_of,
    unpacked,
)
from dinfer.compiler.lowering.tflite_to_onnx.table import rule
from dinfer.compiler.lowering.tflite_to_onnx.weighted import BOUNDS, activated, clamped

_SAME_IN_ONNX = {
    **{name.upper(): name for name in "Abs Ceil Cos Elu Exp Floor Round Sign Sin Sqrt Tanh".split()},
    "HARD_SWISH": "HardSwish",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
    **{name.upper(): name for name in "Add Div Mul Pow Sub".split()},
    "BITWISE_XOR": "BitwiseXor",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "PRELU": "PRelu",
}
_COMPARISONS = {
    "EQUAL": "Equal",
    "NOT_EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
}
# LiteRT compares quantized numbers with this many bits of fraction.
_FRACTION_BITS = 8


def _aligned(values: Iterable[Value]) -> list[Value]:
    """With equal ranks, or else the optimizer could not move a transpose past the layer."""
    values = list(values)
    rank = max(len(value.shape or ()) for value in values)
    return [value.unsqueeze(range(rank - value.rank)) if value.shape else value for value in values]


def _reals(b: OnnxBuilder) -> list[Value]:
    """Only scales for the whole tensor occur here, so the new axes do not disturb them."""
    values, infos = zip(*map(b.packed, b.places), strict=True)
    if any(is_quantized(info) and info.quantization and info.quantization.axis is not None for info in infos):
        raise Refusal("an operand has a scale for each channel")
    return list(map(dequantized, _aligned(values), infos))


def _formula(op_type: str, formula: Callable[..., Value]) -> None:
    rule(op_type)(lambda b: formula(*_reals(b)))


@rule(*_SAME_IN_ONNX)
def same_in_onnx(b: OnnxBuilder) -> Value:
    return activated(b, b.op(_SAME_IN_ONNX[b.layer.op_type], *_reals(b)))


def _square(x: Value) -> Value:
    return x * x


@rule("NEG")
def negative(b: OnnxBuilder) -> Value:
    if is_quantized(b.result):
        quantization = quantization_of(b.info(0))
        if any(quantization.zero_points) or quantization != b.result.quantization:
            raise Refusal("it has a zero point or changes the scale, which LiteRT does not heed")
    return b.real(0).op("Neg")


@rule("FLOOR_DIV", "FLOOR_MOD")
def divide_downwards(b: OnnxBuilder) -> Value:
    if any(map(is_quantized, (b.info(0), b.info(1), b.result))):
        raise Refusal("it is quantized, and LiteRT divides the stored values")
    return (_floor_div if b.layer.op_type == "FLOOR_DIV" else _floor_mod)(*_reals(b))


def _floor_mod(x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        return x.op("Mod", y)
    rest = x.op("Mod", y, fmod=1)  # it has the sign of x, and should have that of y
    return (rest.op("Sign") * y).op("Less", 0).op("Where", rest + y, rest)


def _floor_div(x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        wide, divisor = x.cast(np.int64), y.cast(np.int64)  # the difference may not fit the type
        return ((wide - wide.op("Mod", divisor)) / divisor).cast(x.dtype)
    return (x.cast(np.float64) / y.cast(np.float64)).op("Floor").cast(x.dtype)


_formula("ADD_N", lambda *terms: reduce(Value.__add__, terms))
_formula("RSQRT", lambda x: x.op("Sqrt").op("Reciprocal"))
_formula("SQUARE", _square)
_formula("SQUARED_DIFFERENCE", lambda x, y: _square(x - y))


@rule("LOG")
def log(b: OnnxBuilder) -> Value:
    """An integer cannot hold NaN, so LiteRT gives the lowest value."""
    return (b.real(0).op("Max", 0) if is_quantized(b.result) else b.real(0)).op("Log")


@rule(*BOUNDS)
def relu(b: OnnxBuilder) -> Value:
    return clamped(b.real(0), *BOUNDS[b.layer.op_type])


@rule("LEAKY_RELU")
def leaky_relu(b: OnnxBuilder) -> Value:
    return b.real(0).op("LeakyRelu", alpha=float(b.option("alpha")))


@rule("GELU")
def gelu(b: OnnxBuilder) -> Value:
    return b.real(0).op("Gelu", approximate="tanh" if b.option("approximate") else "none")


@rule("MAXIMUM", "MINIMUM")
def extremum(b: OnnxBuilder) -> Value:
    """Like LiteRT, it compares stored values and never rescales them."""
    operands = (x.widened() if x.dtype.itemsize == 2 else x for x in _aligned(map(b.stored, b.places)))
    return b.op(b.layer.op_type[:3].title(), *operands).cast(b.stored(0).dtype)


@rule(*_COMPARISONS)
def compare(b: OnnxBuilder) -> Value:
    scales = [quantization_of(info).scales[0] for info in map(b.info, b.places) if is_quantized(info)]
    is_rounded = scales and max(scales) < 1 and b.stored(0).dtype.itemsize == 1
    operands = _aligned(_in_fixed_point(b, place) for place in b.places) if is_rounded else _reals(b)
    result = b.op(_COMPARISONS[b.layer.op_type], *operands)
    return result.op("Not") if b.layer.op_type == "NOT_EQUAL" else result


def _in_fixed_point(b: OnnxBuilder, place: int) -> Value:
    """From a table, since LiteRT rounds twice, and a boolean cannot be off by a step."""
    value, quantization = b.stored(place), quantization_of(b.info(place))
    fraction, exponent = math.frexp(quantization.scales[0])
    centred = np.arange(256, dtype=np.uint8).view(value.dtype).astype(np.int64) - quantization.zero_points[0]
    once = ((centred << _FRACTION_BITS) * round(fraction * 2**31) + 2**30) >> 31
    twice = np.sign(once) * np.floor(np.abs(once) * 2.0**exponent + 0.5)
    return b.constant(twice.astype(np.int32)).op("Gather", value.cast(np.int32))  # negative ones wrap


@rule("SELECT", "SELECT_V2")
def select(b: OnnxBuilder) -> Value:
    condition, then, otherwise = map(b.stored, range(3))
    if b.layer.op_type == "SELECT" and condition.rank == 1:  # a list of conditions picks whole rows
        condition = condition.unsqueeze(range(1, then.rank))
    return where(*_aligned([condition, then, otherwise]))


def where(condition: Value, then: Value, otherwise: Value) -> Value:
    return condition.op("Where", then.widened(), otherwise.widened()).cast(then.dtype)


@rule("CAST")
def cast(b: OnnxBuilder) -> Value:
    value, dtype = b.stored(0), np.dtype(b.result.dtype)
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return value.cast(dtype)
    # LiteRT saturates, where ONNX leaves the result open.
    limits = np.iinfo(dtype.name)
    value = value.cast(np.float32 if dtype.itemsize < 4 and value.dtype.itemsize <= 4 else np.float64)
    highest = limits.max if float(limits.max) == limits.max else np.nextafter(float(limits.max), 0).item()
    return value.op("Clip", limits.min, highest).cast(dtype)


@rule("QUANTIZE")
def quantize(b: OnnxBuilder) -> Value:
    if not is_quantized(b.result):
        raise Refusal(f"its result is {b.result.dtype}, and only 8-bit arithmetic is lowered")
    return b.real(0)


@rule("DEQUANTIZE")
def dequantize(b: OnnxBuilder) -> Value:
    value, info = b.stored(0), b.info(0)
    if value.dtype.kind == "f":
        return value.cast(np.float32)
    is_weight = value.name in b.constants
    return unpacked(value, info) if is_weight or value.dtype.itemsize > 1 else dequantized(value, info)


@rule("DENSIFY")
def densify(b: OnnxBuilder) -> Value:
    """A sparse constant is made dense as it is read."""
    return b.stored(0)
