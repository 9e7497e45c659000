"""Operators that combine the elements along some axes."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dinfer.ir.graph import Array, Shape
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common import operands
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    QUANTIZED,
    QUANTIZED_16,
    all_quantized,
    dtype_of,
)

_NUMBERS = FLOAT + INDEX + QUANTIZED_16
_INDEX_TYPES = {2: "int32", 4: "int64"}


def _reduction(site: Site, reduce: Callable[[Array, Shape], Array]) -> Kernel:
    """`reduce` is given distinct axes in order, and drops them. The file may name one twice."""
    dtype_of(site.input(1), among=("int32",))
    keep = site.options.get("keep_dims")

    def run(data: Array, named: Array) -> Array:
        axes = {normalize_axis_index(axis, data.ndim) for axis in named.reshape(-1).tolist() if data.ndim}
        result = np.asarray(reduce(data, tuple(sorted(axes))))
        kept = [1 if axis in axes else size for axis, size in enumerate(data.shape)]
        return result.reshape(kept) if keep else result

    return run


def _count(data: Array, axes: Shape) -> int:
    return math.prod(data.shape[axis] for axis in axes)


@kernel("SUM", inputs=2)
def total(site: Site) -> Kernel:
    if dtype_of(site.input(0), site.output, among=_NUMBERS).name not in QUANTIZED_16:
        return _reduction(site, lambda data, axes: data.sum(axes, data.dtype))
    source, result = all_quantized(site.input(0), site.output)
    ratio = Multiplier.of(source.scale / result.scale)
    return _reduction(site, lambda data, axes: result.rescale(source.centred(data).sum(axes), ratio))


@kernel("MEAN", inputs=2)
def mean(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output, among=_NUMBERS)
    if dtype.kind == "f":
        return _reduction(site, lambda data, axes: data.sum(axes) / _count(data, axes))
    if dtype.name in INDEX:
        return _reduction(
            site, lambda data, axes: fixed_point.divide(data.sum(axes), _count(data, axes) or 1)
        )
    source, result = all_quantized(site.input(0), site.output)
    ratio = Multiplier.of(source.scale / result.scale)

    def of_quantized(data: Array, axes: Shape) -> Array:
        # The division is folded into the multiplier, which keeps as many bits as it can.
        count = _count(data, axes) or 1
        shift = min(count.bit_length() - 1, 32, 31 + int(ratio.exponent))
        multiplier = Multiplier((ratio.mantissa << shift) // count, ratio.exponent - shift)
        return result.rescale(source.centred(data).sum(axes), multiplier)

    return _reduction(site, of_quantized)


@kernel("REDUCE_PROD", inputs=2)
def product(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output, among=_NUMBERS)
    if dtype.name not in QUANTIZED_16 or site.input(0).quantization is None:
        return _reduction(site, lambda data, axes: data.prod(axes, data.dtype))
    require(dtype != np.uint8, "it has no quantized form for uint8")
    source, result = all_quantized(site.input(0), site.output)

    def of_quantized(data: Array, axes: Shape) -> Array:
        count = _count(data, axes)
        if not count:
            raise ValueError("a quantized product needs at least one factor")
        factors = np.moveaxis(source.centred(data), axes, range(len(axes)))
        running, *others = factors.reshape(count, *factors.shape[len(axes) :])
        # Each factor takes an equal share of the rescaling, so that the running product stays small.
        share = Multiplier.of(source.scale / result.scale ** (1 / count))
        for factor in others:
            running = share.apply_wide(running * factor)
        return result.store(share.apply_wide(running))

    return _reduction(site, of_quantized)


@kernel("REDUCE_MAX", "REDUCE_MIN", inputs=2)
def extreme(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output, among=(*_NUMBERS, "bool"))
    is_maximum = site.layer.op_type == "REDUCE_MAX"
    if dtype.kind == "b":
        return _of_booleans(site, np.any if is_maximum else np.all)
    operands.require_same_quantization(site.input(0), site.output)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    choose, of_nothing = (np.max, limits.min) if is_maximum else (np.min, limits.max)
    return _reduction(
        site, lambda data, axes: choose(data, axes) if data.size else choose(data, axes, initial=of_nothing)
    )


@kernel("REDUCE_ANY", "REDUCE_ALL", inputs=2)
def any_or_all(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=("bool",))
    return _of_booleans(site, np.any if site.layer.op_type == "REDUCE_ANY" else np.all)


def _of_booleans(site: Site, reduce: Kernel) -> Kernel:
    """Any byte but zero is true, and results are exactly 0 or 1."""
    return _reduction(site, lambda data, axes: reduce(data.view(np.uint8) != 0, axes))


@kernel("ARG_MAX", "ARG_MIN", inputs=2)
def index_of_extreme(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), among=(*FLOAT, *QUANTIZED, "int32", "bool"))
    dtype_of(site.input(1), among=INDEX)
    stated = _INDEX_TYPES.get(site.options.get("output_type", 0))
    require(dtype_of(site.output, among=INDEX).name == stated, "its output_type is not that of its result")
    find = np.argmax if site.layer.op_type == "ARG_MAX" else np.argmin
    return lambda data, axis: find(data.view(np.uint8) != 0 if dtype.kind == "b" else data, axis.item())


@kernel("CUMSUM", inputs=2)
def cumulative_sum(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=FLOAT + INDEX)
    dtype_of(site.input(1), among=("int32",))
    step = -1 if site.options.get("reverse") else 1
    exclusive = site.options.get("exclusive")

    def run(data: Array, axis: Array) -> Array:
        terms = np.moveaxis(data, axis.item(), 0)[::step]
        if exclusive:
            terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
        return np.moveaxis(terms.cumsum(0, data.dtype)[::step], 0, axis.item())

    return run
