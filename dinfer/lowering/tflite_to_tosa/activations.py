"""Activations."""

import numpy as np

from dinfer.graph import Layer
from dinfer.lowering import Refusal
from dinfer.lowering.tflite_to_tosa.table import rule
from dinfer.lowering.tosa import INT32, TosaBuilder, arithmetic
from dinfer.lowering.tosa.integers import rescale
from dinfer.lowering.tosa.value import scale_and_zero


@rule("LEAKY_RELU")
def leaky_relu(builder: TosaBuilder, layer: Layer) -> None:
    if builder.source.tensors[layer.inputs[0]].dtype == np.uint8:
        raise Refusal("it is uint8, and TOSA has no RESCALE between uint8 and int32")
    x, alpha = builder.read(layer.inputs[0]), layer.attributes.get("alpha", 0.0)
    if x.is_float:
        builder.write(layer.outputs[0], arithmetic.leaky_relu(x, alpha))
        return
    scale, zero = scale_and_zero(builder.held_as(layer.outputs[0])[1])
    above = rescale(x, x.scale / scale, INT32, x.zero_point)
    below = rescale(x, x.scale * abs(alpha) / scale, INT32, x.zero_point)
    result = above.apply("MINIMUM" if alpha > 1 else "MAXIMUM", -below if alpha < 0 else below)
    builder.write(layer.outputs[0], rescale(result, 1, x.dtype, output_zero=zero))
