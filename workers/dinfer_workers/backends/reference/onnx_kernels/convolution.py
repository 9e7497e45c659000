"""Convolutions: float, integer, quantized and transposed."""

from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic.products import Filters, TransposedFilters
from dinfer_workers.backends.reference.arithmetic.windows import Pads, Sliding
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.common import affine
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    byte_type,
    channels_first,
    channels_last,
    gives,
    prepare_together,
    require_operands,
    widened,
)
from dinfer_workers.backends.reference.onnx_kernels.common.window_options import WindowOptions


@kernel("Conv", inputs=(2, 3))
def conv(site: Site) -> Kernel:
    convolve = _convolution(site)
    filters_of = site.prepare(1, lambda weights: _filters(widened(weights)))

    def run(image: Array, weights: Array, bias: Array | None = None) -> Array:
        result = convolve(widened(channels_last(image)), *filters_of(weights))
        if bias is not None:
            result += bias.astype(result.dtype, copy=False)
        return channels_first(result).astype(image.dtype, copy=False)

    return run


@kernel("ConvInteger", inputs=(2, 4))
def conv_integer(site: Site) -> Kernel:
    sums_of = _integer_convolution(site, weights=1, weights_zero=3)

    def run(
        image: Array, weights: Array, zero: Array | None = None, weights_zero: Array | None = None
    ) -> Array:
        return channels_first(sums_of(channels_last(image), zero, weights, weights_zero))

    return run


@kernel("QLinearConv", "com.microsoft:QLinearConv", inputs=(8, 9))
def qlinear_conv(site: Site) -> Kernel:
    require_operands(site, *range(8))
    byte_type(site, 0, 2)
    gives(site, byte_type(site, 7))
    sums_of = _integer_convolution(site, weights=3, weights_zero=5)
    is_channels_last = site.options.get("channels_last")

    def run(
        image: Array,
        image_scale: Array,
        image_zero: Array,
        weights: Array,
        weights_scale: Array,
        weights_zero: Array,
        scale: Array,
        zero: Array,
        bias: Array | None = None,
    ) -> Array:
        sums = sums_of(image if is_channels_last else channels_last(image), image_zero, weights, weights_zero)
        if bias is not None:
            sums += bias
        ratio = affine.scalar(image_scale) * weights_scale / affine.scalar(scale)
        result = affine.to_integers(sums.astype(np.float32) * ratio, affine.scalar(zero), zero.dtype)
        return result if is_channels_last else channels_first(result)

    return run


@kernel("ConvTranspose", inputs=(2, 3))
def conv_transpose(site: Site) -> Kernel:
    window, groups = WindowOptions.of(site), _groups(site)
    extra, stated = site.options.get("output_padding", ()), site.options.get("output_shape", ())
    require(min(extra + stated, default=0) >= 0, "its output padding or shape is negative")

    def by_group(weights: Array) -> list[TransposedFilters]:
        return [TransposedFilters(np.moveaxis(part, 0, -1)) for part in np.split(widened(weights), groups)]

    def trimming(lengths: Shape, full: Shape, strides: Shape) -> Pads:
        """What to cut off each end of the full result. A negative amount adds zeros."""
        if stated:
            wanted = stated[-len(lengths) :]
        elif window.keeps_size:  # never more than the full result, as in ONNX's shape inference
            wanted = tuple(np.minimum(np.multiply(lengths, strides), full).tolist())
        else:
            return window.stated_pads(len(lengths))
        return tuple(
            window.split(have - want) if have >= want else (0, have - want)
            for have, want in zip(full, wanted, strict=True)
        )

    filters_of = site.prepare(1, by_group)

    def run(image: Array, weights: Array, bias: Array | None = None) -> Array:
        filters, lengths = filters_of(weights), image.shape[2:]
        strides, dilations = window.steps(len(lengths))
        reach = (np.array(lengths) - 1) * strides + (np.array(filters[0].size) - 1) * dilations + 1
        full = tuple((reach + (extra or 0)).tolist())
        cuts = trimming(lengths, full, strides)
        wanted = [length - sum(cut) for length, cut in zip(full, cuts, strict=True)]
        if min(wanted) < 0:
            raise ValueError("the padding is larger than the result")
        sliding = Sliding(strides, dilations, cuts)
        parts = zip(filters, np.split(widened(channels_last(image)), groups, -1), strict=True)
        result = np.concatenate([group.spread(part, sliding, wanted) for group, part in parts], -1)
        if bias is not None:
            result += widened(bias)
        return channels_first(result).astype(image.dtype, copy=False)

    return run


def _groups(site: Site) -> int:
    groups: int = site.options.get("group", 1)
    require(groups > 0, "its number of groups is not positive")
    return groups


def _filters(weights: Array) -> tuple[Filters, Shape]:
    return Filters(channels_last(weights)), weights.shape[2:]


def _convolution(site: Site) -> Callable[[Array, Filters, Shape], Array]:
    window, groups = WindowOptions.of(site), _groups(site)

    def convolve(image: Array, filters: Filters, size: Shape) -> Array:
        if image.shape[-1] != groups * filters.depth:
            raise ValueError(f"the input must have {groups * filters.depth} channels")
        return filters.convolve(image, window.sliding(image.shape[1:-1], size))

    return convolve


def _integer_convolution(site: Site, weights: int, weights_zero: int) -> Callable[..., Array]:
    """Gives int32 sums, with channels last. The arguments are the places of those operands."""
    byte_type(site, weights, weights_zero)

    def centre(values: Array, zero: Array | None) -> tuple[Filters, Shape]:
        per_filter = None if zero is None else zero.reshape(-1, *[1] * (values.ndim - 1))
        return _filters(affine.exact_rows(affine.centred(values, per_filter, np.int16)))

    convolve, filters_of = _convolution(site), prepare_together(site, (weights, weights_zero), centre)

    def sums_of(image: Array, zero: Array | None, *weights_and_zero: Array | None) -> Array:
        filters, size = filters_of(*weights_and_zero)
        return convolve(affine.centred(image, affine.scalar(zero), filters.dtype), filters, size).astype(
            np.int32
        )

    return sums_of
