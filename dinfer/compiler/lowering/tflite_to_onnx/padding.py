"""Layers that put further elements around those of a tensor."""

import math
from collections.abc import Sequence

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Size, Value
from dinfer.compiler.lowering.tflite_to_onnx.layout import block_sizes
from dinfer.compiler.lowering.tflite_to_onnx.quantization import is_quantized, quantization_of
from dinfer.compiler.lowering.tflite_to_onnx.slicing import BEFORE_FIRST
from dinfer.compiler.lowering.tflite_to_onnx.table import rule

_REFLECT = 0


def _amounts(pairs: Sequence[Size]) -> list[Size]:
    """TFLite lists them axis by axis, and ONNX side by side."""
    if any(isinstance(amount, int) and amount < 0 for amount in pairs):
        raise Refusal("its padding is negative")
    return [*pairs[::2], *pairs[1::2]]


def _zero(b: OnnxBuilder) -> int | None:
    return quantization_of(b.result).zero_points[0] if is_quantized(b.result) else None


@rule("PAD", "PADV2")
def pad(b: OnnxBuilder) -> Value:
    value = b.stored(2).reshape([]) if b.has(2) else _zero(b)
    return b.stored(0).op("Pad", _amounts(b.stored(1).entries()), value)


@rule("MIRROR_PAD")
def mirror_pad(b: OnnxBuilder) -> Value:
    data = b.stored(0)
    if b.option("mode") == _REFLECT:
        return data.op("Pad", _amounts(b.stored(1).entries()), mode="reflect")
    pairs = b.integers(1, "padding")  # ONNX has no mode that repeats the edge and what lies behind it
    for axis, before, after in zip(range(data.rank), pairs[::2], pairs[1::2], strict=True):
        head = [data.slice(axis, before - 1, BEFORE_FIRST, -1)] if before else []
        tail = [data.slice(axis, -1, -1 - after, -1)] if after else []
        data = b.op("Concat", *head, data, *tail, axis=axis) if head or tail else data
    return data


@rule("SPACE_TO_BATCH_ND")
def space_to_batch(b: OnnxBuilder) -> Value:
    blocks = block_sizes(b)
    data = b.stored(0).op("Pad", _amounts([0, 0, *b.stored(2).entries(), 0, 0]), _zero(b))
    batch, *space, depth = data.sizes()
    counts = [length // block for length, block in zip(space, blocks, strict=True)]
    split = data.reshape(
        [batch, *(size for pair in zip(counts, blocks, strict=True) for size in pair), depth]
    )
    last = split.rank - 1
    order = [*range(2, last, 2), 0, *range(1, last, 2), last]
    return split.transpose(order).reshape([batch * math.prod(blocks), *counts, depth])
