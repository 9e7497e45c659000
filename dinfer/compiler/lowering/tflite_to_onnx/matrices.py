"""Matrix products."""

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import dequantized, is_quantized, quantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule
from dinfer.compiler.lowering.tflite_to_onnx.weighted import activated, bias, weights


@rule("FULLY_CONNECTED")
def fully_connected(b: OnnxBuilder) -> Value:
    if b.option("weights_format"):
        raise Refusal("its weights are shuffled")
    data, matrix = b.stored(0), weights(b, 1)
    depth = matrix.size(1)
    rows = data if data.shape and data.shape[1:] == (depth,) else data.reshape([-1, depth])
    result = activated(b, dequantized(rows, b.info(0)).op("Gemm", matrix, bias(b, 2), transB=1))
    if not b.option("keep_num_dims") or data.rank == 2:
        return result
    result = quantized(result, b.result) if is_quantized(b.result) else result
    outer = data.dims[:-1]
    if outer.count(None) == 1 and 0 not in outer:
        return result.reshape([*(-1 if size is None else size for size in outer), matrix.size(0)])
    return result.reshape([*map(data.size, range(len(outer))), matrix.size(0)])


@rule("BATCH_MATMUL")
def batch_matmul(b: OnnxBuilder) -> Value:
    left, right = _order(b.stored(0), b.option("adj_x")), _order(b.stored(1), b.option("adj_y"))
    return dequantized(b.stored(0).transpose(left), b.info(0)).op("MatMul", weights(b, 1, right))


def _order(matrices: Value, is_flipped: bool) -> list[int]:
    *batch, rows, columns = range(matrices.rank)
    return [*batch, columns, rows] if is_flipped else [*batch, rows, columns]
