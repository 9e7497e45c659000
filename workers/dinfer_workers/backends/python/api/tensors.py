"""A named array."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.python.api import dlpack
from dinfer_workers.backends.python.api.datatypes import NUMBERS, as_byte_strings
from dinfer_workers.backends.python.api.errors import TritonModelException


class Tensor:
    """It shares the array's memory. Strings, and an array that is not contiguous, are read at once."""

    __slots__ = ("_array", "_name", "_sent")

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not isinstance(numpy_array, np.ndarray) or not isinstance(name, str):
            raise TypeError(
                "A Tensor takes a name and a NumPy array, "
                f"not {type(name).__name__} and {type(numpy_array).__name__}."
            )
        if not name:
            raise TritonModelException("A tensor's name cannot be empty.")
        self._name = name
        self._array = self._sent = np.asarray(numpy_array, order="C")
        if numpy_array.dtype.kind in "OS":
            self._sent = as_byte_strings(self._array)
        elif numpy_array.dtype not in NUMBERS:
            hint = " For text, use dtype=object." if numpy_array.dtype.kind == "U" else ""
            raise TritonModelException(f"The tensor {name!r} cannot have the type {numpy_array.dtype}.{hint}")

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return NUMBERS[self._sent.dtype]

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return dlpack.to_capsule(self._array)

    @staticmethod
    def from_dlpack(name: str, tensor: Any) -> "Tensor":
        array = dlpack.from_capsule(tensor)
        return Tensor(name, array if array.flags.writeable else array.copy())

    def __dlpack__(self, stream: Any = None, **_options: Any) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


def tensors_of(arrays: Mapping[str, Array]) -> list[Tensor]:
    """The core's views are copied, since models change them, and keeping one would hold shared memory."""
    tensors = []
    for name, array in arrays.items():
        tensor = Tensor.__new__(Tensor)
        tensor._name, tensor._array = name, array.copy()
        tensor._sent = array if array.dtype.hasobject else tensor._array
        tensors.append(tensor)
    return tensors


def arrays_of(tensors: Iterable[Tensor]) -> dict[str, Array]:
    return {tensor._name: tensor._sent for tensor in tensors}


def listed(tensors: Iterable[Tensor], what: str) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TritonModelException(f"{what} must be a list of Tensors, not one Tensor.")
    checked = list(tensors)
    for each in checked:
        if not isinstance(each, Tensor):
            raise TritonModelException(f"{what} must be Tensors, not {type(each).__name__}.")
    return checked
