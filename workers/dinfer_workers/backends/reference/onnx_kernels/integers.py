"""Operators that onnx.reference gets wrong, or fails on, where whole numbers and fractions meet."""

from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated
from dinfer_workers.backends.reference.onnx_kernels.old_forms import binary


@kernel("OneHot", inputs=3)
def one_hot(site: Site) -> Kernel:
    # Indices and depth may be floats, which are truncated.
    of_integers = evaluated(site)
    return lambda indices, depth, values: of_integers(_whole(indices), _whole(depth).reshape(()), values)


def _whole(values: Array) -> Array:
    return values.astype(np.int64)


@kernel("Pow", inputs=2)
def power(site: Site) -> Kernel:
    plain = binary(site)

    def run(base: Array, exponent: Array) -> Any:
        if base.dtype.kind == exponent.dtype.kind == "i":
            # NumPy refuses a negative power of an integer. Truncated, it is 0 for all but 1 and -1.
            (powers,) = plain(base, np.abs(exponent))
            return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)
        return plain(base, exponent)

    return run
