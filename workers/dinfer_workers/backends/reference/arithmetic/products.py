"""Convolution and matrix products. Integers go through BLAS too, in a float type that holds them exactly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.windows import Sliding


def exact_float_type(weights: Array, largest_input: int) -> np.dtype[Any]:
    """The narrowest float in which no sum of products with one row of integer `weights` is rounded."""
    row_sums = np.abs(weights).sum(axis=tuple(range(1, weights.ndim)), dtype=np.int64)
    return np.dtype(np.float32 if int(row_sums.max(initial=0)) * largest_input <= 2**24 else np.float64)


class Filters:
    """A convolution's weights, given with the axes output channel, window, input channel of the group."""

    def __init__(self, weights: Array) -> None:
        self.dtype = weights.dtype
        self._count, *size, self.depth = weights.shape
        self._size = tuple(size)
        self._matrix = np.ascontiguousarray(weights.reshape(self._count, math.prod(weights.shape[1:])).T)

    def convolve(self, image: Array, sliding: Sliding) -> Array:
        """A new array. The input's channels decide the number of groups."""
        groups, left_over = divmod(image.shape[-1], self.depth)
        if left_over or not groups or self._count % groups:
            raise ValueError(
                f"{image.shape[-1]} input channels do not suit {self._count} filters of depth {self.depth}"
            )
        if self.depth == 1 and groups == self._count:
            return self._channel_by_channel(image, sliding)
        windows = sliding.windows(image, self._size)
        positions = windows.shape[: image.ndim - 1]
        # One row of patches per position, and one matrix product per group.
        patches = np.moveaxis(windows.reshape(*windows.shape[:-1], groups, self.depth), -2, 0)
        patches = patches.reshape(groups, math.prod(positions), len(self._matrix))
        matrices = self._matrix.reshape(len(self._matrix), groups, -1).transpose(1, 0, 2)
        result: Array = (patches @ matrices).transpose(1, 0, 2).reshape(*positions, self._count)
        return result

    def _channel_by_channel(self, image: Array, sliding: Sliding) -> Array:
        windows = sliding.windows(np.ascontiguousarray(image), self._size)
        window_axes = list(range(len(self._size)))
        row, channel = len(window_axes), len(window_axes) + 1
        # Repeated along the last spatial axis, the weights let NumPy's inner loop run over a whole row.
        width = windows.shape[image.ndim - 2]
        weights = np.repeat(self._matrix.reshape(*self._size, 1, self._count), width, axis=-2)
        result: Array = np.einsum(
            windows,
            [..., row, *window_axes, channel],
            weights,
            [*window_axes, row, channel],
            [..., row, channel],
        )
        return result


class TransposedFilters:
    """A transposed convolution's weights, given with the axes output channel, window, input channel."""

    def __init__(self, weights: Array) -> None:
        self.dtype = weights.dtype
        self.count, *size, self._depth = weights.shape
        self.size = tuple(size)
        self._matrix = np.moveaxis(weights, 0, -2).reshape(math.prod(size) * self.count, self._depth).T

    def spread(self, image: Array, sliding: Sliding, lengths: Sequence[int]) -> Array:
        """A new image of the spatial size `lengths`, over which `sliding` moves the window."""
        if image.ndim != len(self.size) + 2 or image.shape[-1] != self._depth:
            raise ValueError(f"the input must have rank {len(self.size) + 2} and {self._depth} channels")
        rows = image.reshape(math.prod(image.shape[:-1]), self._depth)
        windows = (rows @ self._matrix).reshape(*image.shape[:-1], *self.size, self.count)
        spans = sliding.spans(self.size)
        kept = [
            slice(before, before + length)
            for (before, _), length in zip(sliding.pads(tuple(lengths), spans), lengths, strict=True)
        ]
        extents = [count * stride for count, stride in zip(image.shape[1:-1], sliding.strides, strict=True)]
        whole = [
            max(extent + span, part.stop) for extent, span, part in zip(extents, spans, kept, strict=True)
        ]
        canvas = np.zeros((len(image), *whole, self.count), windows.dtype)
        for place in np.ndindex(self.size):
            targets = (
                slice(tap * dilation, tap * dilation + extent, stride)
                for tap, dilation, extent, stride in zip(
                    place, sliding.dilations, extents, sliding.strides, strict=True
                )
            )
            canvas[:, *targets] += windows[(..., *place, slice(None))]
        return canvas[:, *kept]
