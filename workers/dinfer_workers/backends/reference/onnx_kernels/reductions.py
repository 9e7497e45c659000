"""Reductions."""

from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated


@kernel("ReduceMean", inputs=(1, 2))
def reduce_mean(site: Site) -> Kernel:
    # The mean of nothing is 0, as in onnxruntime. NumPy gives NaN, and a warning that `errstate` lets by.
    of_something = evaluated(site)
    stated, keep = site.options.get("axes", ()), bool(site.options.get("keepdims", 1))
    by_default = () if site.options.get("noop_with_empty_axes") else None

    def run(data: Array, *rest: Array | None) -> Any:
        if data.size:
            return of_something(data, *rest)
        axes = tuple(rest[0].tolist()) if rest and rest[0] is not None else stated
        return data.sum(axes or by_default, data.dtype, keepdims=keep)

    return run


@kernel("ReduceLogSum", "ReduceLogSumExp", inputs=(1, 2))
def reduce_to_logarithm(site: Site) -> Kernel:
    # onnx.reference takes neither the integers that opsets below 28 allow, nor a scalar.
    in_floats, sums_powers = evaluated(site), site.layer.op_type.endswith("Exp")

    def run(data: Array, *rest: Array | None) -> Array:
        values = data.astype(np.float64) if data.dtype.kind in "iu" else data
        if not data.ndim:
            return np.asarray(values if sums_powers else np.log(values), data.dtype)
        return np.asarray(in_floats(values, *rest)[0], data.dtype)

    return run
