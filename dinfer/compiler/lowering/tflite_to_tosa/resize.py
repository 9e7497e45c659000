"""Resizing images. LiteRT resamples stored values and never rescales them."""

import math
from contextlib import suppress
from fractions import Fraction

import numpy as np

from dinfer.compiler.lowering import Refusal
from dinfer.compiler.lowering.tflite_to_tosa.options import integers_of
from dinfer.compiler.lowering.tflite_to_tosa.quantized import is_unsigned
from dinfer.compiler.lowering.tflite_to_tosa.table import formula
from dinfer.compiler.lowering.tflite_to_tosa.tables import rounded
from dinfer.compiler.lowering.tosa import TosaBuilder, Value, movement
from dinfer.compiler.lowering.tosa.resize import resize
from dinfer.ir.graph import Array, Layer

_HALF = Fraction(1, 2)
_LONGEST_SIDE = 2**16
_PIXEL = 1024
"""For signed integers, LiteRT counts places in such parts of a pixel."""


@formula("RESIZE_BILINEAR")
def bilinear(builder: TosaBuilder, layer: Layer) -> Value:
    x, sizes, steps = _operands(builder, layer)
    centers = layer.attributes.get("half_pixel_centers")
    if centers and layer.attributes.get("align_corners"):
        raise Refusal("it has both align_corners and half_pixel_centers")
    if x.is_float or is_unsigned(builder, layer.inputs[0]):
        halves = [step / 2 for step in steps]
    else:  # the rounding of the step adds up along a row, to many steps of the result
        parts = [math.floor(step * _PIXEL + _HALF) for step in steps]
        steps, halves = [Fraction(n, _PIXEL) for n in parts], [Fraction(n // 2, _PIXEL) for n in parts]
    starts = [half - _HALF if centers else Fraction(0) for half in halves]
    return resize(x, sizes, "BILINEAR", list(zip(steps, starts, strict=True)))


@formula("RESIZE_NEAREST_NEIGHBOR")
def nearest(builder: TosaBuilder, layer: Layer) -> Value:
    """LiteRT finds pixels in float32. They are gathered if RESIZE, which is exact, would take others."""
    x, sizes, steps = _operands(builder, layer)
    corners, centers = (bool(layer.attributes.get(name)) for name in ("align_corners", "half_pixel_centers"))
    places = [(step, centers * step / 2 - (0 if corners else _HALF)) for step in steps]
    pixels, is_exact = [], True
    for old, new, (step, start) in zip(x.shape[1:3], sizes, places, strict=True):
        spacing = np.float32(step.numerator) / np.float32(step.denominator)
        found = (np.arange(new, dtype=np.float32) + centers / 2) * spacing
        pixels.append((rounded(found) if corners else found).astype(np.int64).clip(0, old - 1))
        is_exact &= np.array_equal(pixels[-1], _nearest_pixels(step, start, new).clip(0, old - 1))
    if is_exact:
        with suppress(Refusal):  # gathering has none of RESIZE's limits
            return resize(x, sizes, "NEAREST", places)
    return movement.take(movement.take(x, pixels[0], 1), pixels[1], 2)


def _nearest_pixels(step: Fraction, start: Fraction, count: int) -> Array:
    unit = 2 * math.lcm(step.denominator, start.denominator)
    return (np.arange(count) * int(step * unit) + int((start + _HALF) * unit)) // unit


def _operands(builder: TosaBuilder, layer: Layer) -> tuple[Value, tuple[int, int], list[Fraction]]:
    """The image, its new size, and the distance between two samples along each axis."""
    x = builder.read(layer.inputs[0])
    (_, *old, _), (height, width) = x.shape, integers_of(builder, layer.inputs[1], "size")
    if min(height, width) < 1:
        raise ValueError(f"it resizes to {height} by {width}")
    if max(height, width) > _LONGEST_SIDE:
        raise Refusal(f"it resizes to {height} by {width}, and the limit is {_LONGEST_SIDE} a side")
    corners = layer.attributes.get("align_corners")
    axes = zip(old, (height, width), strict=True)
    return (
        x,
        (height, width),
        [Fraction(a - 1, b - 1) if corners and b > 1 else Fraction(a, b) for a, b in axes],
    )
