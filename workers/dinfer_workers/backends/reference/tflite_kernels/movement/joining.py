"""Operators that build a larger tensor out of smaller ones."""

from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.arithmetic.fixed_point import round_half_away
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common import operands
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import INDEX, Quantized, dtype_of


@kernel("CONCATENATION")
def concatenation(site: Site) -> Kernel:
    """No fused activation. Only uint8 parts may be quantized otherwise than the result."""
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


@kernel("TILE", inputs=2)
def tile(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=INDEX)

    def run(data: Array, multiples: Array) -> Array:
        counts = multiples.reshape(data.ndim).tolist()
        sizes_of([size * count for size, count in zip(data.shape, counts, strict=True)])
        return np.tile(data, counts)

    return run


@kernel("BROADCAST_TO", inputs=2)
def broadcast_to(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output)
    dtype_of(site.input(1), among=INDEX)
    return lambda data, shape: np.broadcast_to(data, sizes_of(shape))


@kernel("BROADCAST_ARGS", inputs=2)
def broadcast_args(site: Site) -> Kernel:
    dtype_of(*site.inputs, site.output, among=INDEX)
    return lambda first, second: np.array(np.broadcast_shapes(sizes_of(first), sizes_of(second)))
