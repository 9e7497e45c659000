"""Quantized operators that onnx.reference lacks."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.evaluator import evaluated, opset


@kernel("DequantizeLinear", inputs=(2, 3))
def dequantize_linear(site: Site) -> Kernel:
    if opset(site) >= 19:
        return evaluated(site)
    axis = site.options.get("axis", 1)

    def run(data: Array, scale: Array, zero: Array | None = None) -> Array:
        shape = (
            () if scale.size == 1 else (-1, *[1] * (data.ndim - 1 - normalize_axis_index(axis, data.ndim)))
        )
        centred = data if zero is None else data.astype(np.int32) - zero.reshape(shape)
        return np.asarray(centred.astype(np.float32) * scale.reshape(shape))

    return run


@kernel("com.microsoft:QLinearAdd", inputs=(7, 8))
def qlinear_add(site: Site) -> Kernel:
    # The addends and all three zero points have the result's type.
    alike = [site.input(0), site.input(3), *filter(None, map(site.optional_input, (2, 5, 7)))]
    dtypes = {info.dtype for info in alike if info.dtype is not None}
    is_8_bit = len(dtypes) <= 1 and all(dtype.name in ("int8", "uint8") for dtype in dtypes)
    require(is_8_bit, "its addends and zero points are not all int8 or all uint8")
    if dtypes:
        site.output_dtypes[0] = dtypes.pop()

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
        # Only onnxruntime defines this operator. Its order of operations decides which way near-ties fall.
        left_ratio, right_ratio = (_scalar(own) / _scalar(scale) for own in (left_scale, right_scale))
        offset = _scalar(zero) - _multiply_add(
            left_ratio, _scalar(left_zero), right_ratio * _scalar(right_zero)
        )
        total = _multiply_add(left, left_ratio, _multiply_add(right, right_ratio, offset))
        limits = np.iinfo(left.dtype)
        return np.asarray(np.rint(total).clip(limits.min, limits.max), left.dtype)

    return run


def _scalar(parameter: Array | None) -> Array:
    return np.asarray(0 if parameter is None else parameter.item(), np.float32)


def _multiply_add(left: Array, right: Array, addend: Array) -> Array:
    """Fused: the product is not rounded to float32 before the sum."""
    return np.asarray(np.multiply(left, right, dtype=np.float64) + addend, np.float32)
