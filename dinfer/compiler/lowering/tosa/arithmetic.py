"""Elementwise operations and reductions that are more than one plain operator."""

import functools
import math
import operator
from collections.abc import Iterable

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tosa.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32, DType
from dinfer.compiler.lowering.tosa.emitter import Operand, Value


def cast(x: Value, dtype: DType) -> Value:
    """From a float to an integer it rounds halves to even and saturates. Between integers it wraps."""
    builder = x.builder
    if dtype == x.dtype:
        return x
    if x.is_constant and dtype.kind == "f":
        return builder.computed(dtype, x.shape, lambda: builder.array(x))
    if x.is_float and dtype == BOOL:
        return compare("!=", x, 0)
    if x.dtype == BOOL and dtype.kind == "f":
        x = cast(x, INT8)
    source, order = builder.untransposed(x)
    return builder.op("CAST", [source], dtype, source.shape).transpose(*order)


def truncate(x: Value) -> Value:
    """Rounds a float toward zero."""
    return select(compare("<", x, 0), x.apply("CEIL"), x.apply("FLOOR"))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return condition.apply("SELECT", if_true, if_false)


def compare(relation: str, x: Value, y: Operand) -> Value:
    """`relation` is as Python writes it. Narrow integers and booleans are compared as int32."""
    if not x.is_float:
        x, y = cast(x, INT32), cast(y, INT32) if isinstance(y, Value) else y
    if relation == "!=":
        return x.apply("EQUAL", y).apply("LOGICAL_NOT")
    op_type = "EQUAL" if relation == "==" else "GREATER_EQUAL" if "=" in relation else "GREATER"
    return x.builder.elementwise(op_type, *((y, x) if "<" in relation else (x, y)))


def clamp(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """The limits are stored values, not real ones. If they cross, the result is `high`."""
    if math.isnan(low) or math.isnan(high):
        raise Refusal("a limit is NaN")
    least, most = (-math.inf, math.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    low, high = (min(max(limit, least), most) for limit in (min(low, high), high))
    if (low, high) == (least, most):
        return x
    if x.dtype == INT32:
        return x.apply("MAXIMUM", low).apply("MINIMUM", high).quantized(x.quantization)
    with np.errstate(over="ignore"):
        low, high = np.array([low, high], x.dtype).tolist()
    return x.apply("CLAMP", min_val=low, max_val=high).quantized(x.quantization)


def leaky_relu(x: Value, alpha: float) -> Value:
    if alpha == 0:  # or infinity would give NaN
        return clamp(x, 0)
    return x.apply("MINIMUM" if alpha > 1 else "MAXIMUM", x * alpha)


def prelu(x: Value, slope: Value) -> Value:
    return select(compare(">=", x, 0), x, x * slope)


def elu(x: Value, alpha: float = 1) -> Value:
    return select(compare(">=", x, 0), x, scaled(x.apply("EXP") - 1, alpha))


def hard_swish(x: Value) -> Value:
    return x * (clamp(x + 3, 0, 6) / 6)


def divide(x: Value, y: Value) -> Value:
    """For floats. Half precision lacks the range for a reciprocal."""
    return cast(widened(x) / widened(y), x.dtype)


def gelu(x: Value, approximate: bool) -> Value:
    if approximate:
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)).apply("TANH"))
    return x * 0.5 * (1 + (x / math.sqrt(2)).apply("ERF"))


def sqrt(x: Value) -> Value:
    return x.apply("RSQRT").apply("RECIPROCAL")


def power(x: Value, y: Value) -> Value:
    """As C's `pow`. TOSA's POW would fail the run on a negative base."""
    exponent = x.builder.array(y).item() if y.is_constant and y.size == 1 and y.rank <= x.rank else None
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if exponent == 0.5:
        return sqrt(x)
    base, times = widened(x), cast(y, FLOAT32)
    size = (times * base.apply("ABS").apply("LOG")).apply("EXP")
    is_whole, is_even = (compare("==", item, item.apply("FLOOR")) for item in (times, times / 2))
    signed = select(compare("<", base, 0), select(is_even, size, select(is_whole, -size, math.nan)), size)
    return cast(
        select(compare("==", times, 0).apply("LOGICAL_OR", compare("==", base, 1)), 1, signed), x.dtype
    )


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def reduce(op_type: str, x: Value, axes: Iterable[int], keep_axes: bool = True) -> Value:
    """`op_type` is one of TOSA's REDUCE_ operators, each of which takes one axis."""
    if x.dtype == FLOAT16 and op_type in ("REDUCE_SUM", "REDUCE_PRODUCT"):  # a sum of ones would stop at 2048
        return cast(reduce(op_type, widened(x), axes, keep_axes), FLOAT16)
    axes = set(map(x.axis, axes))
    result, order = x.builder.untransposed(x)
    for axis in sorted(order[axis] for axis in axes):
        shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
        result = (
            result if shape == result.shape else x.builder.op(op_type, [result], x.dtype, shape, axis=axis)
        )
    result = result.transpose(*order)
    return result if keep_axes else result.reshape(*(n for axis, n in enumerate(x.shape) if axis not in axes))


def mean(x: Value, axes: Iterable[int], keep_axes: bool = True) -> Value:
    """For floats. Half precision is summed in single, where the sum cannot overflow."""
    total = reduce("REDUCE_SUM", widened(x), axes, keep_axes)
    return cast(scaled(total, total.size / x.size), x.dtype)


def widened(x: Value) -> Value:
    if not x.is_float:
        raise Refusal(f"it is lowered for floats, not for {x.dtype}")
    return cast(x, FLOAT32)


def argmax(x: Value, axis: int) -> Value:
    """The first place of the largest value, as int32 and without that axis."""
    axis = x.axis(axis)
    return x.builder.op("ARGMAX", [x], INT32, x.shape[:axis] + x.shape[axis + 1 :], axis=axis)


def softmax(x: Value, axes: Iterable[int]) -> Value:
    axes, wide = tuple(axes), widened(x)
    powers = (wide - reduce("REDUCE_MAX", wide, axes)).apply("EXP")
    return cast(powers / reduce("REDUCE_SUM", powers, axes), x.dtype)


def log_softmax(x: Value, axes: Iterable[int]) -> Value:
    axes, wide = tuple(axes), widened(x)
    shifted = wide - reduce("REDUCE_MAX", wide, axes)
    return cast(shifted - reduce("REDUCE_SUM", shifted.apply("EXP"), axes).apply("LOG"), x.dtype)
