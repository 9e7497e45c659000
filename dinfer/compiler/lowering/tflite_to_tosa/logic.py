"""Comparisons, logic and selection."""

import math

from dinfer.compiler.lowering.tflite_to_tosa.elementwise import pair
from dinfer.compiler.lowering.tflite_to_tosa.quantized import centred, is_narrow
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT8, INT32, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.integers import rescale
from dinfer.ir.graph import Layer

_RELATIONS = {
    "EQUAL": "==",
    "NOT_EQUAL": "!=",
    "GREATER": ">",
    "GREATER_EQUAL": ">=",
    "LESS": "<",
    "LESS_EQUAL": "<=",
}


@formula(*_RELATIONS)
def compare(builder: TosaBuilder, layer: Layer) -> Value:
    """LiteRT compares real values in 256ths, except that it orders int16 by what is stored."""
    (x, y), relation = pair(builder, layer), _RELATIONS[layer.op_type]
    if is_narrow(x) and (x.quantization or y.quantization) and (x.dtype == INT8 or relation in ("==", "!=")):
        # With a scale of 1 or more LiteRT is no guide. The unit then grows, so that the values fit.
        largest = max(x.scale, y.scale)
        unit = 1 if largest < 1 else 2.0 ** (math.frexp(largest)[1] - 5)
        x, y = (rescale(centred(side) * 256, side.scale / unit, INT32) for side in (x, y))
    return arithmetic.compare(relation, x, y)


@formula("LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR")
def logical(builder: TosaBuilder, layer: Layer) -> Value:
    count = 1 if layer.op_type == "LOGICAL_NOT" else 2
    return builder.elementwise(layer.op_type, *map(builder.read, layer.inputs[:count]))


@formula("SELECT", "SELECT_V2")
def select(builder: TosaBuilder, layer: Layer) -> Value:
    condition, if_true, if_false = map(builder.read, layer.inputs)
    if layer.op_type == "SELECT" and condition.rank == 1:  # it picks whole rows
        condition = condition.reshape(-1, *[1] * (if_true.rank - 1))
    return arithmetic.select(condition, if_true, if_false)
