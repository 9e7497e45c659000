"""Pooling. LiteRT pools stored values and never rescales them, even where the result has another scale."""

from dinfer.compiler.lowering.tflite_to_tosa.options import activated, window_of
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tosa import TosaBuilder, Value, windows
from dinfer.ir.graph import Layer


@formula("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(builder: TosaBuilder, layer: Layer) -> Value:
    x = builder.read(layer.inputs[0])
    window = window_of(layer, x, (layer.attributes["filter_height"], layer.attributes["filter_width"]))
    pooled = (windows.max_pool if layer.op_type == "MAX_POOL_2D" else windows.average_pool)(x, window)
    return activated(layer, pooled.quantized(builder.held_as(layer.outputs[0])[1]))
