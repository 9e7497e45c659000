"""Operators that give the same elements another shape or order."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import checked
from dinfer_workers.backends.reference.tflite_kernels.common.operands import INDEX, dtype_of


@kernel("SHAPE", inputs=1)
def shape(site: Site) -> Kernel:
    dtype_of(site.input(0))
    dtype = dtype_of(site.output, among=INDEX)
    return lambda data: np.array(data.shape, dtype)


@kernel("RANK", inputs=1)
def rank(site: Site) -> Kernel:
    dtype_of(site.input(0))
    dtype_of(site.output, among=("int32",))
    return lambda data: np.array(data.ndim)


@kernel("RESHAPE", inputs=(1, 2))
def reshape(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    stated = site.options.get("new_shape", ())
    stated = () if stated == (0,) else stated  # how old converters wrote a scalar's shape

    def run(data: Array, target: Array | None = None) -> Array:
        # The operand counts only if it looks like a shape.
        sizes = stated
        if target is not None and target.ndim == 1 and target.dtype == np.int32:
            sizes = target.tolist()
        if min(sizes, default=0) < -1:
            raise ValueError(f"{list(sizes)} is not a shape")
        return data.reshape(sizes)

    return run


@kernel("SQUEEZE", inputs=1)
def squeeze(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    axes = site.options.get("squeeze_dims")
    return lambda data: data.squeeze(tuple({range(data.ndim)[axis] for axis in axes}) if axes else None)


@kernel("EXPAND_DIMS", inputs=2)
def expand_dims(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=INDEX)
    return lambda data, axis: np.expand_dims(data, axis.item())


@kernel("TRANSPOSE", inputs=2)
def transpose(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=("int32",))
    return lambda data, order: data.transpose(order.reshape(-1).tolist())


@kernel("REVERSE_V2", inputs=2)
def reverse(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=("int32",))
    return lambda data, axes: np.flip(data, axes.reshape(-1).tolist())


@kernel("REVERSE_SEQUENCE", inputs=2)
def reverse_sequence(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=INDEX)
    axes = site.options.get("batch_dim", 0), site.options.get("seq_dim", 0)
    require(min(axes) >= 0 and axes[0] != axes[1], "batch_dim and seq_dim are not two different axes")

    def run(data: Array, lengths: Array) -> Array:
        rows = np.moveaxis(data, axes, (0, 1))
        batch, steps = np.ogrid[: rows.shape[0], : rows.shape[1]]
        lengths = checked(lengths, rows.shape[1] + 1).reshape(batch.shape)
        return np.moveaxis(rows[batch, np.where(steps < lengths, lengths - 1 - steps, steps)], (0, 1), axes)

    return run
