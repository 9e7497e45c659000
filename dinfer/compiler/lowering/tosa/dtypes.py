"""TOSA's element types, as NumPy holds them."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
BOOL, INT8, INT16, INT32, FLOAT16, FLOAT32 = map(np.dtype, ("?", "i1", "i2", "i4", "f2", "f4"))
INT48 = np.dtype(np.int64)
"""The sums and the bias of a layer with int16 data."""
