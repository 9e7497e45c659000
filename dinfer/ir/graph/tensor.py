"""What is known of a tensor before it has a value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Dim: TypeAlias = int | str | None
"""A size, the name of a free dimension, or None for a free dimension with no name."""

STRING = np.dtype(object)


@dataclass(frozen=True, slots=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair for the tensor or one per index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True, slots=True)
class Normalization:
    """real = (pixel * scale - mean) / std, for pixels of 0 to 255. Each is one number, or one a channel."""

    scale: tuple[float, ...] = (1.0,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def damaged(cls) -> "Normalization":
        """Stands for one that a file states but that cannot be read. It fits no image."""
        return cls(mean=(), std=())


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's description. A free dimension is None or a name, and an unknown `dtype` or rank is None."""

    name: str
    dtype: np.dtype[Any] | None = None
    """None when it is unknown, or when the value is not a tensor (a sequence, a map, a resource)."""
    shape: tuple[Dim, ...] | None = None
    """None when even the rank is unknown."""
    quantization: Quantization | None = None
    details: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What else the file said, as plain data that only the dialect reads."""
    optional: bool = field(default=False, repr=False)
    """Of a model's input: whether a caller may leave it out."""
    normalization: Normalization | None = field(default=None, compare=False, repr=False)
    """What the file states for an image that is given to this input. Running a model never applies it."""

    @property
    def static_shape(self) -> Shape | None:
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return cast(Shape, self.shape)

    @property
    def static_bytes(self) -> int | None:
        shape = self.static_shape
        return None if shape is None or self.dtype is None else math.prod(shape) * self.dtype.itemsize

    @property
    def can_cross(self) -> bool:
        """Whether a boundary may lie on this value: every engine can hand it over as a NumPy array."""
        return self.dtype is not None and self.dtype.type.__module__ == "numpy"

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(dim == size or type(dim) is not int for dim, size in zip(self.shape, shape, strict=True))


def format_shape(shape: Sequence[Dim] | None) -> str:
    if shape is None:
        return "[any shape]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"
