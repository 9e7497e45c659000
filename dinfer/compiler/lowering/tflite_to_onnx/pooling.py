"""Pooling."""

from dinfer.compiler.lowering.tflite_to_onnx import windows
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.convolution import finished
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import dequantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule


@rule("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(b: OnnxBuilder) -> Value:
    """LiteRT pools stored values and never rescales them, so they are read with the result's scale."""
    data = dequantized(windows.image(b, 0), b.result)
    return finished(b, _pooled(b, "MaxPool" if b.layer.op_type == "MAX_POOL_2D" else "AveragePool", data))


@rule("L2_POOL_2D")
def l2_pool(b: OnnxBuilder) -> Value:
    data = dequantized(windows.image(b, 0), b.info(0))
    return finished(b, _pooled(b, "AveragePool", data * data).op("Sqrt"))


def _pooled(b: OnnxBuilder, op_type: str, data: Value) -> Value:
    kernel = b.option("filter_height"), b.option("filter_width")
    window = windows.sliding(b, data, kernel)
    if op_type == "AveragePool" and kernel == data.dims[2:] and not any(window.get("pads", ())):
        return data.op("GlobalAveragePool")
    return data.op(op_type, **window)
