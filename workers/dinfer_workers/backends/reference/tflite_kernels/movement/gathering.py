"""Operators that read or write a tensor at given indices."""

import math
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import checked, coordinates, sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    INDEX,
    dtype_of,
)

_ANY_INDEX = ("int16", *INDEX)


@kernel("GATHER", inputs=2)
def gather(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=_ANY_INDEX)
    require(not site.layer.captures, "blockwise quantization is not implemented")
    stated_axis, stated_batch_rank = site.options.get("axis", 0), site.options.get("batch_dims", 0)

    def run(data: Array, indices: Array) -> Any:
        axis = range(data.ndim)[stated_axis]
        checked(indices, data.shape[axis])
        batch_rank = stated_batch_rank + indices.ndim * (stated_batch_rank < 0)
        if not batch_rank:
            return data.take(indices, axis)
        if not 0 < batch_rank <= axis or data.shape[:batch_rank] != indices.shape[:batch_rank]:
            raise ValueError(f"the operands do not share {stated_batch_rank} batch axes before axis {axis}")
        batch, picked = data.shape[:batch_rank], indices.shape[batch_rank:]
        shape = (*data.shape[:axis], *picked, *data.shape[axis + 1 :])
        spread = (*batch, *[1] * (axis - batch_rank), math.prod(picked), *[1] * (data.ndim - axis - 1))
        return np.take_along_axis(data, indices.reshape(spread), axis).reshape(shape)

    return run


@kernel("GATHER_ND", inputs=2)
def gather_nd(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=_ANY_INDEX)

    def run(data: Array, indices: Array) -> Any:
        places = coordinates(indices, data.shape)
        return data[places] if places else np.broadcast_to(data, indices.shape[:-1] + data.shape)

    return run


@kernel("SCATTER_ND", inputs=3)
def scatter_nd(site: Site) -> Kernel:
    require(dtype_of(site.input(1), site.output).kind in "biuf", "it adds only numbers and booleans")
    dtype_of(site.input(0), site.input(2), among=INDEX)

    def run(indices: Array, updates: Array, shape: Array) -> Array:
        result = np.zeros(sizes_of(shape), updates.dtype)
        places = coordinates(indices, result.shape)
        if updates.shape != indices.shape[:-1] + result.shape[len(places) :]:
            raise ValueError(f"the updates do not suit the indices and the shape {shape.tolist()}")
        np.add.at(result, places, updates)
        return result

    return run


@kernel("SPARSE_TO_DENSE", inputs=4)
def sparse_to_dense(site: Site) -> Kernel:
    dtype_of(*site.inputs[2:], site.output)
    dtype_of(site.input(0), among=INDEX)
    dtype_of(site.input(1), among=INDEX)

    def run(indices: Array, shape: Array, values: Array, default: Array) -> Array:
        dense = np.full(sizes_of(shape), default.reshape(()))
        rows = indices.reshape(len(indices) if indices.ndim else 1, dense.ndim)
        dense[coordinates(rows, dense.shape)] = values
        return dense

    return run


@kernel("DYNAMIC_UPDATE_SLICE", inputs=3)
def dynamic_update_slice(site: Site) -> Kernel:
    dtype_of(site.input(0), site.input(1), site.output)
    dtype_of(site.input(2), among=INDEX)

    def run(data: Array, update: Array, starts: Array) -> Array:
        if update.ndim != data.ndim or np.greater(update.shape, data.shape).any():
            raise ValueError("the update does not fit inside the operand")
        # The operator moves a window that sticks out back inside.
        begins = starts.reshape(data.ndim).clip(0, np.subtract(data.shape, update.shape))
        updated = data.copy()
        updated[tuple(map(slice, begins, begins + update.shape))] = update
        return updated

    return run


@kernel("MATRIX_DIAG", inputs=1)
def matrix_diag(site: Site) -> Kernel:
    require(dtype_of(site.input(0), site.output).kind in "biuf", "it takes only numbers and booleans")

    def run(diagonals: Array) -> Array:
        shape = sizes_of((*diagonals.shape, diagonals.shape[-1]))
        return _with_diagonals(np.zeros(shape, diagonals.dtype), diagonals)

    return run


@kernel("MATRIX_SET_DIAG", inputs=2)
def matrix_set_diag(site: Site) -> Kernel:
    dtype_of(*site.inputs, site.output)
    return lambda matrices, diagonals: _with_diagonals(matrices.copy(), diagonals)


def _with_diagonals(matrices: Array, diagonals: Array) -> Array:
    places = np.arange(min(matrices.shape[-2], matrices.shape[-1]))
    matrices[..., places, places] = diagonals.reshape(*matrices.shape[:-2], len(places))
    return matrices
