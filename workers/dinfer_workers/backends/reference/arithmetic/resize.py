"""Resampling, one axis at a time."""

import numpy as np

from dinfer.ir.graph import Array


def sample_spacing(old: int, new: int, align_corners: bool) -> np.float32:
    return np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)


def source_coordinates(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where each of `new` samples lies among `old` ones, in float32 as engines compute it."""
    scale = sample_spacing(old, new, align_corners)
    places = np.arange(new, dtype=np.float32)
    coordinates: Array = (places + 0.5) * scale - 0.5 if half_pixel_centers else places * scale
    return coordinates


def interpolate_linearly(array: Array, axis: int, coordinates: Array) -> Array:
    """Beyond either end, the edge value holds."""
    coordinates = np.clip(coordinates, 0, array.shape[axis] - 1)
    below = np.floor(coordinates)
    share = (coordinates - below).astype(array.dtype).reshape(-1, *[1] * (array.ndim - axis - 1))
    result: Array = array.take(below.astype(np.intp), axis)
    upper = array.take(np.ceil(coordinates).astype(np.intp), axis)
    result *= 1 - share
    upper *= share
    result += upper
    return result
