"""Layers that take parts of a tensor."""

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Size, Value
from dinfer.compiler.lowering.tflite_to_onnx.table import rule

BEFORE_FIRST, PAST_LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def _open_if_last(mark: Size, end: Size) -> Size:
    """`end`, unless `mark` is -1."""
    if isinstance(mark, int):
        return PAST_LAST if mark == -1 else end
    return mark.op("Equal", -1).op("Where", [PAST_LAST], [end])


def _from_the_front(place: Size, length: Size) -> Size:
    if isinstance(place, int):
        return place + length if place < 0 else place
    return place + place.op("Less", 0).cast(np.int64) * [length]


@rule("SLICE")
def slice_by_sizes(b: OnnxBuilder) -> Value:
    data, begins, sizes = b.stored(0), b.stored(1).entries(), b.stored(2).entries()
    ends = [_open_if_last(size, begin + size) for begin, size in zip(begins, sizes, strict=True)]
    return data.op("Slice", begins, ends, range(data.rank)) if data.rank else data


@rule("STRIDED_SLICE")
def strided_slice(b: OnnxBuilder) -> Value:
    data, strides = b.stored(0), b.integers(3, "list of strides")
    open_begin, open_end, ellipsis, new_axis, shrink = (
        b.option(f"{name}_mask") & (1 << len(strides)) - 1
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    if ellipsis.bit_count() > 1 or 0 in strides:
        raise Refusal("it has more than one ellipsis, or a stride of zero")
    skipped = data.rank - len(strides) + (ellipsis | new_axis).bit_count()
    ranges: list[tuple[Size, Size, int, int]] = []
    dropped: list[int] = []
    added: list[int] = []
    axis = 0
    entries = zip(b.stored(1).entries(), b.stored(2).entries(), strides, strict=True)
    for place, (begin, end, stride) in enumerate(entries):
        bit = 1 << place
        if ellipsis & bit:
            axis += skipped
            continue
        if new_axis & bit:
            added.append(axis - len(dropped) + len(added))
            continue
        if shrink & bit:
            begin = 0 if open_begin & bit else begin
            ranges.append((begin, _open_if_last(begin, begin + 1), axis, 1))
            dropped.append(axis)
        elif stride != 1 or not open_begin & open_end & bit:
            if b.option("offset"):
                end = _from_the_front(begin, data.size(axis)) + end
            if stride < 0:  # going backward, ONNX has other rules for bounds that lie outside the axis
                data, begin, end = data.slice(axis, -1, BEFORE_FIRST, -1), -1 - begin, -1 - end
            begin, end = 0 if open_begin & bit else begin, PAST_LAST if open_end & bit else end
            ranges.append((begin, end, axis, abs(stride)))
        axis += 1
    return (
        (data.op("Slice", *zip(*ranges, strict=True)) if ranges else data).squeeze(dropped).unsqueeze(added)
    )


@rule("REVERSE_V2")
def reverse(b: OnnxBuilder) -> Value:
    data = b.stored(0)
    for axis in b.integers(1, "list of axes"):
        data = data.slice(axis, -1, BEFORE_FIRST, -1)
    return data


@rule("SPLIT")
def split(b: OnnxBuilder) -> list[Value]:
    (axis,) = b.integers(0, "axis")
    return _equal_parts(b, b.stored(1), axis)


@rule("UNPACK")
def unpack(b: OnnxBuilder) -> list[Value]:
    return [part.squeeze([b.option("axis")]) for part in _equal_parts(b, b.stored(0), b.option("axis"))]


def _equal_parts(b: OnnxBuilder, data: Value, axis: int) -> list[Value]:
    """With sizes, since without them ONNX would make the last part smaller where LiteRT fails."""
    count = len(b.layer.outputs)
    return b.ops("Split", count, data, [data.size(axis) // count] * count, axis=axis)


@rule("SPLIT_V")
def split_by_sizes(b: OnnxBuilder) -> list[Value]:
    data, (axis,), stated = b.stored(0), b.integers(2, "axis"), b.integers(1, "list of sizes")
    sizes = [data.size(axis) - (sum(stated) + 1) if size == -1 else size for size in stated]
    return b.ops("Split", len(b.layer.outputs), data, sizes, axis=axis)
