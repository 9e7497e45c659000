"""Values on which engines and the reference kernels differ by more than rounding.

XNNPACK takes a subnormal number for zero, onnxruntime saturates an integer sum that NumPy wraps, and each
treats NaN, infinity and the sine of a huge angle in its own way.
"""

from collections.abc import Sequence

import numpy as np

from dinfer.ir.graph import Array

_LARGEST = 2**24  # up to which float32 holds every whole number


def computes_with_extremes(operands: Sequence[Array], results: Sequence[Array]) -> bool:
    """A layer that only picks from its operands, as a slice or a join does, computes nothing."""
    if not any(map(_has_extremes, (*operands, *results))):
        return False
    for result in results:
        alike = [operand.ravel() for operand in operands if operand.dtype == result.dtype]
        if not alike or not np.isin(result, np.concatenate(alike)).all():
            return True
    return False


def _has_extremes(array: Array) -> bool:
    if array.dtype.kind not in "fiu":
        return False
    if not -_LARGEST <= float(array.min(initial=0)) <= float(array.max(initial=0)) <= _LARGEST:
        return True
    return array.dtype.kind == "f" and bool(((array != 0) & (abs(array) < np.finfo(np.float32).tiny)).any())
