"""Operators that give the same elements another shape or order."""

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import INDEX, dtype_of, require_rank


@kernel("SHAPE", inputs=1)
def shape(site: Site) -> Kernel:
    dtype_of(site.input(0))
    dtype = dtype_of(site.output, among=INDEX)
    return lambda data: np.array(data.shape, dtype)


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


@kernel("TRANSPOSE", inputs=2)
def transpose(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=("int32",))
    return lambda data, order: data.transpose(order.tolist())


@kernel("DEPTH_TO_SPACE", inputs=1)
def depth_to_space(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    require_rank(4, site.input(0))
    block = site.options.get("block_size", 0)
    require(block > 0, "it has no block size")

    def run(image: Array) -> Array:
        batch, height, width, depth = image.shape
        channels = depth // block**2
        blocks = image.reshape(batch, height, width, block, block, channels)
        return blocks.swapaxes(2, 3).reshape(batch, height * block, width * block, channels)

    return run
