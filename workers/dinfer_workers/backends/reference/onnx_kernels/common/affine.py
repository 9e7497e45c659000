"""ONNX's quantization: real = (integer - zero) × scale, in float32, with ties rounded to even."""

from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.products import exact_float_type

LARGEST_CENTRED_BYTE = 255


def scalar(parameter: Array | None) -> Array:
    """A scale or a zero point that must be one number. One that is left out is 0."""
    return np.asarray(0 if parameter is None else parameter.item(), np.float32)


def centred(data: Array, zero: Array | None, dtype: np.dtype[Any] | type = np.float32) -> Array:
    result = data.astype(dtype)
    if zero is not None:
        result -= zero.astype(dtype)
    return result


def dequantize(data: Array, scale: Array, zero: Array | None) -> Array:
    """With one scale for the whole tensor."""
    return np.asarray(centred(data, scalar(zero)) * scalar(scale))


def to_integers(steps: Array, zero: Array | None, dtype: np.dtype[Any]) -> Array:
    """Rounds, adds the zero point and saturates. NaN becomes the lowest value, as in onnxruntime."""
    limits, result = np.iinfo(dtype), np.asarray(np.rint(steps))
    if zero is not None:
        result += zero.astype(result.dtype)
    np.fmax(result, limits.min, out=result)
    return np.asarray(np.minimum(result, limits.max, out=result), dtype)


def quantize(data: Array, scale: Array, zero: Array | None, dtype: np.dtype[Any]) -> Array:
    """With one scale for the whole tensor."""
    return to_integers(data / scalar(scale), scalar(zero), dtype)


def quantize_dynamically(data: Array) -> tuple[Array, Array, Array]:
    """uint8 over the data's own range, with its scale and zero point."""
    low, high, dtype = data.min(initial=0), data.max(initial=0), np.dtype(np.uint8)
    scale = np.asarray((high - low) / np.float32(255) if high != low else 1, np.float32)
    zero = to_integers(-low / scale, None, dtype)
    return quantize(data, scale, zero, dtype), scale, zero


def exact_rows(rows: Array) -> Array:
    """Centred weights, one output a row, as floats in which their products with bytes sum exactly."""
    return rows.astype(exact_float_type(rows, LARGEST_CENTRED_BYTE))


def exact_matrix(weights: Array, zero: Array | None) -> Array:
    """The right side of an integer product. It may have a zero point for each column."""
    matrix = centred(weights, per_column(zero), np.int16)
    columns = matrix[None] if matrix.ndim == 1 else matrix.swapaxes(-2, -1)
    rows = columns.reshape(-1, columns.shape[-1]) if columns.size else np.zeros((0, 0), np.int16)
    return matrix.astype(exact_float_type(rows, LARGEST_CENTRED_BYTE))


def integer_product(left: Array, zero: Array | None, matrix: Array) -> Array:
    """In int32. `left` may have a zero point for each row, and `matrix` is from `exact_matrix`."""
    return np.asarray(centred(left, per_row(zero), matrix.dtype) @ matrix, np.int32)


def per_row(parameter: Array | None) -> Array:
    if parameter is None or parameter.size == 1:
        return scalar(parameter)
    return parameter[:, None] if parameter.ndim == 1 else parameter


def per_column(parameter: Array | None) -> Array:
    return scalar(parameter) if parameter is None or parameter.size == 1 else parameter
