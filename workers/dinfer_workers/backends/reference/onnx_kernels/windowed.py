"""Convolution and pooling, which take onnx.reference up to a hundred times as long."""

from collections.abc import Callable

import numpy as np

from dinfer.graph import Array
from dinfer_workers.backends.reference.arithmetic.pooling import window_maxima
from dinfer_workers.backends.reference.arithmetic.products import Filters
from dinfer_workers.backends.reference.arithmetic.windows import Padding, Sliding
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.evaluator import evaluated

_AUTO_PADS: dict[bytes, Padding] = {b"VALID": "valid", b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower"}


@kernel("Conv", inputs=(2, 3))
def conv(site: Site) -> Kernel:
    sliding_for = _sliding(site)
    groups = site.options.get("group", 1)
    filters_of = site.prepare(1, lambda weights: Filters(_widened(np.moveaxis(weights, 1, -1))))

    def run(image: Array, weights: Array, bias: Array | None = None) -> Array:
        filters = filters_of(weights)
        if image.shape[1] != groups * filters.depth:
            raise ValueError(f"the input must have {groups * filters.depth} channels")
        result = filters.convolve(_widened(np.moveaxis(image, 1, -1)), sliding_for(image.ndim - 2))
        if bias is not None:
            result += bias.astype(result.dtype, copy=False)
        return np.moveaxis(result, -1, 1).astype(image.dtype, copy=False)

    return run


@kernel("MaxPool", inputs=1, outputs=(1, 2))
def max_pool(site: Site) -> Kernel:
    if any(site.layer.outputs[1:]) or site.options.get("ceil_mode"):
        return evaluated(site)
    size = site.option("kernel_shape")
    sliding = _sliding(site)(len(size))
    return lambda image: np.moveaxis(window_maxima(np.moveaxis(image, 1, -1), size, sliding), -1, 1)


def _widened(array: Array) -> Array:
    """BLAS has no 16-bit floats, and sums in them would be poor."""
    return array.astype(np.float32) if array.itemsize < 4 else array


def _sliding(site: Site) -> Callable[[int], Sliding]:
    """By the number of spatial axes, which the attributes need not give."""
    strides, dilations, pads = (site.options.get(name, ()) for name in ("strides", "dilations", "pads"))
    mode = site.options.get("auto_pad") or b"NOTSET"
    require(mode == b"NOTSET" or mode in _AUTO_PADS, f"auto_pad {mode!r} is unknown")
    require(min(strides + dilations, default=1) > 0, "its strides and dilations are not all positive")
    require(min(pads, default=0) >= 0, "its padding is negative")
    explicit = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=False))
    padding: Padding = _AUTO_PADS.get(mode) or explicit or "valid"
    return lambda rank: Sliding(strides or (1,) * rank, dilations or (1,) * rank, padding)
