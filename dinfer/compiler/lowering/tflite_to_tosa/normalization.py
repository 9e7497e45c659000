"""SOFTMAX, LOG_SOFTMAX and L2_NORMALIZATION, along the last axis. Quantized forms use integers only."""

import math

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.quantized import (
    Result,
    centred,
    is_narrow,
    reach_of,
    saturating_rescale,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tflite_to_tosa.tables import (
    SEGMENTS,
    Function,
    interpolated,
    segment_ends,
    shifted_right,
)
from dinfer.compiler.lowering.tosa import INT8, INT16, INT32, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import cast, clamp, reduce
from dinfer.compiler.lowering.tosa.integers import rescale
from dinfer.compiler.lowering.tosa.movement import gather
from dinfer.ir.graph import Array, Layer

_ONE = 2**30
_SUM_BITS = 19
"""The fraction bits of LiteRT's sum of 8-bit exponentials. They show in the answers for long rows."""
_WIDEST_GAP = 10
"""Where LiteRT's table of 16-bit exponentials ends."""
_LONGEST_ROW = 2**20 - 1


@formula("SOFTMAX")
def softmax(builder: TosaBuilder, layer: Layer) -> Value:
    x, beta = builder.read(layer.inputs[0]), layer.attributes.get("beta", 0.0)
    if not 0 <= beta < math.inf:
        raise Refusal(f"its beta is {beta}, not a positive number")
    if x.is_float:
        powers = arithmetic.scaled(x - reduce("REDUCE_MAX", x, [-1]), beta).apply("EXP")
        return powers / reduce("REDUCE_SUM", powers, [-1])
    result = Result.of(builder, layer)
    if not is_narrow(x) or result.dtype not in (x.dtype, INT16):
        raise Refusal(f"it is from {x.dtype} to {result.dtype}, which no rule lowers")
    if x.dtype == INT16:
        _require_steps(result, 2**-15, 0)
        return _softmax_of_words(x, beta)
    bits = 8 * result.dtype.itemsize
    _require_steps(result, 2**-bits, -(2 ** (bits - 1)))
    powers, total = _exponentials(_distances(x), x.scale * beta)
    mantissa, doublings = _normalized(total)
    shares = powers.apply("MUL", _reciprocal(mantissa), shift=31)  # below a quarter after the longest shift
    steps = shifted_right(shares, (59 - _SUM_BITS - bits - doublings).apply("MINIMUM", 31))
    return rescale(steps, 1, result.dtype, output_zero=result.zero_point)


def _softmax_of_words(x: Value, beta: float) -> Value:
    gaps = saturating_rescale(-_distances(x), x.scale * beta * 65535 / _WIDEST_GAP, INT32, reach=2**16)
    exponentials = segment_ends(lambda gap: 2**15 * np.exp(gap), np.float64(-_WIDEST_GAP), np.float64(0))
    powers = interpolated(cast((gaps + 32767).apply("MAXIMUM", -32768), INT16), exponentials)
    mantissa, doublings = _normalized(_row_sums(powers, 2**15))
    inverses = segment_ends(lambda value: 2**15 / value, np.float64(1), np.float64(2))
    inverse = interpolated(_place_in_octave(mantissa), inverses)
    return rescale(shifted_right(powers * inverse, 30 - doublings), 1, INT16)


@formula("LOG_SOFTMAX")
def log_softmax(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    if x.dtype != INT8:
        return arithmetic.log_softmax(x, [-1])
    _require_steps(result := Result.of(builder, layer), 1 / 16, 127)
    distances, unit = _distances(x), 2**14
    mantissa, doublings = _normalized(_exponentials(distances, x.scale)[1])
    whole_part = (30 - _SUM_BITS - doublings) * round(unit * math.log(2))
    logarithm = whole_part + interpolated(
        _place_in_octave(mantissa), _sampled(lambda m: unit * np.log(m), 1, 2)
    )
    gaps = _look_up(unit * _gaps(x.scale), distances)
    return result.store(-(gaps + logarithm), 1 / unit, 2**22)


@formula("L2_NORMALIZATION")
def l2_normalization(builder: TosaBuilder, layer: Layer) -> Value:
    if layer.attributes.get("fused_activation_function"):
        raise Refusal("it has a fused activation")
    x = builder.read(layer.inputs[0])
    if x.dtype != INT8:
        return x * clamp(reduce("REDUCE_SUM", x * x, [-1]), 1e-12).apply("RSQRT")
    _require_steps(Result.of(builder, layer), 1 / 128, 0)
    if x.shape[-1] * reach_of(x) ** 2 >= 2**31:
        raise Refusal(f"the sum of {x.shape[-1]} squares could overflow 32 bits")
    values = centred(x)
    total = reduce("REDUCE_SUM", values * values, [-1]).apply("MAXIMUM", 1)
    # An even number of doublings brings the total between 2**29 and 2**31, and half as many its root.
    pairs = (total.apply("CLZ") - 1).apply("LOGICAL_RIGHT_SHIFT", 1)
    place = total.apply("LOGICAL_LEFT_SHIFT", pairs + pairs).apply("LOGICAL_RIGHT_SHIFT", 15) - 2**15
    inverse = interpolated(cast(place, INT16), _sampled(lambda t: 2**29 / np.sqrt(t.clip(2**29)), 0, 2**31))
    return rescale(shifted_right(values * inverse, 29 - 7 - pairs), 1, INT8)


def _require_steps(result: Result, scale: float, zero_point: int) -> None:
    if abs(result.scale / scale - 1) > 1e-3 or result.zero_point != zero_point:
        raise Refusal(f"its result is not quantized as LiteRT requires, in steps of 1/{1 / scale:.0f}")


def _distances(x: Value) -> Value:
    """How many steps each value lies below its row's largest."""
    return cast(reduce("REDUCE_MAX", x, [-1]), INT32) - cast(x, INT32)


def _gaps(scale: float) -> Array:
    """The real size of each 8-bit distance. Those that LiteRT's fixed point cannot hold count as vast."""
    distances = np.arange(256)
    furthest = math.floor(31 / 2 ** math.frexp(scale)[1])
    return np.where(distances <= furthest, distances * scale, 64)


def _exponentials(distances: Value, scale: float) -> tuple[Value, Value]:
    """With 30 fraction bits, and each row's sum of them with `_SUM_BITS`."""
    powers = _look_up(_ONE * np.exp(-_gaps(scale)), distances)
    return powers, _row_sums(shifted_right(powers, 30 - _SUM_BITS), 2**_SUM_BITS)


def _look_up(entries: Array, places: Value) -> Value:
    """A TABLE would hold only 16 bits."""
    return gather(places.builder.constant(np.rint(entries), INT32), places, 0)


def _sampled(function: Function, first: float, last: float) -> Array:
    return np.rint(function(np.linspace(first, last, SEGMENTS + 1)))


def _row_sums(terms: Value, largest: int) -> Value:
    """Of terms between 0 and `largest`. An overflow would fail the run, so sums level off above 2**30."""
    length = terms.shape[-1]
    if length * largest < 2**31:
        return reduce("REDUCE_SUM", terms, [-1])
    if length > _LONGEST_ROW:
        raise Refusal(f"it sums {length} values, and at most {_LONGEST_ROW} are sure to fit in 32 bits")
    high = reduce("REDUCE_SUM", terms.apply("LOGICAL_RIGHT_SHIFT", 10), [-1])
    return high.apply("MINIMUM", 2**20) * 2**10 + reduce("REDUCE_SUM", terms.apply("BITWISE_AND", 1023), [-1])


def _normalized(total: Value) -> tuple[Value, Value]:
    """Doubled until it is at least 2**30, and how often that is."""
    doublings = total.apply("CLZ") - 1
    return total.apply("LOGICAL_LEFT_SHIFT", doublings), doublings


def _place_in_octave(mantissa: Value) -> Value:
    """Spreads the range from 2**30 to 2**31 over that of int16."""
    return rescale(shifted_right(mantissa, 14) - 3 * 2**15, 1, INT16)


def _reciprocal(mantissa: Value) -> Value:
    """Both have 30 fraction bits. Division gives 14 of them, and a step of Newton's method the rest."""
    guess = mantissa.builder.elementwise("INTDIV", _ONE, shifted_right(mantissa, 15)) * 2**15
    return guess + guess.apply("MUL", _ONE - mantissa.apply("MUL", guess, shift=30), shift=30)
