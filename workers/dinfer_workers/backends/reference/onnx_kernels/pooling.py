"""Pooling, float and quantized."""

import math
from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic.pooling import window_counts, window_maxima, window_sums
from dinfer_workers.backends.reference.arithmetic.windows import Sliding, pad, taps
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common import affine
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    byte_type,
    channels_first,
    channels_last,
    gives,
    require_operands,
    widened,
)
from dinfer_workers.backends.reference.onnx_kernels.common.window_options import WindowOptions


@kernel("MaxPool", inputs=1, outputs=(1, 2))
def max_pool(site: Site) -> Kernel:
    window, size = WindowOptions.of(site), site.option("kernel_shape")
    wants_indices, by_columns = any(site.layer.outputs[1:]), bool(site.options.get("storage_order"))

    def run(image: Array) -> Array | tuple[Array, Array]:
        sliding = window.sliding(image.shape[2:], size)
        maxima = window_maxima(channels_last(image), size, sliding)
        if not wants_indices:
            return channels_first(maxima)
        return channels_first(maxima), channels_first(_first_places(image, maxima, size, sliding, by_columns))

    return run


def _first_places(image: Array, maxima: Array, size: Shape, sliding: Sliding, by_columns: bool) -> Array:
    """Where in the flattened image each window first holds its maximum."""
    lengths = image.shape[2:]
    within = np.arange(math.prod(lengths)).reshape(lengths, order="F" if by_columns else "C")
    planes = np.arange(math.prod(image.shape[:2])).reshape(*image.shape[:2], *[1] * len(lengths))
    places = sliding.windows(channels_last(planes * within.size + within), size, -1)
    found = np.full(maxima.shape, -1, np.int64)
    for values, place in zip(taps(sliding.windows(channels_last(image), size)), taps(places), strict=True):
        np.copyto(found, place, where=(found < 0) & ((values == maxima) | (values != values)))
    return found


@kernel("AveragePool", inputs=1)
def average_pool(site: Site) -> Kernel:
    average = _averaging(site)
    return lambda image: channels_first(average(widened(channels_last(image)))).astype(
        image.dtype, copy=False
    )


@kernel("GlobalAveragePool", inputs=1)
def global_average_pool(site: Site) -> Kernel:
    # onnx.reference divides by zero for an empty batch.
    return lambda image: widened(image).mean(tuple(range(2, image.ndim)), keepdims=True).astype(image.dtype)


@kernel("LpPool", inputs=1)
def lp_pool(site: Site) -> Kernel:
    window, size, power = WindowOptions.of(site), site.option("kernel_shape"), site.options.get("p", 2)
    require(power > 0, "p is not positive")

    def run(image: Array) -> Array:
        powers = np.abs(widened(channels_last(image))) ** power
        sums = window_sums(powers, size, window.sliding(image.shape[2:], size))
        return channels_first(sums ** (1 / power)).astype(image.dtype, copy=False)

    return run


@kernel("MaxRoiPool", inputs=2)
def max_roi_pool(site: Site) -> Kernel:
    cells, scale = site.option("pooled_shape"), np.float32(site.options.get("spatial_scale", 1))
    require(len(cells) == 2 and min(cells) > 0, "pooled_shape is not two positive numbers")

    def spans(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / count)
        starts, ends = (np.maximum(side.astype(int) + first, 0) for side in (np.floor(edges), np.ceil(edges)))
        return list(map(slice, starts[:-1], ends[1:]))

    def run(image: Array, regions: Array) -> Array:
        result = np.zeros((len(regions), image.shape[1], *cells), image.dtype)
        corners = widened(regions[:, 1:]) * scale
        corners = np.trunc(corners + np.copysign(0.5, corners)).astype(int)
        for pooled, index, (left, top, right, bottom) in zip(result, regions[:, 0], corners, strict=True):
            rows, columns = spans(top, bottom, cells[0]), spans(left, right, cells[1])
            for row, column in np.ndindex(*cells):
                if (cell := image[int(index), :, rows[row], columns[column]]).size:
                    pooled[:, row, column] = cell.max((1, 2))
        return result

    return run


@kernel("com.microsoft:QLinearAveragePool", inputs=(4, 5))
def qlinear_average_pool(site: Site) -> Kernel:
    require_operands(site, 0, 1, 3)
    gives(site, byte_type(site, 0, 2, 4))
    average, is_channels_last = _averaging(site, counts_overhang=True), site.options.get("channels_last")

    def run(
        image: Array, image_scale: Array, image_zero: Array | None, scale: Array, zero: Array | None = None
    ) -> Array:
        real = affine.dequantize(image if is_channels_last else channels_last(image), image_scale, image_zero)
        result = affine.to_integers(
            average(real) / affine.scalar(scale) + affine.scalar(zero), None, image.dtype
        )
        return result if is_channels_last else channels_first(result)

    return run


@kernel("com.microsoft:QLinearGlobalAveragePool", inputs=5)
def qlinear_global_average_pool(site: Site) -> Kernel:
    require_operands(site, *range(5))
    gives(site, byte_type(site, 0, 2, 4))
    first_axis = 1 if site.options.get("channels_last") else 2

    def run(image: Array, image_scale: Array, image_zero: Array, scale: Array, zero: Array) -> Array:
        axes = tuple(range(first_axis, first_axis + image.ndim - 2))
        count = math.prod(image.shape[axis] for axis in axes)
        sums = image.sum(axes, np.int64, keepdims=True) - image_zero.item() * count
        ratio = affine.scalar(image_scale) / (affine.scalar(scale) * np.float32(count))
        return affine.to_integers(sums.astype(np.float32) * ratio, affine.scalar(zero), image.dtype)

    return run


def _averaging(site: Site, counts_overhang: bool = False) -> Callable[[Array], Array]:
    """On images with channels last. The overhang is what `ceil_mode` adds beyond the padding."""
    window, size = WindowOptions.of(site), site.option("kernel_shape")
    counts_padding = site.options.get("count_include_pad")

    def average(image: Array) -> Array:
        lengths = image.shape[1:-1]
        sliding = window.sliding(lengths, size)
        sums = window_sums(image, size, sliding)
        if counts_padding and counts_overhang:
            return np.asarray(sums / math.prod(size))
        if counts_padding:
            pads = ((0, 0), *window.padding(lengths, size), (0, 0))
            counted = pad(np.ones((1, *lengths, 1), image.dtype), pads, 1)
            overhang = tuple((0, stride - 1) for stride in sliding.strides)
            counts = window_counts(counted, size, Sliding(sliding.strides, sliding.dilations, overhang))
        else:
            counts = window_counts(image, size, sliding)
        return np.asarray(sums / np.maximum(counts[:, *map(slice, sums.shape[1:-1])], 1))

    return average
