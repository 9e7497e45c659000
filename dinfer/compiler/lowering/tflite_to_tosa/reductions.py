"""Operators that combine the values along some axes."""

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import axis_of, integers_of
from dinfer.compiler.lowering.tflite_to_tosa.quantized import (
    INT32_REACH,
    Result,
    centred,
    is_narrow,
    reach_of,
)
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import BOOL, INT8, TosaBuilder, Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import cast, reduce
from dinfer.ir.graph import Layer

_OF_BOOLEANS = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}


def _operands(builder: TosaBuilder, layer: Layer) -> tuple[Value, list[int], bool]:
    x, axes = builder.read(layer.inputs[0]), integers_of(builder, layer.inputs[1], "list of axes")
    return x, axes if x.rank else [], bool(layer.attributes.get("keep_dims"))


@formula("MEAN", "SUM")
def total(builder: TosaBuilder, layer: Layer) -> Value:
    (x, axes, keep_axes), is_mean = _operands(builder, layer), layer.op_type == "MEAN"
    if x.is_float and is_mean:
        return arithmetic.mean(x, axes, keep_axes)
    sums = reduce("REDUCE_SUM", centred(x) if is_narrow(x) else x, axes, keep_axes).quantized(None)
    count = x.size // sums.size
    if not is_narrow(x):
        return sums.apply("INTDIV", count) if is_mean else sums
    if count * reach_of(x) > INT32_REACH:
        raise Refusal(f"the sum of {count} values of {x.dtype} could overflow 32 bits")
    return Result.of(builder, layer).store(sums, x.scale / count if is_mean else x.scale, count * reach_of(x))


@formula("REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
def plain(builder: TosaBuilder, layer: Layer) -> Value:
    x, axes, keep_axes = _operands(builder, layer)
    if is_narrow(x) and (
        layer.op_type == "REDUCE_PROD" or x.quantization != Result.of(builder, layer).quantization
    ):
        raise Refusal(f"it is a product of {x.dtype} or changes the scale, which TOSA's reductions cannot")
    op_type = "REDUCE_PRODUCT" if layer.op_type == "REDUCE_PROD" else layer.op_type
    return reduce(_OF_BOOLEANS.get(op_type, op_type) if x.dtype == BOOL else op_type, x, axes, keep_axes)


@formula("ARG_MAX", "ARG_MIN")
def place_of_extreme(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    x = cast(x, INT8) if x.dtype == BOOL else x
    if layer.op_type == "ARG_MIN":  # negation would make the lowest two integers equal
        x = -x if x.is_float else x.apply("BITWISE_NOT")
    return arithmetic.argmax(x, axis_of(builder, layer.inputs[1]))
