"""onnxruntime's quantized operators that have no weights.

Only onnxruntime defines them, so its order of operations, which decides where a near-tie falls, is kept.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.activations import leaky_relu, sigmoid
from dinfer_workers.backends.reference.onnx_kernels.common.affine import (
    centred,
    dequantize,
    quantize,
    scalar,
    to_integers,
)
from dinfer_workers.backends.reference.onnx_kernels.common.operands import byte_type, gives, require_operands


@kernel("com.microsoft:QLinearAdd", "com.microsoft:QLinearMul", inputs=(7, 8))
def qlinear_binary(site: Site) -> Kernel:
    require_operands(site, 0, 1, 3, 4, 6)
    gives(site, byte_type(site, 0, 2, 3, 5, 7))
    adds = site.layer.op_type.endswith("Add")

    def run(
        left: Array,
        left_scale: Array,
        left_zero: Array | None,
        right: Array,
        right_scale: Array,
        right_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
    ) -> Array:
        if adds:
            left_ratio, right_ratio = (scalar(own) / scalar(scale) for own in (left_scale, right_scale))
            offset = scalar(zero) - _multiply_add(
                left_ratio, scalar(left_zero), right_ratio * scalar(right_zero)
            )
            steps = _multiply_add(left, left_ratio, _multiply_add(right, right_ratio, offset))
        else:
            products = centred(left, scalar(left_zero)) * centred(right, scalar(right_zero))
            steps = products * (scalar(left_scale) * scalar(right_scale) / scalar(scale)) + scalar(zero)
        return to_integers(steps, None, left.dtype)

    return run


def _multiply_add(left: Array, right: Array, addend: Array) -> Array:
    """Fused: the product is not rounded to float32 before the sum."""
    return np.asarray(np.multiply(left, right, dtype=np.float64) + addend, np.float32)


@kernel("com.microsoft:QLinearSigmoid", inputs=(4, 5))
def qlinear_sigmoid(site: Site) -> Kernel:
    return _through_floats(site, sigmoid)


@kernel("com.microsoft:QLinearLeakyRelu", inputs=(4, 5))
def qlinear_leaky_relu(site: Site) -> Kernel:
    slope = site.options.get("alpha", 0.01)
    return _through_floats(site, lambda values: leaky_relu(values, slope))


@kernel("com.microsoft:QLinearSoftmax", inputs=5)
def qlinear_softmax(site: Site) -> Kernel:
    # `opset` is that of the Softmax that it replaces. Below 13, that spans all the axes from `axis` on.
    require_operands(site, 0, 1, 3, 4)
    gives(site, byte_type(site, 0, 2, 4))
    spans_the_rest = site.option("opset") < 13
    axis = site.options.get("axis", -1)

    def run(data: Array, data_scale: Array, _data_zero: Array | None, scale: Array, zero: Array) -> Array:
        first = normalize_axis_index(axis, data.ndim)
        axes = tuple(range(first, data.ndim if spans_the_rest else first + 1))
        peaks = data.max(axes, keepdims=True, initial=np.iinfo(data.dtype).min)
        powers = np.exp(centred(data, peaks) * scalar(data_scale))
        steps_in_one = math.floor(1 / scalar(scale))  # onnxruntime keeps only the whole steps
        return to_integers(powers * steps_in_one / powers.sum(axes, keepdims=True), scalar(zero), data.dtype)

    return run


@kernel("com.microsoft:QLinearConcat")
def qlinear_concat(site: Site) -> Kernel:
    count, axis = len(site.inputs), site.option("axis")
    require(count >= 5 and count % 3 == 2, "it needs a scale and a zero point for each part and the result")
    gives(site, byte_type(site, 1, *range(2, count, 3), *range(4, count, 3)))

    def run(scale: Array, zero: Array, *parts: Array) -> Array:
        triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        return np.concatenate(
            [quantize(dequantize(*part), scale, zero, zero.dtype) for part in triples], axis
        )

    return run


@kernel("com.microsoft:QLinearWhere", inputs=9)
def qlinear_where(site: Site) -> Kernel:
    require_operands(site, *range(9))
    gives(site, byte_type(site, 1, 3, 4, 6, 8))

    def run(condition: Array, *rest: Array) -> Array:
        scale, zero = rest[6:]
        return quantize(
            np.where(condition, dequantize(*rest[:3]), dequantize(*rest[3:6])), scale, zero, zero.dtype
        )

    return run


def _through_floats(site: Site, function: Callable[[Array], Array]) -> Kernel:
    require_operands(site, 0, 1, 3)
    gives(site, byte_type(site, 0, 2, 4))

    def run(
        data: Array, data_scale: Array, data_zero: Array | None, scale: Array, zero: Array | None = None
    ) -> Array:
        every_byte = np.arange(256, dtype=np.uint8).view(data.dtype)
        table = quantize(function(dequantize(every_byte, data_scale, data_zero)), scale, zero, data.dtype)
        return np.asarray(table[data.view(np.uint8)])

    return run
