"""Hybrid layers: float activations, quantized row by row as they arrive, times 8-bit weights."""

from dataclasses import dataclass

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import round_half_away
from dinfer_workers.backends.reference.arithmetic.products import exact_float_type

LARGEST_STEP = 255
"""No quantized activation is further than this from its zero point."""


@dataclass(frozen=True, slots=True)
class QuantizedRows:
    steps: Array
    """Whole numbers in float32: the int8 values less their row's zero point."""
    scales: Array
    """One per row, in float32, with a last axis of length 1."""

    def times(self, matrix: Array, weight_scales: Array | float) -> Array:
        """The product with a `weight_matrix` that has one scale, or one per unit, in float32."""
        sums = (self.steps @ matrix).astype(np.float32, copy=False)
        product: Array = sums * (self.scales * np.asarray(weight_scales, np.float32))
        return product


def weight_matrix(weights: Array) -> Array:
    """From units by depth, to depth by units in a float type in which the sums are exact.

    Old converters labelled these weights uint8, but their bytes are int8 all the same.
    """
    signed = (weights.view(np.int8) if weights.dtype == np.uint8 else weights).astype(np.int16)
    return signed.astype(exact_float_type(signed, LARGEST_STEP)).T


def quantize_rows(data: Array, asymmetric: bool) -> QuantizedRows:
    """Each row, along the last axis, gets a scale of its own. A row of zeros gets the scale 1."""
    return _asymmetric(data) if asymmetric else _symmetric(data)


def _symmetric(data: Array) -> QuantizedRows:
    peaks = np.abs(data).max(axis=-1, keepdims=True, initial=0)
    peaks[peaks == 0] = 127
    return QuantizedRows(round_half_away(data * (127 / peaks)).clip(-127, 127), peaks / 127)


def _asymmetric(data: Array) -> QuantizedRows:
    low = data.min(axis=-1, keepdims=True, initial=0).astype(np.float64)
    high = data.max(axis=-1, keepdims=True, initial=0).astype(np.float64)
    scales = np.where(low == high, 1, (high - low) / 255)
    low, high = low / scales, high / scales
    # The zero point is reckoned from the end at which that loses less precision.
    zeros = round_half_away(np.where(128 - low < 127 + high, -128 - low, 127 - high)).clip(-128, 127)
    scales, zeros = scales.astype(np.float32), zeros.astype(np.float32)
    return QuantizedRows(round_half_away(data * (1 / scales)).clip(-128 - zeros, 127 - zeros), scales)
