"""Arrays as row-major, little-endian bytes."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from dinfer.ir.graph import STRING, Array, format_shape
from dinfer.ir.graph.strings import pack_strings, unpack_strings


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype == STRING else dtype.name


@cache
def parse_dtype(name: str) -> np.dtype[Any]:
    if name == "string":
        return STRING
    scalar = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    if not isinstance(scalar, type) or not re.fullmatch(r"bool|(u?int|b?float|complex)\d\w*", name):
        raise ValueError(f"the type {name!r} is unknown")
    return np.dtype(scalar)


def contiguous(value: Any) -> Array:
    """For the core, as is the next."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__} cannot leave its process")
    return np.asarray(value, order="C")


def size_of(strings: Array) -> int:
    return sum(len(each) for each in strings.flat if isinstance(each, bytes | str))


def to_buffer(array: Array) -> memoryview:
    """Without a copy, where the array is contiguous."""
    if array.dtype == STRING:
        return memoryview(pack_strings(array))
    if array.dtype.isbuiltin == 1 and array.size and (view := array.data).c_contiguous:
        return view.cast("B")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def from_buffer(data: bytes | memoryview, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """A view of `data`. Raises ValueError unless that is exactly as long as the type and shape imply."""
    if shape and min(shape) < 0:
        raise ValueError(f"the shape {format_shape(shape)} has a negative size")
    if dtype == STRING:
        return unpack_strings(data, tuple(shape))
    expected = math.prod(shape) * dtype.itemsize
    if len(data) != expected:
        raise ValueError(f"expected {expected} bytes for {dtype} {format_shape(shape)}, but got {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape)
