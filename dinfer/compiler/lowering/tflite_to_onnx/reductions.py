"""Layers that combine or normalize the elements along some axes."""

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx import windows
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import is_quantized, quantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule

_ARITHMETIC = {"MEAN": "ReduceMean", "REDUCE_PROD": "ReduceProd", "SUM": "ReduceSum"}
_CHOICES = {
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
}
_SMALLEST_NORM = 1e-6


@rule(*_ARITHMETIC, *_CHOICES)
def reduce(b: OnnxBuilder) -> Value:
    """The axes are dropped by a layer of their own, so that transposes can move past the reduction."""
    op_type = b.layer.op_type
    if op_type == "REDUCE_PROD" and is_quantized(b.result):
        raise Refusal("LiteRT rounds a quantized product after each factor, which ONNX cannot express")
    data = b.real(0) if op_type in _ARITHMETIC else b.stored(0)
    axes = sorted({data.axis(axis) for axis in b.integers(1, "list of axes") if data.rank})
    if not axes:
        return data
    result = data.op((_ARITHMETIC | _CHOICES)[op_type], axes)
    if op_type in _ARITHMETIC and is_quantized(b.result):
        result = quantized(result, b.result)
    return result if b.option("keep_dims") else result.squeeze(axes)


@rule("ARG_MAX", "ARG_MIN")
def index_of_extreme(b: OnnxBuilder) -> Value:
    data, (axis,) = b.stored(0), b.integers(1, "axis")
    data = data.cast(np.uint8) if data.dtype.kind == "b" else data
    op_type = b.layer.op_type.title().replace("_", "")
    return data.op(op_type, axis=axis).cast(b.result.dtype).squeeze([axis])


@rule("CUMSUM")
def cumulative_sum(b: OnnxBuilder) -> Value:
    options = {name: int(b.option(name)) for name in ("exclusive", "reverse")}
    return b.real(0).op("CumSum", b.stored(1).reshape([]), **options)


@rule("SOFTMAX")
def softmax(b: OnnxBuilder) -> Value:
    beta = b.option("beta")
    return (b.real(0) if beta == 1 else b.real(0) * beta).op("Softmax")


@rule("LOG_SOFTMAX")
def log_softmax(b: OnnxBuilder) -> Value:
    return b.real(0).op("LogSoftmax")


@rule("L2_NORMALIZATION")
def l2_normalization(b: OnnxBuilder) -> Value:
    if b.option("fused_activation_function"):
        raise Refusal("it has a fused activation, which LiteRT does not apply either")
    data = b.real(0)
    return data / data.op("ReduceL2", [-1]).op("Max", _SMALLEST_NORM)


@rule("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(b: OnnxBuilder) -> Value:
    """ONNX's alpha is for the mean of the squares, and TFLite's for their sum."""
    size = 2 * b.option("radius") + 1
    options = {name: float(b.option(name)) for name in ("alpha", "beta", "bias")}
    options["alpha"] *= size
    return windows.image(b, 0).op("LRN", size=size, **options).channels_last()
