"""Operators that build a larger tensor out of smaller ones."""

from collections.abc import Callable

import numpy as np

from dinfer.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic import windows
from dinfer_workers.backends.reference.arithmetic.fixed_point import round_half_away
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel, operands
from dinfer_workers.backends.reference.tflite_kernels.operands import INDEX, Quantized, dtype_of


@kernel("CONCATENATION")
def concatenation(site: Site) -> Kernel:
    require(not site.options.get("fused_activation_function"), "a fused activation is not implemented")
    axis = site.options.get("axis", 0)
    converters = [_converter(info, site.output) for info in site.inputs]

    def run(*parts: Array) -> Array:
        return np.concatenate([convert(part) for convert, part in zip(converters, parts, strict=True)], axis)

    return run


def _converter(part: TensorInfo, whole: TensorInfo) -> Callable[[Array], Array]:
    """Only uint8 parts may be quantized otherwise than the whole. LiteRT rescales them in float32."""
    if dtype_of(part, whole) != np.uint8 or part.quantization == whole.quantization:
        operands.require_same_quantization(part, whole)
        return lambda values: values
    source, result = Quantized.of(part), Quantized.of(whole)
    scale = np.float32(source.scale) * (1 / np.float32(result.scale))
    return lambda values: result.store(round_half_away(values * scale - source.zero * scale))


@kernel("PACK")
def pack(site: Site) -> Kernel:
    operands.require_same_quantization(*site.inputs, site.output)
    axis = site.options.get("axis", 0)
    return lambda *parts: np.stack(parts, axis)


@kernel("PAD", "PADV2", inputs=(2, 3))
def pad(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output)
    require(dtype.kind in "biuf", f"padding a tensor of type {dtype} is not implemented")
    dtype_of(site.input(1), among=INDEX)
    if value := site.optional_input(2):
        operands.require_same_quantization(value, site.output)
    zero = Quantized.of(site.output).zero if dtype.kind in "iu" and site.output.quantization else 0

    def run(data: Array, pads: Array, fill: Array | None = None) -> Array:
        pairs = tuple((before, after) for before, after in pads.reshape(data.ndim, 2).tolist())
        return windows.pad(data, pairs, zero if fill is None else fill.item())

    return run
