"""Arrays to and from DLPack's capsules. NumPy does the work, except that it does not know bfloat16."""

import ctypes
from typing import Any

import numpy as np

from dinfer.ir.graph import STRING, Array
from dinfer.runtime.wire.datatypes import DTYPES
from dinfer_workers.backends.python.api.errors import TritonModelException

CPU = (1, 0)
_UNSIGNED, _BFLOAT = 1, 4


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Producer:
    """NumPy takes a capsule only from an object that gives one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU


def to_capsule(array: Array) -> Any:
    if array.dtype == STRING or array.dtype.kind == "S":
        raise TritonModelException("DLPack has no type for a tensor of strings.")
    if not array.flags.writeable:  # a capsule cannot say so
        array = array.copy()
    if array.dtype != DTYPES["BF16"]:
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _header_of(capsule).type_code = _BFLOAT
    return capsule


def from_capsule(source: Any) -> Array:
    """`source` may also be an object with `__dlpack__`."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    header = _header_of(capsule)
    if is_bfloat := header.type_code == _BFLOAT:
        header.type_code = _UNSIGNED
    try:
        array = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError) as error:
        raise TritonModelException(
            f"A tensor must be in the CPU's memory, and of a type that the protocol has: {error}"
        ) from None
    return array.view(DTYPES["BF16"]) if is_bfloat else array


def _header_of(capsule: Any) -> _Header:
    try:
        return _Header.from_address(_pointer_of(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            f"Expected a DLPack capsule that has not been used, not {type(capsule).__name__}."
        ) from None
