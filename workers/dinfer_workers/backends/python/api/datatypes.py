"""Triton's names and numbers for types, and its form of string tensors."""

import struct
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer.ir.graph.strings import pack_strings, string_array
from dinfer.runtime.wire.datatypes import CONFIG_TYPES, DTYPES

TRITON_STRING_TO_NUMPY: dict[str, Any] = {name: dtype.type for dtype, name in CONFIG_TYPES.items()}
TRITON_STRING_TO_NUMPY["TYPE_BOOL"] = bool

_IN_ORDER = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16".split()
NUMBERS = {DTYPES[name]: number for number, name in enumerate(_IN_ORDER, 1)}
_LENGTH = struct.Struct("<I")


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return next((dtype.type for dtype, number in NUMBERS.items() if number == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    return NUMBERS.get(DTYPES["BYTES"] if dtype.kind == "S" else dtype)


def as_byte_strings(array: Array) -> Array:
    """An element that is not bytes stands for its text."""
    elements = [bytes(each) if isinstance(each, bytes) else str(each).encode() for each in array.flat]
    return string_array(elements, array.shape)


def serialize_byte_tensor(input_tensor: Array) -> bytes | None:
    return pack_strings(as_byte_strings(input_tensor)) if input_tensor.dtype.kind in "OS" else None


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    data, elements, end = bytes(encoded_tensor), [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(data[start:end])
    if end > len(data):
        raise ValueError(f"The last string needs {end} bytes in all, and there are {len(data)}.")
    return string_array(elements, (len(elements),))
