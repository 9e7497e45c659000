"""Functions of one operand: a formula for floats, and a table for quantized values."""

import math
from collections.abc import Callable

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.quantized import (
    Result,
    centred,
    is_narrow,
    is_unsigned,
    reach_of,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tflite_to_tosa.tables import Function, tabulated
from dinfer.compiler.lowering.tosa import INT16, INT32, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import cast
from dinfer.ir.graph import Array, Layer

_TOO_BENT_FOR_16_BITS = ("ELU", "HARD_SWISH", "SQRT")
"""Interpolation would be many steps off near a corner or at zero."""
_FUNCTIONS: dict[str, tuple[Callable[[Value], Value], Function]] = {
    "ELU": (arithmetic.elu, lambda x: np.where(x < 0, np.expm1(x), x)),
    "EXP": (lambda x: x.apply("EXP"), np.exp),
    "HARD_SWISH": (arithmetic.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "SQRT": (arithmetic.sqrt, lambda x: np.sqrt(x.clip(0))),
}


@formula(*_FUNCTIONS)
def function(builder: TosaBuilder, layer: Layer) -> Value:
    x, (of_floats, of_reals) = builder.read(layer.inputs[0]), _FUNCTIONS[layer.op_type]
    if x.dtype == INT16 and layer.op_type in _TOO_BENT_FOR_16_BITS:
        raise Refusal("it is int16, and no table of TOSA's size comes within a step of it")
    return of_floats(x) if x.is_float else tabulated(x, Result.of(builder, layer), of_reals)


@formula("LOG", "RSQRT")
def of_positive_numbers(builder: TosaBuilder, layer: Layer) -> Value:
    """A quantized result has no infinity or NaN. At zero and below, it is at that end of its range."""
    x, result = builder.read(layer.inputs[0]), Result.of(builder, layer)
    if not is_narrow(x) or x.dtype != result.dtype:
        return x.apply(layer.op_type)
    limits = np.iinfo(x.dtype)
    low, high = ((limit - result.zero_point) * result.scale for limit in (limits.min, limits.max))
    if layer.op_type == "LOG":
        return tabulated(x, result, lambda real: np.where(real > 0, np.log(real), low))
    return tabulated(x, result, lambda real: np.where(real > 0, 1 / np.sqrt(real), high))


@formula("GELU")
def gelu(builder: TosaBuilder, layer: Layer) -> Value:
    x, approximate = builder.read(layer.inputs[0]), bool(layer.attributes.get("approximate"))
    if x.is_float:
        return arithmetic.gelu(x, approximate)
    return tabulated(x, Result.of(builder, layer), _gelu_by_tanh if approximate else _gelu_by_erf)


def _gelu_by_tanh(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))))


def _gelu_by_erf(x: Array) -> Array:
    return np.asarray(x / 2 * np.vectorize(math.erfc, [np.float32])(-x / math.sqrt(2)))


@formula("CEIL", "COS", "FLOOR", "SIN")
def of_floats_only(builder: TosaBuilder, layer: Layer) -> Value:
    return builder.read(layer.inputs[0]).apply(layer.op_type)


@formula("SQUARE")
def square(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    return x * x


@formula("ABS")
def absolute(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    if not is_narrow(x):
        return x.apply("ABS")
    if x.dtype == INT16 and x.quantization is None:
        return cast(centred(x).apply("ABS"), INT16)
    return Result.of(builder, layer).store(centred(x).apply("ABS"), x.scale, reach_of(x))


@formula("NEG")
def negative(builder: TosaBuilder, layer: Layer) -> Value:
    """LiteRT negates stored values, and the lowest wraps round. TOSA's NEGATE would saturate it."""
    x = builder.read(layer.inputs[0])
    if not is_narrow(x):
        return -x
    is_rescaled = x.quantization != Result.of(builder, layer).quantization
    if x.zero_point or is_rescaled or is_unsigned(builder, layer.inputs[0]):
        raise Refusal("it is unsigned, has a zero point or changes the scale, which LiteRT does not heed")
    return cast(-cast(x, INT32), x.dtype)
