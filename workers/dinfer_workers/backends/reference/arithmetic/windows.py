"""Sliding windows over any number of spatial axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dinfer.ir.graph import Array, Shape

Pads: TypeAlias = tuple[tuple[int, int], ...]
Padding: TypeAlias = Pads | Literal["valid", "same", "same_lower"]
"""`same` gives one position per stride, and an odd pad goes at the end; with `same_lower`, at the start."""


@dataclass(frozen=True, slots=True)
class Sliding:
    """How a window moves over an image."""

    strides: Shape
    dilations: Shape
    padding: Padding

    def windows(self, image: Array, size: Shape, fill: float = 0) -> Array:
        """A read-only view with the axes batch, positions, places in the window, channels."""
        if image.ndim != len(size) + 2:
            raise ValueError(f"the input must have rank {len(size) + 2}")
        spans = self.spans(size)
        image = pad(image, ((0, 0), *self.pads(image.shape[1:-1], spans), (0, 0)), fill)
        positions = [
            (length - span) // stride + 1
            for length, span, stride in zip(image.shape[1:-1], spans, self.strides, strict=True)
        ]
        if min(positions) < 0:
            raise ValueError(f"the input is too small for a window of {spans}")
        batch_step, *steps, channel_step = image.strides
        between = [step * stride for step, stride in zip(steps, self.strides, strict=True)]
        within = [step * dilation for step, dilation in zip(steps, self.dilations, strict=True)]
        shape = (image.shape[0], *positions, *size, image.shape[-1])
        return as_strided(image, shape, (batch_step, *between, *within, channel_step), writeable=False)

    def spans(self, size: Shape) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(size, self.dilations, strict=True)]

    def pads(self, lengths: Shape, spans: list[int]) -> Pads:
        if not isinstance(self.padding, str):
            return self.padding
        pads = []
        for length, span, stride in zip(lengths, spans, self.strides, strict=True):
            total = 0 if self.padding == "valid" else max((length - 1) // stride * stride + span - length, 0)
            before = total - total // 2 if self.padding == "same_lower" else total // 2
            pads.append((before, total - before))
        return tuple(pads)


def taps(windows: Array) -> Iterator[Array]:
    """For each place in the window, what lies there at every position."""
    rank = windows.ndim // 2 - 1
    for place in np.ndindex(windows.shape[1 + rank : -1]):
        yield windows[(..., *place, slice(None))]


def pad(array: Array, pads: Pads, fill: float) -> Array:
    """Constant padding, at a fraction of `np.pad`'s overhead."""
    if not any(before or after for before, after in pads):
        return array
    if min(map(min, pads)) < 0:
        raise ValueError("padding cannot be negative")
    axes = list(zip(array.shape, pads, strict=True))
    padded = np.full([before + length + after for length, (before, after) in axes], fill, array.dtype)
    padded[tuple(slice(before, before + length) for length, (before, _) in axes)] = array
    return padded
