"""Operators that make a tensor out of a few numbers."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    dtype_of,
)


@kernel("FILL", inputs=2)
def fill(site: Site) -> Kernel:
    dtype_of(site.input(0), among=INDEX)
    dtype_of(site.input(1), site.output)
    return lambda shape, value: np.full(sizes_of(shape), value.reshape(()))


@kernel("ZEROS_LIKE", inputs=1)
def zeros_like(site: Site) -> Kernel:
    """float32, int32 and int64."""
    dtype_of(site.input(0), site.output, among=FLOAT + INDEX)
    return np.zeros_like


@kernel("RANGE", inputs=3)
def arange(site: Site) -> Kernel:
    dtype = dtype_of(*site.inputs, site.output, among=FLOAT + INDEX)

    def run(*operands: Array) -> Array:
        start, limit, delta = (operand.item() for operand in operands)
        if not delta or not (limit - start) / delta >= 0:
            raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
        if dtype.kind == "f":
            count = math.ceil(np.float32(limit - start) / np.float32(delta))
        else:
            count = -((start - limit) // delta)
        # LiteRT adds the step again and again, and so gathers rounding errors.
        steps = np.full(sizes_of([count]), delta, dtype)
        steps[:1] = start
        return steps.cumsum(dtype=dtype)

    return run


@kernel("ONE_HOT", inputs=4)
def one_hot(site: Site) -> Kernel:
    dtype_of(site.input(0), among=INDEX)
    dtype_of(site.input(1), among=("int32",))
    dtype_of(*site.inputs[2:], site.output)
    axis = site.options.get("axis", 0)

    def run(indices: Array, depth: Array, on: Array, off: Array) -> Array:
        classes = np.arange(sizes_of((*indices.shape, depth.item()))[-1])
        return np.moveaxis(np.where(indices[..., None] == classes, on.reshape(()), off.reshape(())), -1, axis)

    return run
