"""The files of raw values that a config.pbtxt names."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dinfer.errors import ModelError
from dinfer.ir.graph import STRING, Array, Shape
from dinfer.ir.graph.strings import unpack_strings
from dinfer.runtime.wire.datatypes import DATATYPES


def read_raw(path: Path, dtype: np.dtype[Any], shape: Shape, what: str) -> Array:
    """As in Triton, a file of numbers may be longer than its tensor."""
    if not path.is_file():
        raise ModelError(f"The {what} {path} is missing, or is not a regular file.")
    wanted = math.prod(shape) * dtype.itemsize
    try:
        with path.open("rb") as file:
            data = file.read(-1 if dtype == STRING else min(wanted, path.stat().st_size))
        if dtype == STRING:
            return unpack_strings(data, shape)
        if len(data) < wanted:
            raise ValueError(f"{DATATYPES[dtype]} {list(shape)} takes {wanted} bytes, but it has {len(data)}")
        return np.frombuffer(data, dtype).reshape(shape)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ModelError(f"The {what} {path} is invalid: {str(error).rstrip('.')}.") from None
