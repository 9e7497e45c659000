"""Operators that take parts of a tensor."""

import math
from typing import Any

import numpy as np

from dinfer.compiler.lowering.tflite_to_tosa.options import axis_of, integers_of
from dinfer.compiler.lowering.tflite_to_tosa.table import formula, rule
from dinfer.compiler.lowering.tosa import INT16, INT32, TosaBuilder, Value, movement
from dinfer.compiler.lowering.tosa.arithmetic import cast, compare, reduce, select
from dinfer.ir.graph import Layer


@rule("SPLIT")
def split(builder: TosaBuilder, layer: Layer) -> None:
    x, axis, count = builder.read(layer.inputs[1]), axis_of(builder, layer.inputs[0]), len(layer.outputs)
    builder.write_all(layer.outputs, movement.split(x, axis, [x.shape[axis] // count] * count))


@rule("SPLIT_V")
def split_by_sizes(builder: TosaBuilder, layer: Layer) -> None:
    x, sizes = builder.read(layer.inputs[0]), integers_of(builder, layer.inputs[1], "list of sizes")
    axis = axis_of(builder, layer.inputs[2])
    rest = x.shape[axis] - sum(sizes) - 1
    builder.write_all(layer.outputs, movement.split(x, axis, [rest if n == -1 else n for n in sizes]))


@rule("UNPACK")
def unpack(builder: TosaBuilder, layer: Layer) -> None:
    x = builder.read(layer.inputs[0])
    axis = x.axis(layer.attributes.get("axis", 0))
    parts = movement.split(x, axis, [1] * len(layer.outputs))
    builder.write_all(layer.outputs, [part.reshape(*x.shape[:axis], *x.shape[axis + 1 :]) for part in parts])


@formula("SLICE")
def slice_by_sizes(builder: TosaBuilder, layer: Layer) -> Value:
    x, starts = builder.read(layer.inputs[0]), integers_of(builder, layer.inputs[1], "start")
    axes = zip(x.shape, starts, integers_of(builder, layer.inputs[2], "size"), strict=True)
    return movement.crop(x, starts, [length - start if size == -1 else size for length, start, size in axes])


@formula("STRIDED_SLICE")
def strided_slice(builder: TosaBuilder, layer: Layer) -> Value:
    x, entries = builder.read(layer.inputs[0]), _subscript(builder, layer)
    if entries.count(...) > 1:
        raise ValueError("it has more than one ellipsis")
    skipped = x.rank - sum(isinstance(entry, int | slice) for entry in entries)
    place = entries.index(...) if ... in entries else len(entries)
    entries[place : place + 1] = [slice(None)] * skipped
    ranges = []
    for length, entry in zip(x.shape, (entry for entry in entries if entry is not None), strict=True):
        taken = range(length)[entry]
        ranges.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return movement.strided_slice(x, ranges).reshape(*np.broadcast_to(0, x.shape)[tuple(entries)].shape)


def _subscript(builder: TosaBuilder, layer: Layer) -> list[Any]:
    """As NumPy would have it."""
    options, entries = layer.attributes, list[Any]()
    operands = zip(layer.inputs[1:], ("start", "end", "stride"), strict=True)
    for place, (start, end, stride) in enumerate(
        zip(*(integers_of(builder, *o) for o in operands), strict=True)
    ):
        flags = {name for name, mask in options.items() if name.endswith("_mask") and mask >> place & 1}
        if options.get("offset"):
            end += start
            if start < 0 <= end:  # it reaches the back, and would be counted from the front
                flags.add("end_mask")
        if "ellipsis_mask" in flags:
            entries.append(...)
        elif "new_axis_mask" in flags:
            entries.append(None)
        elif "shrink_axis_mask" in flags:
            entries.append(0 if "begin_mask" in flags else start)
        else:
            entries.append(
                slice(None if "begin_mask" in flags else start, None if "end_mask" in flags else end, stride)
            )
    return entries


@formula("GATHER")
def gather(builder: TosaBuilder, layer: Layer) -> Value:
    x, indices = builder.read(layer.inputs[0]), _indices(builder, layer.inputs[1])
    batch_axes = layer.attributes.get("batch_dims", 0)
    batch_axes += indices.rank if batch_axes < 0 else 0
    return movement.gather(x, indices, layer.attributes.get("axis", 0), batch_axes)


@formula("GATHER_ND")
def gather_at_coordinates(builder: TosaBuilder, layer: Layer) -> Value:
    x, indices = builder.read(layer.inputs[0]), _indices(builder, layer.inputs[1])
    depth = indices.shape[-1]
    sizes = np.reshape(x.shape[:depth], depth)
    inside = indices.apply("MAXIMUM", 0).apply("MINIMUM", sizes - 1)
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(depth)])
    rows = reduce("REDUCE_SUM", inside * strides, [-1], keep_axes=False)
    # A coordinate that is out of range has to fail the run, and not just reach into the next row.
    is_valid = reduce("REDUCE_ALL", compare("==", inside, indices), [-1], keep_axes=False)
    return movement.gather(x.reshape(-1, *x.shape[depth:]), select(is_valid, rows, -1), 0)


def _indices(builder: TosaBuilder, name: str) -> Value:
    """As int32. A constant may be int64 too."""
    if name in builder.source.constants and builder.source.tensors[name].dtype == np.int64:
        values = builder.value_of(name, "index")
        return builder.computed(INT32, values.shape, lambda: values.clip(-1, 2**31 - 1))
    indices = builder.read(name)
    return cast(indices, INT32) if indices.dtype == INT16 else indices
