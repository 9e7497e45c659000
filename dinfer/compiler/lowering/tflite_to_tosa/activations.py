"""Rectifiers."""

import math

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import clamp_real
from dinfer.compiler.lowering.tflite_to_tosa.quantized import (
    Result,
    centred,
    is_narrow,
    is_unsigned,
    reach_of,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT32, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.integers import rescale
from dinfer.ir.graph import Layer

_BOUNDS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


@formula(*_BOUNDS)
def relu(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    if not x.is_float:
        x = Result.of(builder, layer).requantize(x)
    return clamp_real(x, *_BOUNDS[layer.op_type])


@formula("LEAKY_RELU")
def leaky_relu(builder: TosaBuilder, layer: Layer) -> Value:
    if is_unsigned(builder, layer.inputs[0]):
        raise Refusal("it is uint8, and TOSA has no RESCALE between uint8 and int32")
    x, alpha = builder.read(layer.inputs[0]), layer.attributes.get("alpha", 0.0)
    if x.is_float:
        return arithmetic.leaky_relu(x, alpha)
    result = Result.of(builder, layer)
    scales = [x.scale * slope / result.scale for slope in (1, abs(alpha))]
    if is_narrow(x) and reach_of(x) * max(scales) >= 2**28:
        raise Refusal("its result's scale is so small that TOSA's RESCALE could overflow")
    above, below = (rescale(x, scale, INT32, x.zero_point) for scale in scales)
    chosen = above.apply("MINIMUM" if alpha > 1 else "MAXIMUM", -below if alpha < 0 else below)
    return rescale(chosen, 1, x.dtype, output_zero=result.zero_point)


@formula("PRELU")
def prelu(builder: TosaBuilder, layer: Layer) -> Value:
    x, slope = map(builder.read, layer.inputs)
    if x.is_float:
        return arithmetic.prelu(x, slope)
    result, values = Result.of(builder, layer), centred(x)
    below = result.store(values * centred(slope), x.scale * slope.scale, reach_of(x) * reach_of(slope))
    return arithmetic.select(arithmetic.compare(">=", values, 0), result.requantize(x), below)
