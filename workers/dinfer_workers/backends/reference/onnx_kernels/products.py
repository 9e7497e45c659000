"""Matrix products: float, integer and quantized."""

import math
from typing import Any

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common.affine import (
    exact_matrix,
    integer_product,
    per_column,
    per_row,
    quantize_dynamically,
    scalar,
    to_integers,
)
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    byte_type,
    common_type,
    gives,
    prepare_together,
    require_operands,
    widened,
)


@kernel("MatMul", inputs=2)
def matmul(site: Site) -> Kernel:
    right_of = site.prepare(1, widened)
    return lambda left, right: np.asarray(product(widened(left), right_of(right)), left.dtype)


def product(left: Array, right: Array) -> Array:
    """A batch that shares one matrix is one call to BLAS, where NumPy would make one for each item."""
    if left.ndim > 2 and right.ndim == 2:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return np.asarray(rows @ right).reshape(*left.shape[:-1], right.shape[1])
    return np.asarray(left @ right)


@kernel("MatMulInteger", inputs=(2, 4))
def matmul_integer(site: Site) -> Kernel:
    matrix_of = prepare_together(site, (1, 3), exact_matrix)

    def run(
        left: Array, right: Array, left_zero: Array | None = None, right_zero: Array | None = None
    ) -> Array:
        return integer_product(left, left_zero, matrix_of(right, right_zero))

    return run


@kernel("QLinearMatMul", inputs=8)
def qlinear_matmul(site: Site) -> Kernel:
    for indices in ((0, 2), (3, 5), (7,)):
        byte_type(site, *indices)
    matrix_of = prepare_together(site, (3, 5), exact_matrix)

    def run(
        left: Array,
        left_scale: Array,
        left_zero: Array,
        right: Array,
        right_scale: Array,
        right_zero: Array,
        scale: Array,
        zero: Array,
    ) -> Array:
        sums = integer_product(left, left_zero, matrix_of(right, right_zero))
        ratio = widened(per_row(left_scale)) * widened(per_column(right_scale)) / widened(per_row(scale))
        return to_integers(sums.astype(np.float32) * ratio, per_row(zero), zero.dtype)

    return run


@kernel("com.microsoft:QGemm", inputs=(6, 9))
def qgemm(site: Site) -> Kernel:
    # With no scale for its result, it gives floats.
    require_operands(site, *range(6))
    byte_type(site, 0, 2)
    byte_type(site, 3, 5)
    common_type(site, [6], "int32")
    is_quantized = site.optional_input(7) is not None
    require(
        is_quantized == bool(site.optional_input(8)),
        "its result needs both a scale and a zero point, or neither",
    )
    gives(site, byte_type(site, 8) if is_quantized else np.float32)
    alpha, flips_left, flips_right = (
        site.options.get("alpha", 1.0),
        site.options.get("transA"),
        site.options.get("transB"),
    )
    matrix_of = prepare_together(
        site, (3, 5), lambda right, zero: exact_matrix(right.T if flips_right else right, zero)
    )

    def run(
        left: Array,
        left_scale: Array,
        left_zero: Array,
        right: Array,
        right_scale: Array,
        right_zero: Array,
        *rest: Any,
    ) -> Any:
        bias, scale, zero = (*rest, None, None, None)[:3]
        sums = integer_product(left.T if flips_left else left, left_zero, matrix_of(right, right_zero))
        if bias is not None:
            sums += bias
        ratio = alpha * scalar(left_scale) * per_column(right_scale)
        if zero is None:
            return sums.astype(np.float32) * ratio
        return to_integers(sums.astype(np.float32) * (ratio / scalar(scale)), scalar(zero), zero.dtype)

    return run


@kernel("com.microsoft:MatMulIntegerToFloat", inputs=(4, 7))
def matmul_integer_to_float(site: Site) -> Kernel:
    require_operands(site, *range(4))
    byte_type(site, 0, 4)
    byte_type(site, 1, 5)
    gives(site, common_type(site, (2, 3, 6), "float16", "float32"))
    matrix_of = prepare_together(site, (1, 5), exact_matrix)

    def run(left: Array, right: Array, left_scale: Array, right_scale: Array, *rest: Array | None) -> Array:
        left_zero, right_zero, bias = (*rest, None, None, None)[:3]
        sums = integer_product(left, left_zero, matrix_of(right, right_zero))
        return to_floats(sums, left_scale, right_scale, bias).astype(left_scale.dtype, copy=False)

    return run


@kernel("com.microsoft:DynamicQuantizeMatMul", inputs=(3, 5))
def dynamic_quantize_matmul(site: Site) -> Kernel:
    require_operands(site, 0, 1, 2)
    byte_type(site, 1, 3)
    common_type(site, (0, 2, 4), "float32")
    gives(site, np.float32)
    matrix_of = prepare_together(site, (1, 3), exact_matrix)

    def run(
        left: Array,
        right: Array,
        right_scale: Array,
        right_zero: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        quantized, scale, zero = quantize_dynamically(left)
        return to_floats(
            integer_product(quantized, zero, matrix_of(right, right_zero)), scale, right_scale, bias
        )

    return run


def to_floats(sums: Array, left_scale: Array, right_scale: Array, bias: Array | None) -> Array:
    result = sums.astype(np.float32)
    result *= widened(per_row(left_scale)) * widened(per_column(right_scale))
    if bias is not None:
        result += bias
    return result
