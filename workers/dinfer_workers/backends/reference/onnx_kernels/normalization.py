"""Normalizations whose older forms onnx.reference gets wrong without an error."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.evaluator import evaluated, opset


@kernel("BatchNormalization", inputs=5, outputs=None)
def batch_normalization(site: Site) -> Kernel:
    """Below opset 14, onnx.reference mixes the batch's own statistics in, as if it were training."""
    if opset(site) >= 14:
        return evaluated(site)
    training = any(site.layer.outputs[1:]) or (opset(site) < 7 and not site.options.get("is_test"))
    require(not training, "training mode below opset 14 is not implemented")
    epsilon = site.options.get("epsilon", 1e-5)

    def run(data: Array, *parameters: Array) -> Array:
        scale, bias, mean, variance = (
            values.reshape(values.shape + (1,) * (data.ndim - 1 - values.ndim)) for values in parameters
        )
        return np.asarray((data - mean) * (scale / np.sqrt(variance + epsilon)) + bias, data.dtype)

    return run


@kernel("Softmax", "LogSoftmax", "Hardmax", inputs=1)
def softmax(site: Site) -> Kernel:
    """Below opset 13 these work on all the axes from `axis` on, as one, and `axis` defaults to 1."""
    if opset(site) >= 13:
        return evaluated(site)
    axis = site.options.get("axis", 1)
    along_rows = evaluated(site.with_options({"axis": -1}))

    def run(data: Array) -> Any:
        start = normalize_axis_index(axis, data.ndim)
        (rows,) = along_rows(data.reshape(math.prod(data.shape[:start]), math.prod(data.shape[start:])))
        return rows.reshape(data.shape)

    return run
