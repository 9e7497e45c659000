"""Operators that take parts of a tensor."""

from typing import Any

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import dtype_of


@kernel("SPLIT", inputs=2, outputs=None)
def split(site: Site) -> Kernel:
    dtype_of(site.input(0), among=("int32",))
    dtype_of(site.input(1), *site.outputs)
    count = len(site.outputs)
    require(site.options.get("num_splits") == count, "num_splits is not the number of its outputs")
    return lambda axis, data: tuple(np.split(data, count, axis.item()))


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
        return slice(None if open_begin & bit else begin, None if open_end & bit else end, stride)

    def run(data: Array, begins: Array, ends: Array, strides: Array) -> Any:
        ranges = zip(begins.tolist(), ends.tolist(), strides.tolist(), strict=True)
        return data[tuple(entry(1 << place, *bounds) for place, bounds in enumerate(ranges))]

    return run
