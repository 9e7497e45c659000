"""Conversions between ways of storing numbers."""

from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED_16,
    Quantized,
    dtype_of,
)

_QUANTIZES_TO = {
    **dict.fromkeys(("float32", "int8", "uint8"), QUANTIZED_16),
    "int16": ("int8", "int16", "int32"),
    "int32": ("int8", "int16"),
}


@kernel("QUANTIZE", inputs=1)
def quantize(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), among=_QUANTIZES_TO)
    limits = np.iinfo(dtype_of(site.output, among=_QUANTIZES_TO[dtype.name]))
    if dtype.kind != "f":
        source, result = Quantized.of(site.input(0)), Quantized.of(site.output)
        is_wide = source.dtype == result.dtype == np.int16
        require(not (is_wide and (source.zero or result.zero)), "int16 to int16 cannot have a zero point")
        multiplier = Multiplier.of(source.scale / result.scale)
        return lambda data: result.rescale(source.centred(data), multiplier)
    parameters = _scales_and_zeros(site.output)

    def run(data: Array) -> Array:
        scales, zeros = parameters(data.ndim)
        return np.asarray(
            round_half_away((data / scales).clip(limits.min - zeros, limits.max - zeros)) + zeros
        )

    return run


@kernel("DEQUANTIZE", inputs=1)
def dequantize(site: Site) -> Kernel:
    dtype_of(site.output, among=FLOAT)
    if dtype_of(site.input(0), among=("float16", *QUANTIZED_16, "int4", "uint4", "int2")).kind == "f":
        return lambda data: data.astype(np.float32)
    parameters = _scales_and_zeros(site.input(0))

    def run(data: Array) -> Array:
        scales, zeros = parameters(data.ndim)
        return np.asarray((data.astype(np.float32) - zeros) * scales)

    return run


@kernel("FAKE_QUANT", inputs=1)
def fake_quantize(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=FLOAT)
    require(not site.options.get("narrow_range"), "narrow_range is not implemented")
    bits, low, high = site.option("num_bits"), np.float32(site.option("min")), np.float32(site.option("max"))
    require(0 < bits <= 16, "its num_bits is not between 1 and 16")
    require(low < high and low <= 0 <= high, "its range is empty or leaves out zero")
    last = 2**bits - 1
    scale = (high - low) / last
    # The range moves a little, so that zero is one of the steps.
    zero = round_half_away(-low / scale).clip(0, last)
    start, end = -zero * scale, (last - zero) * scale
    return lambda data: round_half_away((data.clip(start, end) - start) * (1 / scale)) * scale + start


@kernel("DENSIFY", inputs=1)
def densify(site: Site) -> Kernel:
    """It only passes its operand on: a sparse constant is made dense as it is read."""
    dtype_of(site.input(0), site.output)
    return lambda data: data


def _scales_and_zeros(info: TensorInfo) -> Callable[[int], tuple[Array, Array]]:
    """Both in float32, shaped to broadcast against a tensor of the given rank."""
    if info.quantization is None:
        raise Refusal(f"{info.name!r} has no scale for the whole tensor or for each channel")
    axis = info.quantization.axis
    scales = np.array(info.quantization.scales, np.float32)
    zeros = np.array(info.quantization.zero_points, np.float32)

    def for_rank(rank: int) -> tuple[Array, Array]:
        shape = () if axis is None else (-1, *[1] * (rank - axis - 1))
        return scales.reshape(shape), zeros.reshape(shape)

    return for_rank
