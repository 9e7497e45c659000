"""Operators that take parts of a tensor."""

import itertools
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    INDEX,
    dtype_of,
    require_same_quantization,
)


@kernel("SPLIT", inputs=2, outputs=None)
def split(site: Site) -> Kernel:
    dtype_of(site.input(0), among=("int32",))
    dtype_of(site.input(1), *site.outputs)
    count = len(site.outputs)
    require(site.options.get("num_splits") == count, "num_splits is not the number of its outputs")
    return lambda axis, data: tuple(np.split(data, count, axis.item()))


@kernel("SPLIT_V", inputs=3, outputs=None)
def split_by_sizes(site: Site) -> Kernel:
    dtype_of(site.input(0), *site.outputs)
    dtype_of(site.input(1), among=INDEX)
    dtype_of(site.input(2), among=("int32",))
    count = len(site.outputs)
    require(site.options.get("num_splits") == count, "num_splits is not the number of its outputs")

    def run(data: Array, stated: Array, axis: Array) -> tuple[Array, ...]:
        sizes, length = stated.reshape(count).tolist(), data.shape[axis.item()]
        if -1 in sizes:
            sizes[sizes.index(-1)] = length - sum(sizes) - 1
        if min(sizes) < 0 or sum(sizes) != length:
            raise ValueError(f"the sizes {stated.tolist()} do not add up to {length}")
        return tuple(np.split(data, list(itertools.accumulate(sizes[:-1])), axis.item()))

    return run


@kernel("UNPACK", inputs=1, outputs=None)
def unpack(site: Site) -> Kernel:
    require_same_quantization(site.input(0), *site.outputs)
    axis, count = site.options.get("axis", 0), len(site.outputs)
    require(site.options.get("num") == count, "num is not the number of its outputs")

    def run(data: Array) -> tuple[Array, ...]:
        parts = np.moveaxis(data, axis, 0)
        if len(parts) != count:
            raise ValueError(f"axis {axis} does not have the size {count}")
        return tuple(parts[index, ...] for index in range(count))

    return run


@kernel("SLICE", inputs=3)
def slice_by_sizes(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(*site.inputs[1:], among=INDEX)

    def entry(length: int, begin: int, size: int) -> slice:
        end = length if size == -1 else begin + size
        if not 0 <= begin <= end <= length:
            raise IndexError(f"{size} elements from {begin} are out of bounds for an axis of size {length}")
        return slice(begin, end)

    def run(data: Array, begins: Array, sizes: Array) -> Any:
        ranges = zip(data.shape, begins.reshape(-1).tolist(), sizes.reshape(-1).tolist(), strict=True)
        return data[tuple(itertools.starmap(entry, ranges))]

    return run


@kernel("STRIDED_SLICE", inputs=4)
def strided_slice(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(*site.inputs[1:], among=("int32",))
    open_begin, open_end, ellipsis, new_axis, shrink = (
        site.options.get(f"{name}_mask", 0)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    ends_are_offsets = site.options.get("offset")
    require(ellipsis.bit_count() <= 1, "it has more than one ellipsis")

    def entry(bit: int, begin: int, end: int, stride: int) -> Any:
        if ellipsis & bit:
            return ...
        if new_axis & bit:
            return None
        if shrink & bit:
            return 0 if open_begin & bit else begin
        end += begin if ends_are_offsets else 0
        is_open = open_end & bit or (ends_are_offsets and begin < 0 <= end)
        return slice(None if open_begin & bit else begin, None if is_open else end, stride)

    def run(data: Array, begins: Array, ends: Array, strides: Array) -> Any:
        ranges = zip(*(part.reshape(-1).tolist() for part in (begins, ends, strides)), strict=True)
        return data[tuple(entry(1 << place, *bounds) for place, bounds in enumerate(ranges))]

    return run
