"""Conversions between ways of storing numbers."""

from dinfer.graph import Layer
from dinfer.lowering.tflite_to_tosa.table import rule
from dinfer.lowering.tosa import FLOAT32, TosaBuilder, integers
from dinfer.lowering.tosa.arithmetic import cast


@rule("QUANTIZE")
def quantize(builder: TosaBuilder, layer: Layer) -> None:
    x = builder.read(layer.inputs[0])
    convert = integers.quantize if x.is_float else integers.requantize
    builder.write(layer.outputs[0], convert(x, *builder.held_as(layer.outputs[0])))


@rule("DEQUANTIZE")
def dequantize(builder: TosaBuilder, layer: Layer) -> None:
    x = builder.read(layer.inputs[0])
    builder.write(layer.outputs[0], cast(x, FLOAT32) if x.is_float else integers.dequantize(x))
