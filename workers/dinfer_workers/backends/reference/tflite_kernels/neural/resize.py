"""Resizing images."""

from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import round_half_away, shift_right
from dinfer_workers.backends.reference.arithmetic.resize import (
    interpolate_linearly,
    sample_spacing,
    source_coordinates,
)
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    FLOATS,
    QUANTIZED_16,
    dtype_of,
    require_rank,
)

_FRACTION_BITS = 10
_ONE = 1 << _FRACTION_BITS


def _resizing(site: Site, resize: Callable[[Array, int, int], Array]) -> Kernel:
    """LiteRT resamples stored values and never rescales them."""
    dtype_of(site.input(1), among=("int32",))
    require_rank(4, site.input(0))

    def run(image: Array, size: Array) -> Array:
        height, width = size.tolist()
        if min(height, width) <= 0:
            raise ValueError(f"cannot resize to {height} by {width}")
        return resize(image, height, width)

    return run


def _alignment(site: Site) -> tuple[bool, bool]:
    return bool(site.options.get("align_corners")), bool(site.options.get("half_pixel_centers"))


@kernel("RESIZE_NEAREST_NEIGHBOR", inputs=2)
def resize_nearest_neighbor(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=(*FLOATS, *QUANTIZED_16, "uint16", "int32", "uint32", "bool"))
    corners, centers = _alignment(site)

    def nearest(old: int, new: int) -> Array:
        places = (np.arange(new, dtype=np.float32) + centers / 2) * sample_spacing(old, new, corners)
        return np.asarray(round_half_away(places) if corners else places, np.intp).clip(0, old - 1)

    def resize(image: Array, height: int, width: int) -> Array:
        return image.take(nearest(image.shape[2], width), 2).take(nearest(image.shape[1], height), 1)

    return _resizing(site, resize)


@kernel("RESIZE_BILINEAR", inputs=2)
def resize_bilinear(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output, among=FLOAT + QUANTIZED_16)
    corners, centers = _alignment(site)
    require(not (corners and centers), "align_corners and half_pixel_centers exclude each other")
    resize = {"f": _of_floats, "i": _of_signed, "u": _of_unsigned}[dtype.kind]
    return _resizing(site, lambda image, height, width: resize(image, height, width, corners, centers))


def _of_floats(image: Array, height: int, width: int, corners: bool, centers: bool) -> Array:
    # Columns first: the second pass is the larger when enlarging, and rows are cheaper to gather.
    for axis, length in ((2, width), (1, height)):
        coordinates = source_coordinates(image.shape[axis], length, corners, centers)
        image = interpolate_linearly(image, axis, coordinates)
    return image


def _of_signed(image: Array, height: int, width: int, corners: bool, centers: bool) -> Array:
    """Coordinates are in fixed point, so float64 holds every sum exactly."""
    image = image.astype(np.float64)
    for axis, new in ((2, width), (1, height)):
        old = image.shape[axis]
        span, gaps = (old - 1, new - 1) if corners and new > 1 else (old, new)
        spacing = (_ONE * span + gaps // 2) // gaps
        coordinates = np.arange(new) * spacing + (spacing // 2 - _ONE // 2 if centers else 0)
        image = interpolate_linearly(image, axis, coordinates / _ONE)
    return shift_right((image * _ONE**2).astype(np.int64), 2 * _FRACTION_BITS)


def _of_unsigned(image: Array, height: int, width: int, corners: bool, centers: bool) -> Array:
    """LiteRT sums the four corners in float32, where the order decides how a tie is rounded."""

    def neighbours(old: int, new: int) -> list[tuple[Array, Array]]:
        places = source_coordinates(old, new, corners, centers)
        below, above = np.floor(places).clip(0, old - 1), np.ceil(places).clip(0, old - 1)
        share = (places - below)[:, None]
        return [(below.astype(np.intp), 1 - share), (above.astype(np.intp), share)]

    terms = (
        image.take(columns, 2).take(rows, 1) * row_share[:, None] * column_share
        for columns, column_share in neighbours(image.shape[2], width)
        for rows, row_share in neighbours(image.shape[1], height)
    )
    return np.asarray(sum(terms) + 0.5).astype(np.uint8)
