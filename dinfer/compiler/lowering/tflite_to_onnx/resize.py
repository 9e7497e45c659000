"""Resizing images. LiteRT resamples stored values, and never rescales them."""

from collections.abc import Sequence

import numpy as np

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx import windows
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.convolution import finished
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Size, Value, at_least
from dinfer.compiler.lowering.tflite_to_onnx.quantization import dequantized, is_quantized
from dinfer.compiler.lowering.tflite_to_onnx.table import rule

# For int8, LiteRT holds the spacing of samples as a multiple of one over this.
_ONE = 1 << 10


@rule("RESIZE_BILINEAR")
def bilinear(b: OnnxBuilder) -> Value:
    corners, centers = b.option("align_corners"), b.option("half_pixel_centers")
    if corners and centers:
        raise Refusal("align_corners and half_pixel_centers exclude each other")
    data, lengths = dequantized(windows.image(b, 0), b.result), _lengths(b)
    factors = _whole_factors(data, lengths)
    is_exact = factors and not corners and not any(_ONE // 2 % factor for factor in factors)
    if is_quantized(b.result) and b.result.dtype == np.int8 and not is_exact:
        for axis, length in enumerate(lengths, start=2):
            data = _interpolated(data, axis, _fixed_point_places(b, data.size(axis), length))
        return finished(b, data)
    mode = "align_corners" if corners else "half_pixel" if centers else "asymmetric"
    return finished(b, _resized(data, lengths, mode="linear", coordinate_transformation_mode=mode))


@rule("RESIZE_NEAREST_NEIGHBOR")
def nearest(b: OnnxBuilder) -> Value:
    corners, centers = b.option("align_corners"), b.option("half_pixel_centers")
    data, lengths = windows.image(b, 0), _lengths(b)
    factors = _whole_factors(data, lengths)
    if factors and not corners and (centers or all(factor.bit_count() == 1 for factor in factors)):
        repeating = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resized(data, lengths, **repeating).channels_last()
    # Otherwise float rounding decides between two neighbours, so the places are reckoned as LiteRT does.
    for axis, length in enumerate(lengths, start=2):
        old = data.size(axis)
        span, gaps = (_scalar(b, size).cast(np.float32) for size in _span_and_gaps(b, old, length))
        counts = _count(b, length).cast(np.float32)
        places = (counts + 0.5 if centers else counts) * (span / gaps)
        places = places + 0.5 if corners else places
        data = data.op("Gather", places.cast(np.int64).op("Min", [old - 1]), axis=axis)
    return data.channels_last()


def _lengths(b: OnnxBuilder) -> list[Size]:
    height, width = lengths = b.stored(1).entries()
    if any(isinstance(length, int) and length < 1 for length in lengths):
        raise Refusal(f"it resizes to {height} by {width}")
    return lengths


def _whole_factors(data: Value, lengths: Sequence[Size]) -> list[int] | None:
    pairs = zip(data.dims[2:], lengths, strict=True)
    factors = [new // old for old, new in pairs if old and isinstance(new, int) and not new % old]
    return factors if len(factors) == 2 else None


def _resized(data: Value, lengths: Sequence[Size], **attributes: str) -> Value:
    if factors := _whole_factors(data, lengths):
        return data.op("Resize", None, np.array([1, 1, *factors], np.float32), **attributes)
    # With `axes` in place of the first two sizes, onnxruntime fails to move a transpose past it.
    return data.op("Resize", None, None, [data.size(0), data.size(1), *lengths], **attributes)


def _span_and_gaps(b: OnnxBuilder, old: Size, new: Size) -> tuple[Size, Size]:
    """Their ratio is the spacing of the samples."""
    if not b.option("align_corners"):
        return old, new
    gaps = at_least(new - 1, 1)
    return old - (new - gaps), gaps  # a single sample spans the whole


def _scalar(b: OnnxBuilder, size: Size) -> Value:
    return size.squeeze([0]) if isinstance(size, Value) else b.constant(np.array(size, np.int64))


def _count(b: OnnxBuilder, length: Size) -> Value:
    return b.op("Range", 0, _scalar(b, length), 1)


def _fixed_point_places(b: OnnxBuilder, old: Size, new: Size) -> Value:
    """Their error adds up along a row, to many steps of the result, so it is part of the operator."""
    span, gaps = _span_and_gaps(b, old, new)
    spacing = (span * _ONE + gaps // 2) // gaps
    start = spacing // 2 - _ONE // 2 if b.option("half_pixel_centers") else 0
    places = (_count(b, new) * [spacing] + [start]).op("Max", 0).op("Min", [(old - 1) * _ONE])
    return places.cast(np.float32) / _ONE


def _interpolated(data: Value, axis: int, places: Value) -> Value:
    floor = places.op("Floor")
    below, above = (data.op("Gather", side.cast(np.int64), axis=axis) for side in (floor, places.op("Ceil")))
    return below + (above - below) * (places - floor).unsqueeze(
        [other for other in range(4) if other != axis]
    )
