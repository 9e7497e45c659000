"""Operators that rearrange, join or repeat tensors."""

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import axis_of, integers_of
from dinfer.compiler.lowering.tflite_to_tosa.quantized import Result, is_narrow
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import INT32, TosaBuilder, Value, movement
from dinfer.ir.graph import Layer


@formula("SHAPE")
def shape(builder: TosaBuilder, layer: Layer) -> Value:
    return builder.constant(builder.read(layer.inputs[0]).shape, INT32)


@formula("RESHAPE")
def reshape(builder: TosaBuilder, layer: Layer) -> Value:
    """The second operand counts only if it looks like a shape. Old converters wrote a scalar's as [0]."""
    sizes = tuple(layer.attributes.get("new_shape", ()))
    sizes = () if sizes == (0,) else sizes
    if any(layer.inputs[1:]) and builder.source.tensors[layer.inputs[1]].dtype == INT32:
        stated = builder.value_of(layer.inputs[1], "shape")
        sizes = tuple(stated.tolist()) if stated.ndim == 1 else sizes
    return builder.read(layer.inputs[0]).reshape(*sizes)


@formula("SQUEEZE")
def squeeze(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    axes = {x.axis(axis) for axis in layer.attributes.get("squeeze_dims") or ()}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size > 1)))


@formula("EXPAND_DIMS")
def expand_dims(builder: TosaBuilder, layer: Layer) -> Value:
    return _with_new_axis(builder.read(layer.inputs[0]), axis_of(builder, layer.inputs[1]))


@formula("TRANSPOSE")
def transpose(builder: TosaBuilder, layer: Layer) -> Value:
    return builder.read(layer.inputs[0]).transpose(*integers_of(builder, layer.inputs[1], "order of axes"))


@formula("REVERSE_V2")
def reverse(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    for axis in integers_of(builder, layer.inputs[1], "list of axes"):
        x = movement.reverse(x, axis)
    return x


@formula("CONCATENATION", "PACK")
def join(builder: TosaBuilder, layer: Layer) -> Value:
    if layer.attributes.get("fused_activation_function"):
        raise Refusal("it has a fused activation")
    axis, result = layer.attributes.get("axis", 0), Result.of(builder, layer)
    parts = [
        result.requantize(part) if is_narrow(part) and part.quantization != result.quantization else part
        for part in map(builder.read, layer.inputs)
    ]
    return movement.concat(
        [_with_new_axis(p, axis) for p in parts] if layer.op_type == "PACK" else parts, axis
    )


@formula("TILE")
def tile(builder: TosaBuilder, layer: Layer) -> Value:
    return movement.tile(
        builder.read(layer.inputs[0]), integers_of(builder, layer.inputs[1], "list of repeats")
    )


@formula("BROADCAST_TO", "FILL")
def broadcast(builder: TosaBuilder, layer: Layer) -> Value:
    data, sizes = layer.inputs if layer.op_type == "BROADCAST_TO" else reversed(layer.inputs)
    x, wanted = builder.read(data), tuple(integers_of(builder, sizes, "shape"))
    spread = movement.broadcast(x, wanted)
    if spread.shape != wanted:
        raise ValueError(f"{list(x.shape)} cannot be broadcast to {list(wanted)}")
    return spread


def _with_new_axis(x: Value, axis: int) -> Value:
    place = range(x.rank + 1)[axis]
    return x.reshape(*x.shape[:place], 1, *x.shape[place:])
