"""Layers that give the same elements another shape or order, or that make a tensor from a few numbers."""

import math

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx import windows
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.quantization import is_quantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule


@rule("SHAPE")
def shape(b: OnnxBuilder) -> Value:
    return shape_of(b.stored(0)).cast(b.result.dtype)


def shape_of(value: Value) -> Value:
    is_known = value.shape is not None and None not in value.shape
    return value.emitter.operand(value.sizes()) if is_known else value.op("Shape")


@rule("RANK")
def rank(b: OnnxBuilder) -> Value:
    return b.constant(np.array(b.stored(0).rank, np.int32))


@rule("RESHAPE")
def reshape(b: OnnxBuilder) -> Value:
    """The operand counts only if it looks like a shape."""
    if b.has(1) and b.stored(1).dtype == np.int32 and b.stored(1).rank == 1:
        return b.stored(0).reshape(b.indices(1))
    stated = b.option("new_shape", ())
    return b.stored(0).reshape(() if stated == (0,) else stated)  # how old converters wrote a scalar's


@rule("SQUEEZE")
def squeeze(b: OnnxBuilder) -> Value:
    data, axes = b.stored(0), b.option("squeeze_dims", ())
    if not axes and None in data.dims:
        raise Refusal("it names no axes, so its result's rank depends on a free size")
    ones = [axis for axis, size in enumerate(data.dims) if size == 1]
    return data.squeeze(sorted(set(map(data.axis, axes))) or ones)


@rule("EXPAND_DIMS")
def expand_dims(b: OnnxBuilder) -> Value:
    return b.stored(0).unsqueeze(b.integers(1, "axis"))


@rule("TRANSPOSE")
def transpose(b: OnnxBuilder) -> Value:
    return b.stored(0).transpose(list(map(b.stored(0).axis, b.integers(1, "permutation"))))


@rule("CONCATENATION")
def concatenation(b: OnnxBuilder) -> Value:
    if b.option("fused_activation_function"):
        raise Refusal("it has a fused activation, which LiteRT does not apply either")
    alike = all(b.info(place).quantization == b.result.quantization for place in b.places)
    parts = map(b.real if is_quantized(b.result) and not alike else b.stored, b.places)
    return b.op("Concat", *parts, axis=b.option("axis"))


@rule("PACK")
def pack(b: OnnxBuilder) -> Value:
    axis = b.option("axis")
    return b.op("Concat", *(b.stored(place).unsqueeze([axis]) for place in b.places), axis=axis)


@rule("TILE")
def tile(b: OnnxBuilder) -> Value:
    return b.stored(0).op("Tile", b.indices(1))


@rule("BROADCAST_TO")
def broadcast_to(b: OnnxBuilder) -> Value:
    return b.stored(0).op("Expand", b.indices(1))


@rule("FILL")
def fill(b: OnnxBuilder) -> Value:
    return b.stored(1).reshape([]).op("Expand", b.indices(0))


@rule("ZEROS_LIKE")
def zeros_like(b: OnnxBuilder) -> Value:
    return b.constant(np.zeros((), b.stored(0).dtype)).op("Expand", shape_of(b.stored(0)))


@rule("RANGE")
def arange(b: OnnxBuilder) -> Value:
    return b.op("Range", *(x.reshape([]) if x.rank else x for x in map(b.stored, range(3))))


@rule("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks_and_depth(b: OnnxBuilder) -> Value:
    """Engines have these for few types but float, which holds every 8-bit integer."""
    data, op_type = windows.image(b, 0), b.layer.op_type.title().replace("_", "")
    wide = np.float32 if data.dtype.itemsize == 1 else data.dtype
    return data.cast(wide).op(op_type, blocksize=b.option("block_size")).cast(data.dtype).channels_last()


@rule("BATCH_TO_SPACE_ND")
def batch_to_space(b: OnnxBuilder) -> Value:
    data, blocks, crops = b.stored(0), block_sizes(b), b.stored(2).entries()
    _, *counts, depth = data.sizes()
    rank = len(blocks)
    order = [rank, *(axis for place in range(rank) for axis in (rank + 1 + place, place)), 2 * rank + 1]
    batch = data.size(0) // math.prod(blocks)
    space = [count * block for count, block in zip(counts, blocks, strict=True)]
    whole = data.reshape([*blocks, batch, *counts, depth]).transpose(order).reshape([batch, *space, depth])
    ends = [length - crop for length, crop in zip(space, crops[1::2], strict=True)]
    return whole.op("Slice", crops[::2], ends, range(1, rank + 1))


def block_sizes(b: OnnxBuilder) -> list[int]:
    blocks = b.integers(1, "block shape")
    if len(blocks) != b.stored(0).rank - 2 or min(blocks) < 1:
        raise Refusal(f"{blocks} is not a block size for each spatial axis")
    return blocks
