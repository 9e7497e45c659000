"""Views of a tensor. onnx.reference misplaces unsorted axes, and does not clamp a backward slice."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import opset


@kernel("Unsqueeze", inputs=(1, 2))
def unsqueeze(site: Site) -> Kernel:
    stated = site.options.get("axes", ())
    return lambda data, axes=None: np.expand_dims(data, stated if axes is None else _numbers(axes))


@kernel("Squeeze", inputs=(1, 2))
def squeeze(site: Site) -> Kernel:
    stated = site.options.get("axes")
    return lambda data, axes=None: data.squeeze(stated if axes is None else _numbers(axes) or None)


@kernel("Reshape", inputs=(1, 2))
def reshape(site: Site) -> Kernel:
    stated = site.option("shape") if opset(site) < 5 else ()
    keeps_zeros = site.options.get("allowzero")

    def run(data: Array, shape: Array | None = None) -> Array:
        dims = stated if shape is None else _numbers(shape)
        if min(dims, default=0) < -1:
            raise ValueError(f"the shape {list(dims)} is negative")
        return data.reshape(
            [dim if dim or keeps_zeros else data.shape[axis] for axis, dim in enumerate(dims)]
        )

    return run


@kernel("ReverseSequence", inputs=2)
def reverse_sequence(site: Site) -> Kernel:
    axes = site.options.get("batch_axis", 1), site.options.get("time_axis", 0)

    def run(data: Array, lengths: Array) -> Array:
        result = data.copy()
        for row, length in zip(np.moveaxis(result, axes, (0, 1)), _numbers(lengths), strict=True):
            if not 0 <= length <= len(row):
                raise ValueError(f"the length {length} is not from 0 to {len(row)}")
            row[:length] = row[:length][::-1]
        return result

    return run


@kernel("Flatten", inputs=1)
def flatten(site: Site) -> Kernel:
    axis = site.options.get("axis", 1)

    def run(data: Array) -> Array:
        if not -data.ndim <= axis <= data.ndim:
            raise ValueError(f"there is no axis {axis}")
        # Both sizes are given, since none can be worked out for an empty batch.
        return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))

    return run


@kernel("Slice", inputs=(1, 5))
def slice_(site: Site) -> Kernel:
    stated = [site.options.get(name) for name in ("starts", "ends", "axes")]

    def run(data: Array, *operands: Array | None) -> Array:
        given = [None if operand is None else _numbers(operand) for operand in operands] or stated
        starts, ends, axes, steps = (*given, None, None)[:4]
        count = len(starts or ())
        index = [slice(None)] * data.ndim
        for axis, start, end, step in zip(
            axes or range(count), starts or (), ends or (), steps or (1,) * count, strict=True
        ):
            # Python would start a backward slice before the first element, and so give nothing.
            length = data.shape[axis]
            index[axis] = slice(max(start, -length), end, step)
        return np.asarray(data[tuple(index)])

    return run


def _numbers(operand: Array) -> tuple[int, ...]:
    return tuple(operand.reshape(-1).tolist())


@kernel("Col2Im", inputs=3)
def col2im(site: Site) -> Kernel:
    def run(columns: Array, image: Array, block: Array) -> Array:
        sizes, window = _numbers(image), _numbers(block)
        strides, dilations = (site.options.get(name, (1,) * len(sizes)) for name in ("strides", "dilations"))
        pads = site.options.get("pads", (0,) * 2 * len(sizes))
        padded = np.add(sizes, pads[: len(sizes)]) + pads[len(sizes) :]
        counts = (padded - np.multiply(dilations, np.subtract(window, 1)) - 1) // strides + 1
        blocks = columns.reshape(len(columns), columns.shape[1] // math.prod(window), *window, *counts)
        total = np.zeros((*blocks.shape[:2], *padded), columns.dtype)
        for tap in np.ndindex(*window):
            starts = np.multiply(tap, dilations)
            reached = map(slice, starts, starts + counts * strides, strides)
            total[:, :, *reached] += blocks[:, :, *tap]
        return total[:, :, *map(slice, pads, np.add(pads[: len(sizes)], sizes))]

    return run
