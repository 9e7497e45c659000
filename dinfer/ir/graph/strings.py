"""String tensors as bytes: each element is a 4-byte little-endian length, then its bytes."""

import math
import struct

import numpy as np

from dinfer.errors import InputError
from dinfer.ir.graph.tensor import STRING, Array, Shape

_LENGTH = struct.Struct("<I")


def as_bytes(element: object) -> bytes:
    if isinstance(element, str):
        return element.encode(errors="surrogateescape")
    if isinstance(element, bytes):
        return bytes(element)
    raise InputError(f"A string tensor holds str or bytes, not {type(element).__name__}.")


def map_to_bytes(array: Array) -> Array:
    return string_array([as_bytes(element) for element in array.flat], array.shape)


def map_to_text(array: Array) -> Array:
    """For ONNX engines, whose strings are UTF-8 text."""
    try:
        return string_array([as_bytes(element).decode() for element in array.flat], array.shape)
    except UnicodeDecodeError as error:
        raise InputError(f"The strings of an ONNX model must be UTF-8: {error}.") from None


def string_array(elements: list[bytes] | list[str], shape: Shape) -> Array:
    array = np.empty(len(elements), STRING)
    array[:] = elements
    return array.reshape(shape)


def pack_strings(array: Array) -> bytes:
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(as_bytes, array.flat))


def unpack_strings(data: bytes | memoryview, shape: Shape) -> Array:
    """Raises ValueError unless `data` holds exactly the elements of `shape`."""
    count = math.prod(shape)
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(bytes(data[start:end]))
    if len(elements) != count or end != len(data):
        raise ValueError(f"expected {count} length-prefixed strings, which its {len(data)} bytes are not")
    return string_array(elements, shape)
