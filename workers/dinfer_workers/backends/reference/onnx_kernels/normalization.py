"""Normalizations that onnx.reference lacks, or whose older forms it gets wrong without an error."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated, opset
from dinfer_workers.backends.reference.onnx_kernels.common.operands import widened


@kernel("BatchNormalization", inputs=5, outputs=None)
def batch_normalization(site: Site) -> Kernel:
    """Training mode only from opset 14."""
    # Below opset 14, onnx.reference mixes the batch's own statistics in, as if it were training.
    if site.options.get("training_mode"):
        return evaluated(site)
    training = any(site.layer.outputs[1:]) or (opset(site) < 7 and not site.options.get("is_test"))
    require(not training, "training mode below opset 14 is not implemented")
    epsilon = site.options.get("epsilon", 1e-5)

    def run(data: Array, *parameters: Array) -> Array:
        scale, bias, mean, variance = (
            widened(values).reshape(values.shape + (1,) * (data.ndim - 1 - values.ndim))
            for values in parameters
        )
        result = (widened(data) - mean) * (scale / np.sqrt(variance + epsilon))
        result += bias
        return np.asarray(result, data.dtype)

    return run


@kernel("GroupNormalization", inputs=3)
def group_normalization(site: Site) -> Kernel:
    groups, epsilon = site.option("num_groups"), site.options.get("epsilon", 1e-5)
    require(groups > 0, "its number of groups is not positive")

    def run(data: Array, *parameters: Array) -> Array:
        batch, channels, *lengths = data.shape
        grouped = widened(data).reshape(batch, groups, channels // groups, math.prod(lengths))
        centred = grouped - grouped.mean((2, 3), keepdims=True)
        normal = centred / np.sqrt((centred * centred).mean((2, 3), keepdims=True) + epsilon)
        scale, bias = (widened(values).reshape(groups, -1, 1) for values in parameters)
        return np.asarray(normal * scale + bias, data.dtype).reshape(data.shape)

    return run


@kernel("Softmax", "LogSoftmax", "Hardmax", inputs=1)
def softmax(site: Site) -> Kernel:
    # Below opset 13 these work on all the axes from `axis` on, as one, and `axis` defaults to 1.
    if opset(site) >= 13:
        return evaluated(site)
    axis = site.options.get("axis", 1)
    along_rows = evaluated(site.with_options({"axis": -1}))

    def run(data: Array) -> Any:
        start = normalize_axis_index(axis, data.ndim)
        (rows,) = along_rows(data.reshape(math.prod(data.shape[:start]), math.prod(data.shape[start:])))
        return rows.reshape(data.shape)

    return run
