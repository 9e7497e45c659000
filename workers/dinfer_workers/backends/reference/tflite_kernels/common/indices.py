"""Checks of the sizes and indices that a request supplies, where NumPy is more lenient than TFLite."""

import math
from collections.abc import Sequence

from dinfer.ir.dialects.tflite.validate import MAX_ELEMENTS
from dinfer.ir.graph import Array, Shape


def checked(indices: Array, size: int) -> Array:
    """Indices into an axis of this size. None counts from the end."""
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        wrong = indices[(indices < 0) | (indices >= size)][0]
        raise IndexError(f"index {wrong} is out of bounds for an axis of size {size}")
    return indices


def coordinates(indices: Array, shape: Shape) -> tuple[Array, ...]:
    """A NumPy index, from an array whose last axis runs over the leading axes of `shape`."""
    if not indices.ndim or indices.shape[-1] > len(shape):
        raise IndexError(f"the indices do not suit a tensor of rank {len(shape)}")
    return tuple(checked(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


def sizes_of(shape: Array | Sequence[int]) -> Shape:
    """A result's shape. Without a limit, one wrong number in a request could use up the host's memory."""
    if not isinstance(shape, Sequence) and shape.ndim != 1:
        raise ValueError(f"a shape has rank 1, not {shape.ndim}")
    sizes = tuple(map(int, shape))
    if min(sizes, default=0) < 0 or math.prod(sizes) > MAX_ELEMENTS:
        raise ValueError(f"{list(sizes)} is not a shape of at most {MAX_ELEMENTS} elements")
    return sizes
