"""Inputs for a model that has been given none to try."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dinfer.errors import BackendError, InputError, LimitError
from dinfer.ir.graph import STRING, Array, Shape, TensorInfo
from dinfer.ir.graph.strings import string_array

Tensors = Mapping[str, Array]

REFUSALS = (InputError, BackendError, LimitError)
"""An engine may report inputs that do not suit it as any of these."""

_FREE_SIZES = (16, 128, 224, 1)  # for a free dimension with no typical size
_MOST_VALUES = 1 << 27  # each is drawn as a double, in a gateway that is serving


def guesses(inputs: Sequence[TensorInfo], typical: Mapping[str, Shape]) -> Iterator[Tensors]:
    """In several sizes, of which the first that the model takes is to be used."""
    needed = [info for info in inputs if not info.optional]
    sizes = (tuple(typical.get(info.name, _guess(info, size)) for info in needed) for size in _FREE_SIZES)
    for shapes in (each for each in dict.fromkeys(sizes) if sum(map(math.prod, each)) <= _MOST_VALUES):
        yield {
            info.name: random_values(info.dtype, shape) for info, shape in zip(needed, shapes, strict=True)
        }


def random_values(dtype: np.dtype[Any] | None, shape: Shape) -> Array:
    """They are the same each time."""
    assert dtype is not None  # or the model would not be served
    uniform = np.asarray(np.random.default_rng(0).random(shape))
    if dtype == STRING:
        return string_array([b"%d" % (100 * value) for value in uniform.flat], shape)
    if dtype.kind in "iu" and dtype.itemsize <= 2:  # pixels, samples or quantized values
        return np.asarray(uniform * 15, dtype)
    if dtype.kind in "iub":  # only 0 and 1 are sure to be valid in what may be a mask or an index
        return np.asarray(uniform < 0.75, dtype)
    return np.asarray(uniform, dtype)


def _guess(info: TensorInfo, free_size: int) -> Shape:
    dims = (None,) if info.shape is None else info.shape
    return tuple(dim if isinstance(dim, int) else free_size if axis else 1 for axis, dim in enumerate(dims))
