"""Operators that only move data."""

from dinfer.graph import Layer
from dinfer.lowering.tflite_to_tosa.table import rule
from dinfer.lowering.tosa import TosaBuilder, movement


@rule("PAD", "PADV2")
def pad(builder: TosaBuilder, layer: Layer) -> None:
    x = builder.read(layer.inputs[0])
    margins = builder.value_of(layer.inputs[1], "padding").reshape(x.rank, 2)
    if (margins < 0).any():
        raise ValueError("the padding is negative")
    value = builder.read(layer.inputs[2]) if any(layer.inputs[2:]) else None
    builder.write(layer.outputs[0], movement.pad(x, margins.tolist(), value))


@rule("SPLIT")
def split(builder: TosaBuilder, layer: Layer) -> None:
    x, count = builder.read(layer.inputs[1]), len(layer.outputs)
    axis = builder.value_of(layer.inputs[0], "axis").item()
    builder.write_all(layer.outputs, movement.split(x, axis, [x.shape[axis] // count] * count))


@rule("SPLIT_V")
def split_by_sizes(builder: TosaBuilder, layer: Layer) -> None:
    x = builder.read(layer.inputs[0])
    sizes = builder.value_of(layer.inputs[1], "list of sizes").ravel().tolist()
    axis = builder.value_of(layer.inputs[2], "axis").item()
    rest = x.shape[axis] - sum(sizes) - 1
    builder.write_all(layer.outputs, movement.split(x, axis, [rest if n == -1 else n for n in sizes]))
