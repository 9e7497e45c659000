"""Operators that combine the rows that share an id."""

from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import FLOAT, dtype_of

_COMBINATIONS: dict[str, np.ufunc] = {
    "UNSORTED_SEGMENT_SUM": np.add,
    "UNSORTED_SEGMENT_PROD": np.multiply,
    "UNSORTED_SEGMENT_MAX": np.maximum,
    "UNSORTED_SEGMENT_MIN": np.minimum,
}


@kernel("SEGMENT_SUM", inputs=2)
def segment_sum(site: Site) -> Kernel:
    """float32 and int32."""
    _check_types(site)

    def run(data: Array, ids: Array) -> Array:
        if ids.ndim != 1 or (np.diff(ids, prepend=0) < 0).any():
            raise ValueError("the segment ids are not a sorted list that starts at 0 or above")
        return _combine(np.add, 0, data, ids, int(ids.max(initial=-1)) + 1)

    return run


@kernel(*_COMBINATIONS, inputs=3)
def unsorted_segments(site: Site) -> Kernel:
    """float32 and int32."""
    dtype, combination = _check_types(site), _COMBINATIONS[site.layer.op_type]
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    empty = {"MAX": limits.min, "MIN": limits.max}.get(site.layer.op_type[-3:], combination.identity)
    return lambda data, ids, count: _combine(combination, empty, data, ids, count.item())


def _check_types(site: Site) -> np.dtype[Any]:
    dtype_of(*site.inputs[1:], among=("int32",))
    return dtype_of(site.input(0), site.output, among=(*FLOAT, "int32"))


def _combine(combination: np.ufunc, empty: Any, data: Array, ids: Array, count: int) -> Array:
    """Rows with a negative id are dropped."""
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError("there is not one segment id for each row")
    segments = np.full(sizes_of((count, *data.shape[ids.ndim :])), empty, data.dtype)
    kept = ids >= 0
    combination.at(segments, ids[kept], data[kept])
    return segments
