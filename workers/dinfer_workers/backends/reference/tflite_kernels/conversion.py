"""Conversions between ways of storing numbers."""

from collections.abc import Callable

import numpy as np

from dinfer.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, round_half_away
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import FLOAT, QUANTIZED, Quantized, dtype_of

_INTEGERS = (*QUANTIZED, "int16")


@kernel("QUANTIZE", inputs=1)
def quantize(site: Site) -> Kernel:
    limits = np.iinfo(dtype_of(site.output, among=_INTEGERS))
    if dtype_of(site.input(0), among=FLOAT + _INTEGERS).kind != "f":
        source, result = Quantized.of(site.input(0)), Quantized.of(site.output)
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
    if dtype_of(site.input(0), among=("float16", *_INTEGERS)).kind == "f":
        return lambda data: data.astype(np.float32)
    parameters = _scales_and_zeros(site.input(0))

    def run(data: Array) -> Array:
        scales, zeros = parameters(data.ndim)
        return np.asarray((data - zeros) * scales)

    return run


@kernel("DENSIFY", inputs=1)
def densify(site: Site) -> Kernel:
    """The dialect has made a sparse constant dense by the time that a kernel sees it."""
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
