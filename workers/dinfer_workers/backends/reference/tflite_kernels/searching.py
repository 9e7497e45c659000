"""Operators that find where values lie."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    QUANTIZED,
    dtype_of,
    require_rank,
)

_ORDERED = ("float16", *FLOAT, *QUANTIZED, "int16", *INDEX)


def descending(values: Array) -> Array:
    """The indices that sort the last axis: largest first, NaN last, and equal values in their order."""
    return np.argsort(-values if values.dtype.kind == "f" else ~values, axis=-1, kind="stable")


@kernel("TOPK_V2", inputs=2, outputs=2)
def top_k(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=_ORDERED)
    dtype_of(site.input(1), among=("int16", "int32"))
    dtype_of(site.outputs[1], among=("int16", "int32"))

    def run(data: Array, count: Array) -> tuple[Array, Array]:
        if not 0 <= count.item() <= data.shape[-1]:
            raise ValueError(f"there are not {count.item()} values to take")
        indices = descending(data)[..., : count.item()]
        return np.take_along_axis(data, indices, -1), indices

    return run


@kernel("UNIQUE", inputs=1, outputs=2)
def unique(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=_ORDERED)
    dtype_of(site.outputs[1], among=INDEX)
    require_rank(1, site.input(0))

    def run(data: Array) -> tuple[Array, Array]:
        _, firsts, groups = np.unique(data, return_index=True, return_inverse=True)
        in_order = np.sort(firsts)
        return data[in_order], np.searchsorted(in_order, firsts)[groups]

    return run


@kernel("WHERE", inputs=1)
def where(site: Site) -> Kernel:
    require(dtype_of(site.input(0)).kind in "biuf", "it takes only numbers and booleans")
    dtype_of(site.output, among=("int64",))
    return np.argwhere


@kernel("BUCKETIZE", inputs=1)
def bucketize(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), among=(*FLOAT, "float64", *INDEX))
    dtype_of(site.output, among=("int32",))
    # As in C++, an integer is compared with a float32 as a float32.
    boundaries = np.array(site.options.get("boundaries", ()), dtype if dtype.kind == "f" else np.float32)
    require((boundaries[:-1] <= boundaries[1:]).all(), "its boundaries are not sorted")
    return lambda data: np.searchsorted(boundaries, data.astype(boundaries.dtype), side="right")
