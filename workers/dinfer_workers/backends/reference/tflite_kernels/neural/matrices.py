"""Matrix products."""

import math
from dataclasses import replace

import numpy as np

from dinfer.ir.graph import Array, Quantization, TensorInfo
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common import hybrid, operands, weighted
from dinfer_workers.backends.reference.tflite_kernels.common.operands import Quantized, dtype_of
from dinfer_workers.backends.reference.tflite_kernels.common.weighted import Floats, Hybrid, Integers, Numbers

_SIGNED = ("int8", "int4", "int2")
_DENSE_WEIGHTS = {
    "float32": ("float32", "uint8", *_SIGNED),
    "uint8": ("uint8",),
    "int8": _SIGNED,
    "int16": ("int16", *_SIGNED),
}
_RIGHT_FACTORS = {"float32": ("float32", "int8"), "int8": ("int8",), "int16": ("int16", "int8")}


@kernel("FULLY_CONNECTED", inputs=(2, 3))
def fully_connected(site: Site) -> Kernel:
    require(not site.options.get("weights_format"), "shuffled weights are not implemented")
    operands.require_rank(2, site.input(1))
    numbers = _dense_numbers(site)
    matrix_of = site.prepare(1, lambda weights: numbers.weights(weights).T)
    keep_dims = site.options.get("keep_num_dims")

    def run(data: Array, weights: Array, bias: Array | None = None) -> Array:
        matrix = matrix_of(weights)
        depth, units = matrix.shape
        rows = data.reshape(-1 if depth else math.prod(data.shape[:-1]), depth)
        result = numbers.compute(rows, matrix.dtype, lambda values: values @ matrix, bias)
        return result.reshape(*data.shape[:-1], units) if keep_dims else result

    return run


def _dense_numbers(site: Site) -> Numbers:
    data, weights, bias = site.input(0), site.input(1), site.optional_input(2)
    bounds = operands.fused_bounds(site)
    dtype = weighted.require_weights(data, weights, _DENSE_WEIGHTS)
    dtype_of(site.output, among=(dtype, "int16") if dtype == "uint8" else (dtype,))
    if weights.dtype == np.float32:
        return Floats(bias, bounds)
    may_have_zero = dtype != "float32" and weights.dtype == np.int8
    quantization = weighted.weight_quantization(weights, 0, may_have_zero)
    if dtype == "float32":
        return Hybrid(quantization, bias, bounds, bool(site.options.get("asymmetric_quantize_inputs")))
    weighted.require_integer_bias(data, bias)
    source, result = operands.all_quantized(data, site.output)
    weighted.require_bias_scale(source, quantization, bias, result)
    rounding: weighted.Rounding = "once" if weights.dtype == np.int16 else "float"
    return Integers(source, quantization, Quantized.of(site.output, bounds), rounding)


@kernel("BATCH_MATMUL", inputs=2)
def batch_matmul(site: Site) -> Kernel:
    left, right = site.inputs
    for info in (left, right):
        require(len(info.shape or ()) != 1, f"{info.name!r} is a vector, not a matrix")
    flip_left, flip_right = site.options.get("adj_x"), site.options.get("adj_y")
    dtype = weighted.require_weights(left, right, _RIGHT_FACTORS)
    dtype_of(site.output, among=(dtype, "int32") if dtype == "int8" else (dtype,))
    multiply: Kernel
    if dtype != "float32":
        convert, multiply = _integer_product(site, left, right)
    elif right.dtype == np.int8:
        convert, multiply = _hybrid_product(site, right)
    else:
        convert, multiply = np.asarray, np.matmul
    right_of = site.prepare(1, lambda matrices: convert(_matrices(matrices, flip_right)))
    return lambda first, second: multiply(_matrices(first, flip_left), right_of(second))


def _matrices(array: Array, flip: object) -> Array:
    if array.ndim < 2:
        raise ValueError("both operands must be matrices")
    return array.mT if flip else array


def _channel_axis(site: Site) -> int:
    return len(site.input(1).shape or ()) - (2 if site.options.get("adj_y") else 1)


def _hybrid_product(site: Site, right: TensorInfo) -> tuple[Kernel, Kernel]:
    """How to convert the right operand, and how to multiply by what that gives."""
    scales = np.array(weighted.weight_quantization(right, _channel_axis(site)).scales, np.float32)
    asymmetric = bool(site.options.get("asymmetric_quantize_inputs"))

    def convert(matrices: Array) -> Array:
        return matrices.astype(_exact_type(matrices.shape[-2] * 128 * hybrid.LARGEST_STEP))

    return convert, lambda data, matrices: hybrid.quantize_rows(data, asymmetric).times(matrices, scales)


def _integer_product(site: Site, left: TensorInfo, right: TensorInfo) -> tuple[Kernel, Kernel]:
    if site.output.dtype == np.int32:  # the plain product of the stored values
        has_zero = any(info.quantization and any(info.quantization.zero_points) for info in (left, right))
        require(not has_zero, "with an int32 result, its operands cannot have zero points")
        return lambda matrices: matrices.astype(np.float64), np.matmul
    weights = weighted.weight_quantization(right, _channel_axis(site), may_have_zero=True)
    one_channel = replace(right, quantization=Quantization(weights.scales[:1], weights.zero_points[:1]))
    first, second, result = operands.all_quantized(left, one_channel, site.output)
    is_wide = first.dtype == np.int16
    require(not (is_wide and second.zero), f"{right.name!r} has a zero point")
    rescale = weighted.rescaler(
        first.scale * np.array(weights.scales), result, "once" if is_wide else "twice"
    )

    def convert(matrices: Array) -> Array:
        return second.centred(matrices, _exact_type(matrices.shape[-2] * first.reach * second.reach))

    def multiply(data: Array, matrices: Array) -> Array:
        return result.store(rescale((first.centred(data, matrices.dtype) @ matrices).astype(np.int64)))

    return convert, multiply


def _exact_type(largest_sum: int) -> type[np.floating]:
    return np.float32 if largest_sum <= 2**24 else np.float64
