"""Values from one type to another. Only rounding may change a value; anything more is an error."""

import math
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.graph import STRING, Array, Quantization, TensorInfo
from dinfer.ir.graph.strings import map_to_bytes

DType: TypeAlias = np.dtype[Any]

MAX_BYTES = 1 << 31

_TRUTH = {b"true": 1.0, b"false": 0.0}
_EXACT_IN_FLOAT64 = 2.0**53


class BadFile(Exception):
    """What is wrong with a file, worded to follow its name: "holds no tensor"."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class BadValue(Exception):
    """What is wrong with one value, worded to follow it: "is not a number"."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class DoesNotFit(BadValue):
    """A good number that an integer type cannot hold, as a real value for a quantized tensor would be."""


def type_name(dtype: DType) -> str:
    return "string" if dtype.kind in "OSUT" else dtype.name


def is_whole(dtype: DType) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def is_quantized(info: TensorInfo) -> bool:
    return info.quantization is not None and info.dtype is not None and is_whole(info.dtype)


def convert(array: Array, dtype: DType) -> Array:
    if (array.dtype.kind in "OSUT") != (dtype == STRING) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise BadFile(f"holds {type_name(array.dtype)} values; expected {type_name(dtype)}")
    if dtype == STRING:
        return map_to_bytes(array)
    if array.dtype == dtype:
        return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array
    if array.dtype.kind == "V" or array.dtype == np.float16:
        array = array.astype(np.float32)
    if is_whole(dtype):
        _check_whole(array, dtype)
        return array.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    _refuse(np.isfinite(array) & ~np.isfinite(converted), f"is too large for {dtype}")
    return converted


def parse(tokens: Sequence[bytes], dtype: DType) -> Array:
    """Numbers as text spells them. `1.0` and `1e3` are whole numbers; `true` and `false` are 1 and 0."""
    if dtype.kind == "c":
        return np.array([_number(index, token, complex) for index, token in enumerate(tokens)], dtype)
    try:
        if b"_" in b"".join(tokens):  # Python's float allows 1_000
            raise ValueError
        numbers = np.fromiter(map(float, tokens), np.float64, len(tokens))
    except ValueError:
        numbers = np.array([_number(index, token, float) for index, token in enumerate(tokens)], np.float64)
    for index in np.flatnonzero(np.isinf(numbers)).tolist():
        if b"inf" not in tokens[index].lower():
            raise BadValue(index, f"is too large for {dtype}")
    if not is_whole(dtype) or dtype.itemsize < 8:
        return convert(numbers, dtype)
    large = np.isfinite(numbers) & (np.abs(numbers) >= _EXACT_IN_FLOAT64)
    whole = convert(np.where(large, 0, numbers), dtype)
    low, high = _limits(dtype)
    for index in np.flatnonzero(large).tolist():
        exact = Decimal(tokens[index].decode())
        if exact != int(exact) or not low <= exact <= high:
            raise DoesNotFit(index, f"is not a whole number in the range of {dtype}, {low} to {high}")
        whole[index] = int(exact)
    return whole


def parse_plain(text: bytes, dtype: DType) -> Array | None:
    """As `parse` and three times as fast, for decimal numbers between spaces. None leaves it to `parse`.

    NumPy reads long doubles with the C library, and doubles with Python's slower code. That is one more
    rounding, which only the last bit of a float64 could show.
    """
    if dtype == np.float64 or dtype.kind == "c" or text.translate(None, b"0123456789+-.eE "):
        return None
    is_space = np.frombuffer(b" " + text, np.uint8) == ord(" ")
    try:
        with warnings.catch_warnings(action="error"):  # an older NumPy only warns of text that it left
            numbers = np.fromstring(text, np.longdouble, sep=" ").astype(np.float64)
        all_read = numbers.size == np.count_nonzero(is_space[:-1] > is_space[1:])
        return convert(numbers, dtype) if all_read and (np.abs(numbers) < _EXACT_IN_FLOAT64).all() else None
    except (ValueError, Warning, BadValue):
        return None


def quantize(real: Array, info: TensorInfo) -> Array:
    """As TFLite's QUANTIZE: halves round away from zero, and what is out of range saturates."""
    assert info.dtype is not None
    steps = _in_steps(real, info)
    _refuse(np.isnan(steps), "cannot be quantized")
    return np.asarray(np.clip(steps, *_limits(info.dtype))).astype(info.dtype)


def count_saturated(real: Array, info: TensorInfo) -> int:
    """One step too far does not count: a range of -1 to 1 is commonly stored as -128 to 127 of 128."""
    assert info.dtype is not None
    steps, (low, high) = _in_steps(real, info), _limits(info.dtype)
    return int(np.count_nonzero((steps < low - 1) | (steps > high + 1)))


def dequantize(stored: Array, info: TensorInfo) -> Array:
    """The real values of a quantized tensor. Any other is given back as it is."""
    if info.quantization is None or not is_whole(stored.dtype):
        return stored
    scales, zero_points = _parameters(info.quantization, stored.ndim)
    return np.asarray((stored.astype(np.float64) - zero_points) * scales, real_type(info))


def real_type(info: TensorInfo) -> DType:
    """A float that tells all the steps of a quantized tensor apart."""
    return np.dtype(np.float64 if info.dtype is not None and info.dtype.itemsize > 2 else np.float32)


def _in_steps(real: Array, info: TensorInfo) -> Array:
    assert info.quantization is not None
    scales, zero_points = _parameters(info.quantization, real.ndim)
    with np.errstate(all="ignore"):
        steps = np.asarray(real / scales.astype(real.dtype), np.float64)
    return np.asarray(np.trunc(steps + np.copysign(0.5, steps)) + zero_points)


def _parameters(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    per_axis = len(quantization.scales) > 1
    shape = [-1 if per_axis and axis == (quantization.axis or 0) else 1 for axis in range(rank)]
    return np.reshape(quantization.scales, shape), np.reshape(quantization.zero_points or 0, shape)


def _number(index: int, token: bytes, kind: type[float] | type[complex]) -> float | complex:
    if (truth := _TRUTH.get(token.lower())) is not None:
        return truth
    try:
        return kind(token.decode("ascii").replace("_", "?"))
    except ValueError:
        raise BadValue(index, "is not a number" + ("" if token.isascii() else " in plain ASCII")) from None


def _limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":  # a boolean is a byte, and any but 0 is true
        return 0, 255
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if dtype.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _check_whole(array: Array, dtype: DType) -> None:
    low, high = _limits(dtype)
    if array.dtype.kind == "f":
        fractions = ~np.isfinite(array) | (array != np.trunc(array))
        _refuse(fractions, f"is not a whole number, as {dtype} needs", DoesNotFit)
        outside = (array < low) | (array >= math.ldexp(1, high.bit_length()))  # `high` may be no float
    else:
        outside = (array < low) | (array > high) if array.dtype.kind != "b" else np.asarray(False)
    _refuse(outside, f"is outside the range of {dtype}, {low} to {high}", DoesNotFit)


def _refuse(wrong: Array, problem: str, kind: type[BadValue] = BadValue) -> None:
    if wrong.any():
        raise kind(int(np.argmax(wrong)), problem)
