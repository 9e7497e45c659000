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
        return _dequantize(data, scale.reshape(shape), None if zero is None else zero.reshape(shape))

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
        total = _dequantize(left, left_scale.reshape(()), _scalar(left_zero))
        total = total + _dequantize(right, right_scale.reshape(()), _scalar(right_zero))
        limits = np.iinfo(left.dtype)
        stored = np.rint(total / scale.reshape(())) + _scalar(zero)
        return np.asarray(stored.clip(limits.min, limits.max), left.dtype)

    return run


def _scalar(zero: Array | None) -> Array:
    return np.zeros((), np.int8) if zero is None else zero.reshape(())


def _dequantize(data: Array, scale: Array, zero: Array | None) -> Array:
    centred = data if zero is None else data.astype(np.int32) - zero
    return np.asarray(centred.astype(np.float32) * scale)
