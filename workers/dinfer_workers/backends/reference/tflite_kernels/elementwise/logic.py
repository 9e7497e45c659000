"""Comparisons, logic and operations on bits. By now every boolean is 0 or 1."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    QUANTIZED,
    Quantized,
    dtype_of,
    require_same_quantization,
)

_EQUALITIES: dict[str, np.ufunc] = {"EQUAL": np.equal, "NOT_EQUAL": np.not_equal}
_COMPARISONS = _EQUALITIES | {
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
}
_INTEGERS = (*QUANTIZED, "int16", "uint16", "uint32", *INDEX)
# Quantized values are compared as real numbers with this many bits of fraction.
_FRACTION_BITS = 8


@kernel(*_COMPARISONS, inputs=2)
def compare(site: Site) -> Kernel:
    """Except for EQUAL and NOT_EQUAL, int16 operands must be quantized alike."""
    dtype, is_equality = dtype_of(*site.inputs), site.layer.op_type in _EQUALITIES
    dtype_of(site.output, among=("bool",))
    if not (is_equality and dtype.kind in "bO"):
        dtype_of(site.input(0), among=("float16", "bfloat16", *FLOAT, "float64", *_INTEGERS))
    comparison = _COMPARISONS[site.layer.op_type]
    is_rescaled = dtype.name in QUANTIZED or (dtype == np.int16 and is_equality)
    if not is_rescaled or not any(info.quantization for info in site.inputs):
        if dtype == np.int16:
            require_same_quantization(*site.inputs)
        return comparison
    first, second = map(Quantized.of, site.inputs)
    if max(first.scale, second.scale) >= 1:  # LiteRT shifts by a negative count, so it is no guide
        return lambda left, right: comparison(
            first.centred(left) * first.scale, second.centred(right) * second.scale
        )
    from_first, from_second = Multiplier.of(first.scale), Multiplier.of(second.scale)
    return lambda left, right: comparison(
        from_first.apply(first.centred(left) << _FRACTION_BITS),
        from_second.apply(second.centred(right) << _FRACTION_BITS),
    )


@kernel("LOGICAL_NOT", inputs=1)
@kernel("LOGICAL_AND", "LOGICAL_OR", inputs=2)
def logical(site: Site) -> Kernel:
    dtype_of(*site.inputs, site.output, among=("bool",))
    operation: np.ufunc = getattr(np, site.layer.op_type.lower())
    return operation


@kernel("SELECT", "SELECT_V2", inputs=3)
def select(site: Site) -> Kernel:
    dtype_of(site.input(0), among=("bool",))
    dtype_of(*site.inputs[1:], site.output)
    if site.layer.op_type == "SELECT_V2":
        return np.where

    def run(condition: Array, then: Array, otherwise: Array) -> Array:
        # Here a list of conditions picks whole rows: it lines up with the first axis, not the last.
        rows = condition.reshape(-1, *[1] * (then.ndim - 1)) if condition.ndim == 1 else condition
        return np.where(rows, then, otherwise)

    return run


@kernel("BITWISE_XOR", inputs=2)
def bitwise_xor(site: Site) -> Kernel:
    dtype_of(*site.inputs, site.output, among=_INTEGERS)
    return np.bitwise_xor


@kernel("RIGHT_SHIFT", inputs=2)
def right_shift(site: Site) -> Kernel:
    most = 8 * dtype_of(*site.inputs, site.output, among=_INTEGERS).itemsize - 1
    return lambda values, bits: values >> bits.clip(0, most)
