"""Arithmetic on several operands, which broadcast."""

import functools
import operator

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import activated
from dinfer.compiler.lowering.tflite_to_tosa.quantized import (
    Result,
    centred,
    is_narrow,
    reach_of,
    symmetric_if_wide,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT8, INT32, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import cast, compare, select
from dinfer.compiler.lowering.tosa.integers import rescale
from dinfer.ir.graph import Layer


def pair(builder: TosaBuilder, layer: Layer) -> tuple[Value, Value]:
    x, y = map(builder.read, layer.inputs)
    first, second = (builder.source.tensors[name].dtype for name in layer.inputs)
    if first != second:
        raise Refusal(f"its operands are {first} and {second}, not of one type")
    return x, y


@formula("ADD", "SUB")
def add_or_subtract(builder: TosaBuilder, layer: Layer) -> Value:
    x, y = pair(builder, layer)
    if not is_narrow(x):
        return activated(layer, x.apply(layer.op_type, y))
    left, right, step = _on_common_scale(x, y, headroom=20 if x.dtype == INT8 else 15)
    return activated(layer, Result.of(builder, layer).store(left.apply(layer.op_type, right), step, 2**30))


def _on_common_scale(x: Value, y: Value, headroom: int) -> tuple[Value, Value, float]:
    """Both as int32, and their step. Shifting before the rescaling makes it round just as LiteRT's does."""
    common = 2 * max(x.scale, y.scale)

    def aligned(term: Value) -> Value:
        if term.scale == common / 2:  # nothing is rounded
            return rescale(term, 2 ** (headroom - 1), INT32, symmetric_if_wide(term).zero_point)
        return rescale(centred(term) * 2**headroom, term.scale / common, INT32)

    return aligned(x), aligned(y), common / 2**headroom


@formula("ADD_N")
def add_many(builder: TosaBuilder, layer: Layer) -> Value:
    return functools.reduce(operator.add, map(builder.read, layer.inputs))


@formula("MUL")
def multiply(builder: TosaBuilder, layer: Layer) -> Value:
    x, y = pair(builder, layer)
    if not is_narrow(x):
        return activated(layer, x * y)
    result, reach = Result.of(builder, layer), reach_of(x) * reach_of(y)
    return activated(layer, result.store(centred(x) * centred(y), x.scale * y.scale, reach))


@formula("DIV")
def divide(builder: TosaBuilder, layer: Layer) -> Value:
    """An integer divisor of zero fails the run."""
    x, y = pair(builder, layer)
    if not is_narrow(x):
        return activated(layer, arithmetic.divide(x, y) if x.is_float else x.apply("INTDIV", y))
    result, unit = Result.of(builder, layer), 2 ** (22 if x.dtype == INT8 else 15)
    step = x.scale / y.scale / unit
    if step > result.scale:
        raise Refusal("its result's scale is finer than a quotient of 32 bits")
    return activated(layer, result.store((centred(x) * unit).apply("INTDIV", centred(y)), step, 2**30))


@formula("FLOOR_DIV", "FLOOR_MOD")
def divide_downwards(builder: TosaBuilder, layer: Layer) -> Value:
    x, y = pair(builder, layer)
    if x.is_float:
        raise Refusal("TOSA divides floats by a reciprocal, so a whole quotient could be rounded down")
    quotient = x.apply("INTDIV", y)
    rest = x - quotient * y
    was_rounded_up = compare("!=", rest, 0).apply(
        "LOGICAL_AND", compare("<", rest.apply("BITWISE_XOR", y), 0)
    )
    if layer.op_type == "FLOOR_DIV":
        return quotient - cast(was_rounded_up, INT32)
    return rest + select(was_rounded_up, y, 0)


@formula("SQUARED_DIFFERENCE")
def squared_difference(builder: TosaBuilder, layer: Layer) -> Value:
    x, y = pair(builder, layer)
    if x.dtype != INT8:
        difference = x - y
        return difference * difference
    left, right, step = _on_common_scale(x, y, headroom=7)
    difference = left - right
    return Result.of(builder, layer).store(difference * difference, step**2, 2**30)


@formula("MAXIMUM", "MINIMUM")
def maximum_or_minimum(builder: TosaBuilder, layer: Layer) -> Value:
    """LiteRT compares stored values and never rescales them."""
    x, y = pair(builder, layer)
    if not is_narrow(x):
        return x.apply(layer.op_type, y)
    return cast(cast(x, INT32).apply(layer.op_type, cast(y, INT32)), x.dtype)


@formula("POW")
def power(builder: TosaBuilder, layer: Layer) -> Value:
    return arithmetic.power(*pair(builder, layer))
