"""Changes of type that pay no heed to quantization."""

from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.program import plain_booleans
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    QUANTIZED,
    dtype_of,
)

_FLOATS = ("float16", "bfloat16", *FLOAT, "float64")
_NUMBERS = (
    "bool",
    *QUANTIZED,
    "int16",
    "uint16",
    "uint32",
    "uint64",
    *INDEX,
    *_FLOATS,
    "complex64",
    "complex128",
)


@kernel("CAST", inputs=1)
def cast(site: Site) -> Kernel:
    """From types of less than 8 bits, but not to them."""
    source = dtype_of(site.input(0), among=(*_NUMBERS, "int2", "int4", "uint4"))
    target = dtype_of(site.output, among=_NUMBERS)
    drops_imaginary = source.kind == "c" and target.kind != "c"
    saturates = target.kind in "iu" and (source.kind == "c" or source.name in _FLOATS)

    def run(data: Array) -> Array:
        data = data.real if drops_imaginary else data
        return _saturated(data.astype(np.float64), target) if saturates else data.astype(target, copy=False)

    return run


def _saturated(values: Array, target: np.dtype[Any]) -> Array:
    """Rounds towards zero. NaN becomes the largest value, as it does in LiteRT."""
    limits = np.iinfo(target)
    return np.where(values < limits.max, np.maximum(values, limits.min).astype(target), limits.max)


@kernel("BITCAST", inputs=1)
def bitcast(site: Site) -> Kernel:
    source, target = dtype_of(site.input(0), among=_NUMBERS), dtype_of(site.output, among=_NUMBERS)

    def run(data: Array) -> Array:
        # A wider type takes up the last axis, and a narrower one adds an axis.
        shape = data.shape
        if source.itemsize > target.itemsize:
            shape = (*shape, source.itemsize // target.itemsize)
        elif source.itemsize < target.itemsize:
            shape = shape[:-1]
        return plain_booleans(data.ravel().view(target).reshape(shape))

    return run
