"""Operators that put further elements around or between those of a tensor."""

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic import windows
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    INDEX,
    QUANTIZED,
    Quantized,
    dtype_of,
    require_same_quantization,
)

_REFLECT, _SYMMETRIC = 0, 1


def stored_zero(info: TensorInfo) -> int:
    """What stands for the real number 0. LiteRT heeds no zero point of a wider integer."""
    is_narrow = dtype_of(info).name in (*QUANTIZED, "int16")
    return Quantized.of(info).zero if is_narrow and info.quantization else 0


def pads_for(data: Array, pads: Array) -> windows.Pads:
    pairs = tuple((before, after) for before, after in pads.reshape(data.ndim, 2).tolist())
    if any(min(pair) < 0 for pair in pairs):
        raise ValueError("padding cannot be negative")
    sizes_of([size + sum(pair) for size, pair in zip(data.shape, pairs, strict=True)])
    return pairs


@kernel("PAD", "PADV2", inputs=(2, 3))
def pad(site: Site) -> Kernel:
    """Numbers and booleans."""
    dtype = dtype_of(site.input(0), site.output)
    require(dtype.kind in "biuf", f"padding a tensor of type {dtype} is not implemented")
    dtype_of(site.input(1), among=INDEX)
    if value := site.optional_input(2):
        require_same_quantization(value, site.output)
    zero = stored_zero(site.output)

    def run(data: Array, pads: Array, fill: Array | None = None) -> Array:
        return windows.pad(data, pads_for(data, pads), zero if fill is None else fill.item())

    return run


@kernel("MIRROR_PAD", inputs=2)
def mirror_pad(site: Site) -> Kernel:
    require_same_quantization(site.input(0), site.output)
    dtype_of(site.input(1), among=INDEX)
    mode = site.options.get("mode", _REFLECT)
    require(mode in (_REFLECT, _SYMMETRIC), "its mode is neither REFLECT nor SYMMETRIC")
    skips_edge = mode == _REFLECT

    def run(data: Array, pads: Array) -> Array:
        pairs = pads_for(data, pads)
        if any(max(pair) > max(size - skips_edge, 0) for size, pair in zip(data.shape, pairs, strict=True)):
            raise ValueError(f"there are too few elements to mirror for the padding {pads.tolist()}")
        return np.pad(data, pairs, "reflect" if skips_edge else "symmetric") if pairs else data

    return run


@kernel("DILATE", inputs=3)
def dilate(site: Site) -> Kernel:
    dtype_of(site.input(0), site.input(2), site.output)
    dtype_of(site.input(1), among=("int32",))

    def run(data: Array, dilations: Array, fill: Array) -> Array:
        steps = dilations.reshape(data.ndim).tolist()
        if min(steps, default=1) < 1:
            raise ValueError(f"the dilations {steps} are not all positive")
        shape = sizes_of(
            [max((size - 1) * step + 1, 0) for size, step in zip(data.shape, steps, strict=True)]
        )
        dilated = np.full(shape, fill.reshape(()))
        dilated[tuple(slice(None, None, step) for step in steps)] = data
        return dilated

    return run
