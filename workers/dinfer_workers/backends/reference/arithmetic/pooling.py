"""Pooling. Padding takes no part in a maximum or a count."""

import math

import numpy as np

from dinfer.ir.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic.windows import Sliding, taps


def window_maxima(image: Array, size: Shape, sliding: Sliding) -> Array:
    lowest = np.iinfo(image.dtype).min if image.dtype.kind in "iu" else -math.inf
    return _reduce(np.maximum, sliding.windows(image, size, lowest))


def window_sums(image: Array, size: Shape, sliding: Sliding) -> Array:
    return _reduce(np.add, sliding.windows(image, size))


def window_counts(image: Array, size: Shape, sliding: Sliding) -> Array:
    """How many of the image's own elements each window covers. It broadcasts against the sums."""
    return window_sums(np.ones((1, *image.shape[1:-1], 1), image.dtype), size, sliding)


def _reduce(combine: np.ufunc, windows: Array) -> Array:
    rank = windows.ndim // 2 - 1
    if math.prod(windows.shape[1 + rank : -1]) > math.prod(windows.shape[1 : 1 + rank]):
        return np.asarray(combine.reduce(windows, tuple(range(1 + rank, 1 + 2 * rank)), windows.dtype))
    # With many small windows, a pass over the image per place is several times faster.
    first, *others = taps(windows)
    result = first.copy()
    for tap in others:
        combine(result, tap, out=result)
    return result
