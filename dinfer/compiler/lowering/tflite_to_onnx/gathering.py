"""Layers that read or write a tensor at given indices."""

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.elementwise import where
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.layout import shape_of
from dinfer.compiler.lowering.tflite_to_onnx.quantization import quantization_of, unpacked
from dinfer.compiler.lowering.tflite_to_onnx.table import rule


def _checked_indices(b: OnnxBuilder, place: int) -> Value:
    """LiteRT refuses a negative index, which ONNX counts from the end. So it is put out of all bounds."""
    indices = b.indices(place)
    if indices.array is not None and indices.array.min(initial=0) >= 0:
        return indices
    return indices.op("Less", 0).op("Where", np.array(np.iinfo(np.int32).max, np.int64), indices)


@rule("GATHER")
def gather(b: OnnxBuilder) -> Value:
    data, indices, batch_rank = b.stored(0), _checked_indices(b, 1), b.option("batch_dims")
    batch_rank += indices.rank if batch_rank < 0 else 0
    if not batch_rank:
        return data.op("Gather", indices, axis=b.option("axis"))
    if data.axis(b.option("axis")) != batch_rank:
        raise Refusal("its axis is not the first after its batch axes")
    return data.op("GatherND", indices.unsqueeze([-1]), batch_dims=batch_rank)


@rule("GATHER_ND")
def gather_nd(b: OnnxBuilder) -> Value:
    return b.stored(0).op("GatherND", _checked_indices(b, 1))


@rule("EMBEDDING_LOOKUP")
def embedding_lookup(b: OnnxBuilder) -> Value:
    """A quantized table stays so. Only the rows that are taken become floats."""
    table, indices = b.stored(1), _checked_indices(b, 0)
    rows = table.op("Gather", indices)
    if rows.dtype == b.result.dtype:
        return rows
    quantization = quantization_of(b.info(1))
    if table.dtype != np.int8 or any(quantization.zero_points) or quantization.axis:
        raise Refusal("its table is not symmetric int8, with one scale or one for each row")
    if quantization.axis is None:
        return unpacked(rows, b.info(1))
    scales = b.constant(np.array(quantization.scales, np.float32)).op("Gather", indices)
    return rows.cast(np.float32) * scales.unsqueeze(range(1, rows.rank))


@rule("SCATTER_ND")
def scatter_nd(b: OnnxBuilder) -> Value:
    zeros = b.constant(np.zeros((), b.stored(1).dtype)).op("Expand", b.indices(2))
    return zeros.op("ScatterND", _checked_indices(b, 0), b.stored(1), reduction="add")


@rule("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: OnnxBuilder) -> Value:
    """The operator moves a window that sticks out back inside."""
    data, update = b.stored(0), b.stored(1)
    room = shape_of(data) - shape_of(update)
    before = b.indices(2).op("Max", 0).op("Min", room)
    pads = b.op("Concat", before, room - before, axis=0)
    inside = b.constant(np.array(True)).op("Expand", shape_of(update)).op("Pad", pads)
    return where(inside, update.op("Pad", pads), data).reshape(shape_of(data))


@rule("ONE_HOT")
def one_hot(b: OnnxBuilder) -> Value:
    """ONNX's OneHot would count a negative index from the end."""
    indices = b.indices(0)
    axis = range(indices.rank + 1)[b.option("axis")]
    classes = b.op("Range", 0, b.indices(1).reshape([]), 1).unsqueeze(range(1, indices.rank + 1 - axis))
    return where(
        indices.unsqueeze([axis]).op("Equal", classes), b.stored(2).reshape([]), b.stored(3).reshape([])
    )


@rule("WHERE")
def coordinates(b: OnnxBuilder) -> Value:
    if not b.stored(0).rank:
        raise Refusal("its operand is a scalar")
    return b.stored(0).op("NonZero").transpose((1, 0))


@rule("TOPK_V2")
def top_k(b: OnnxBuilder) -> list[Value]:
    data = b.stored(0)
    values, indices = b.ops("TopK", 2, data.widened(), b.stored(1).entries())
    return [values.cast(data.dtype), indices.cast(b.source.tensors[b.layer.outputs[1]].dtype)]
