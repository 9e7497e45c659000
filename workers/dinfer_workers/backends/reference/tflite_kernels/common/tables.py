"""Functions of one quantized operand, as tables."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import round_half_away, saturate
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels.common.operands import Quantized, all_quantized

Function: TypeAlias = Callable[[Array], Array]

_SEGMENTS = 512


def tabulated(source: Quantized, result: Quantized, function: Function) -> Kernel:
    """`function`, from centred values to centred values, is worked out once for every possible value."""
    index_type = np.dtype(f"u{source.dtype.itemsize}")

    @cache
    def table() -> Array:
        every_value = np.arange(np.iinfo(index_type).max + 1, dtype=index_type).view(source.dtype)
        return result.store(function(source.centred(every_value)))

    return lambda data: table().take(data.view(index_type))


def sampled(site: Site, function: Function) -> Kernel:
    """A function of float32, sampled at every 8-bit value or interpolated between 16-bit ones."""
    source, result = all_quantized(site.input(0), site.output)
    step, result_step = np.float32(source.scale), np.float32(result.scale)

    def of_bytes(values: Array) -> Array:
        steps = function(values.astype(np.float32) * step) * (1 / result_step)
        return round_half_away(steps.clip(-256, 256))

    def of_words(values: Array) -> Array:
        span = result_step * 32767 - result_step * -32768
        return interpolate(segment_ends(function, step * -32768, step * 32767, span), values)

    return tabulated(source, result, of_words if source.dtype == np.int16 else of_bytes)


@cache
def c_function(name: str) -> Function:
    """The C library's function of a float, such as `erfcf`. It is slow, and only for filling tables.

    LiteRT fills its own with these, and they are not correctly rounded: their last bit can move an entry.
    """
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
    return np.vectorize(function, otypes=[np.float32])


def segment_ends(function: Function, first: np.floating, last: np.floating, span: np.floating) -> Array:
    """A table for `interpolate`, whose 2**16 possible results cover `span`, in the precision given."""
    width = (last - first) / _SEGMENTS
    places = first + np.arange(_SEGMENTS + 1, dtype=width.dtype) * width

    def steps(at: Array) -> Array:
        return np.asarray(function(at) * (2**16 / span)).clip(-(2**100), 2**100)

    exact, middles = steps(places), round_half_away(steps(places[:-1] + width / 2))
    starts = round_half_away(exact[:-1])
    # Each segment's start takes up half of the error at its middle.
    starts -= round_half_away((round_half_away((starts + exact[1:]) / 2) - middles) / 2)
    return saturate(np.append(starts, round_half_away(steps(np.array([last])))), 16).astype(np.int64)


def interpolate(table: Array, values: Array) -> Array:
    """The upper nine bits of a 16-bit value choose a segment, and the lower seven a place along it."""
    segments = (values >> 7) + _SEGMENTS // 2
    slopes = np.diff(table).astype(np.int16)  # LiteRT's wrap around too
    found: Array = (table[segments] + ((slopes[segments] * (values & 127) + 64) >> 7)).astype(np.int16)
    return found.astype(np.int64)
