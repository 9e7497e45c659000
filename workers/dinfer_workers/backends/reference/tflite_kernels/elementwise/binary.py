"""Arithmetic on two operands, which broadcast."""

from functools import reduce

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    FLOATS,
    INDEX,
    QUANTIZED,
    QUANTIZED_16,
    Quantized,
    all_quantized,
    clamp,
    dtype_of,
    fused_bounds,
    power_of_two,
    ratio,
)


@kernel("ADD", "SUB", inputs=2)
def add_or_subtract(site: Site) -> Kernel:
    is_sum = site.layer.op_type == "ADD"
    combine: np.ufunc = np.add if is_sum else np.subtract
    if not _is_quantized(site, (*FLOATS, *INDEX, "int16") if is_sum else FLOAT + INDEX):
        return _activated(site, combine)
    first, second, result = _quantized(site)
    is_wide = result.dtype == np.int16
    if is_wide and site.options.get("pot_scale_int16") and (by_shifts := _by_shifts(site, combine)):
        return by_shifts
    headroom = 15 if is_wide else 20
    common, aligned = _on_common_scale(first, second, headroom, combine)
    require(common < result.scale, "its result's scale is too small for those of its operands")
    to_result = Multiplier.of(common / result.scale)
    return lambda left, right: result.rescale(aligned(left, right), to_result)


def _by_shifts(site: Site, combine: np.ufunc) -> Kernel | None:
    """Where every scale is a power of two, 16-bit terms are rounded before they are combined."""
    first, second, result = _quantized(site)
    powers = [
        power for tensor in (first, second, result) if (power := power_of_two(tensor.scale)) is not None
    ]
    if len(powers) < 3:
        return None
    left_bits, right_bits = powers[2] - powers[0], powers[2] - powers[1]
    require(min(left_bits, right_bits) == 0, "with pot_scale_int16, its result must have the larger scale")
    return lambda left, right: result.store(
        combine(
            fixed_point.shift_right(first.centred(left), left_bits),
            fixed_point.shift_right(second.centred(right), right_bits),
        )
    )


def _on_common_scale(
    first: Quantized, second: Quantized, headroom: int, combine: np.ufunc
) -> tuple[float, Kernel]:
    """A scale with `headroom` more bits of precision, and `combine` for terms brought to that scale."""
    common = 2 * max(first.scale, second.scale)

    def aligner(source: Quantized) -> Kernel:
        multiplier = Multiplier.of(source.scale / common)

        def align(values: Array) -> Array:
            return multiplier.apply(source.centred(values) << headroom)

        if source.dtype.itemsize > 1:
            return align
        table = align(np.arange(256, dtype=np.uint8).view(source.dtype))
        return lambda values: table.take(values.view(np.uint8))

    align_left, align_right = aligner(first), aligner(second)
    return common / 2**headroom, lambda left, right: combine(align_left(left), align_right(right))


@kernel("SQUARED_DIFFERENCE", inputs=2)
def squared_difference(site: Site) -> Kernel:
    if dtype_of(*site.inputs, site.output, among=(*FLOAT, "int32", "int8")) != np.int8:
        return lambda left, right: np.square(left - right)
    first, second, result = _quantized(site)
    common, difference = _on_common_scale(first, second, 7, np.subtract)
    to_result = Multiplier.of(common**2 / result.scale)
    return lambda left, right: result.rescale(np.square(difference(left, right)), to_result)


@kernel("MUL", inputs=2)
def multiply(site: Site) -> Kernel:
    if not _is_quantized(site, (*FLOATS, *INDEX, "int16", "uint32", "complex64")):
        is_complex = site.output.dtype == np.complex64
        require(
            not (is_complex and site.options.get("fused_activation_function")), "it clamps complex numbers"
        )
        return _activated(site, np.multiply)
    first, second, result = _quantized(site)
    multiplier = ratio(first.scale * second.scale, result.scale)
    return lambda left, right: result.rescale(first.centred(left) * second.centred(right), multiplier)


@kernel("DIV", inputs=2)
def divide(site: Site) -> Kernel:
    if not _is_quantized(site, (*FLOAT, "int32")):
        if site.output.dtype == np.float32:
            return _activated(site, np.divide)
        return _activated(site, lambda left, right: fixed_point.divide(left, _divisor(right)))
    first, second, result = _quantized(site)
    multiplier = ratio(first.scale, second.scale * result.scale)

    def run(left: Array, right: Array) -> Array:
        divisors = _divisor(second.centred(right))
        dividends = first.centred(left) * np.sign(divisors)
        inverses, bits = fixed_point.reciprocal(np.abs(divisors), 31)
        headroom = 31 - fixed_point.bit_length(np.where(dividends < 0, ~dividends, dividends))
        quotients = fixed_point.multiply(dividends << headroom, inverses)
        return result.rescale(quotients, multiplier.shifted(-bits - headroom))

    return run


@kernel("FLOOR_DIV", inputs=2)
def floor_divide(site: Site) -> Kernel:
    if _unquantized_kind(site, (*FLOAT, "int8", "int16", "int32")) == "f":
        return lambda left, right: np.floor(np.divide(left, right, dtype=np.float64))
    return lambda left, right: left // _divisor(right)


@kernel("FLOOR_MOD", inputs=2)
def floor_modulo(site: Site) -> Kernel:
    if _unquantized_kind(site, (*FLOAT, "int8", "int16", *INDEX)) == "f":
        return np.mod
    return lambda left, right: left % _divisor(right)


@kernel("POW", inputs=2)
def power(site: Site) -> Kernel:
    _unquantized_kind(site, (*FLOAT, "int32"))
    return np.power


@kernel("ATAN2", inputs=2)
def arctangent(site: Site) -> Kernel:
    dtype = dtype_of(*site.inputs, site.output, among=(*FLOATS, "float64"))
    return lambda y, x: np.arctan2(y, x, dtype=np.promote_types(dtype, np.float32))


@kernel("MAXIMUM", "MINIMUM", inputs=2)
def maximum_or_minimum(site: Site) -> Kernel:
    """Like LiteRT, it compares stored values and never rescales them."""
    dtype_of(*site.inputs, site.output, among=FLOATS + QUANTIZED_16 + INDEX)
    choose: np.ufunc = np.maximum if site.layer.op_type == "MAXIMUM" else np.minimum
    return choose


@kernel("ADD_N")
def add_many(site: Site) -> Kernel:
    require(len(site.inputs) >= 2, "it has fewer than two inputs")
    _unquantized_kind(site, (*FLOAT, "int32"))

    def run(*terms: Array) -> Array:
        if len({term.shape for term in terms}) > 1:
            raise ValueError("the terms must have the same shape")
        return np.asarray(reduce(np.add, terms))

    return run


def _is_quantized(site: Site, plain: tuple[str, ...]) -> bool:
    """Where int16 is one of the `plain` types, it can be either."""
    dtype = dtype_of(*site.inputs, site.output, among=dict.fromkeys(plain + QUANTIZED_16)).name
    if dtype == "int16" and dtype in plain:
        return any(info.quantization for info in (*site.inputs, site.output))
    return dtype in (*QUANTIZED, "int16")


def _quantized(site: Site) -> tuple[Quantized, Quantized, Quantized]:
    first, second, _ = all_quantized(*site.inputs, site.output)
    return first, second, Quantized.of(site.output, fused_bounds(site))


def _unquantized_kind(site: Site, dtypes: tuple[str, ...]) -> str:
    dtype = dtype_of(*site.inputs, site.output, among=dtypes)
    if dtype.name in QUANTIZED_16 and any(info.quantization for info in site.inputs):
        raise Refusal("it has no quantized form")
    return dtype.kind


def _activated(site: Site, combine: Kernel) -> Kernel:
    activate = clamp(fused_bounds(site))
    return lambda left, right: activate(combine(left, right))


def _divisor(values: Array) -> Array:
    if not values.all():
        raise ZeroDivisionError("an integer is divided by zero")
    return values
