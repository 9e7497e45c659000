"""Activations on which onnx.reference is slow, or fails for a scalar."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.error_function import erf
from dinfer_workers.backends.reference.arithmetic.gelu import gelu_by_erf, gelu_by_tanh
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.operands import chosen, widened


def sigmoid(values: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-values)))


def leaky_relu(values: Array, slope: float) -> Array:
    return np.asarray(np.maximum(values, 0) + np.minimum(values, 0) * slope)


def _in_float(function: Callable[[Array], Any]) -> Kernel:
    def run(data: Array) -> Array:
        values = data.astype(np.float64) if data.dtype.kind in "iu" else widened(data)
        return np.asarray(function(values), data.dtype)

    return run


@kernel("Erf", inputs=1)
def error_function(site: Site) -> Kernel:
    return _in_float(erf)


@kernel("Sigmoid", inputs=1)
def logistic(site: Site) -> Kernel:
    return _in_float(sigmoid)


@kernel("LeakyRelu", inputs=1)
def leaky(site: Site) -> Kernel:
    slope = site.options.get("alpha", 0.01)
    return _in_float(lambda values: leaky_relu(values, slope) if slope else np.maximum(values, 0))


@kernel("Gelu", inputs=1)
def gelu(site: Site) -> Kernel:
    forms: dict[str, Callable[[Array], Array]] = {"none": gelu_by_erf, "tanh": gelu_by_tanh}
    return _in_float(chosen(site, "approximate", "none", forms))


@kernel("Softsign", inputs=1)
def softsign(site: Site) -> Kernel:
    return _in_float(lambda x: x / (1 + np.abs(x)))


@kernel("HardSwish", inputs=1)
def hard_swish(site: Site) -> Kernel:
    return _in_float(lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1))
