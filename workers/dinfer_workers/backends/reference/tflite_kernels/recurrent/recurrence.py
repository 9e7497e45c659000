"""What recurrent layers share: their weights, their activations and their walk through time."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels.common import hybrid
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED,
    Quantized,
    clamp,
    dtype_of,
    fused_bounds,
    require_rank,
)

Operands: TypeAlias = Sequence[Any]
"""All the operands of a layer. Its parts know their own places among them."""
Product: TypeAlias = Callable[[Operands, Array], Array]
Scan: TypeAlias = Callable[[Operands, Array, Array | None], tuple[Array, ...]]
"""From a sequence and any auxiliary one, time first, to the output at each step and then the last state."""

_TANH, _SIGN_BIT = 4, 5


def activation(site: Site) -> Callable[[Array], Array]:
    code = site.options.get("fused_activation_function")
    if code == _SIGN_BIT:
        return lambda values: np.signbit(values).astype(np.float32)
    return np.tanh if code == _TANH else clamp(fused_bounds(site))


def sigmoid(values: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-values))
    return result


def symmetric_scale(info: TensorInfo) -> np.float32:
    dtype_of(info, among=(*QUANTIZED, "int16"))
    weights = Quantized.of(info)
    # Old converters labelled signed bytes uint8, with a zero point that means nothing.
    require(not weights.zero or weights.dtype == np.uint8, f"{info.name!r} has a zero point")
    return np.float32(weights.scale)


def real_weights(site: Site, index: int) -> Callable[[Operands], Array]:
    """Weights that a hybrid layer uses as floats."""
    is_float = dtype_of(site.input(index), among=FLOAT + QUANTIZED).kind == "f"
    if is_float:
        return lambda operands: operands[index]
    scale = symmetric_scale(site.input(index))
    prepared = site.prepare(index, lambda weights: weights.view(np.int8) * scale)
    return lambda operands: prepared(operands[index])


def real_product(site: Site, index: int) -> Product:
    """Floats times a matrix of float or 8-bit weights, or times the diagonal of one."""
    if dtype_of(site.input(index), among=FLOAT + QUANTIZED).kind == "f":
        if len(site.input(index).shape or ()) == 1:
            return lambda operands, rows: rows * operands[index]
        require_rank(2, site.input(index))
        return lambda operands, rows: rows @ operands[index].T
    require_rank(2, site.input(index))
    scale, matrix = float(symmetric_scale(site.input(index))), site.prepare(index, hybrid.weight_matrix)
    asymmetric = site.options.get("asymmetric_quantize_inputs", False)
    return lambda operands, rows: hybrid.quantize_rows(rows, asymmetric).times(matrix(operands[index]), scale)


def integer_product(site: Site, index: int, source: Quantized) -> Product:
    """Exact sums of int8 values, less their zero point, times a matrix of int8 weights."""
    dtype_of(site.input(index), among=("int8",))
    require_rank(2, site.input(index))
    matrix = site.prepare(index, hybrid.weight_matrix)
    return lambda operands, rows: (source.centred(rows, np.float32) @ matrix(operands[index])).astype(
        np.int64
    )


def one_way(site: Site, scan: Scan, is_sequence: bool) -> Kernel:
    """A layer that takes one step, or runs forwards through a sequence."""
    if is_sequence:
        require_rank(3, site.input(0))
    time_axis = 1 if is_sequence and not site.options.get("time_major") else 0

    def run(*operands: Any) -> tuple[Array, ...]:
        data = operands[0]
        outputs, *state = scan(operands, data.swapaxes(0, time_axis) if data.ndim == 3 else data[None], None)
        return (outputs.swapaxes(0, time_axis) if data.ndim == 3 else outputs[0]), *state

    return run


def both_ways(site: Site, forwards: Scan, backwards: Scan, auxiliary: int, is_weighted: bool) -> Kernel:
    """An auxiliary input with weights goes to both directions. Without, it is the backward one's input."""
    sequences = [info for info in (site.input(0), site.optional_input(auxiliary)) if info]
    dtype_of(*sequences, *site.outputs, among=FLOAT)
    require_rank(3, *sequences)
    require(
        len(sequences) == 2 or not is_weighted, "it has weights for an auxiliary input, but no such input"
    )
    merges = bool(site.options.get("merge_outputs"))
    require(len(site.outputs) == 2 - merges, "merge_outputs does not suit the number of its outputs")
    time_axis = 0 if site.options.get("time_major") else 1

    def run(*operands: Any) -> tuple[Array, ...]:
        data = operands[0].swapaxes(0, time_axis)
        other = data if operands[auxiliary] is None else operands[auxiliary].swapaxes(0, time_axis)
        ahead, *ahead_state = forwards(operands, data, other if is_weighted else None)
        reverse = (data[::-1], other[::-1]) if is_weighted else (other[::-1], None)
        behind, *behind_state = backwards(operands, *reverse)
        outputs = [np.concatenate([ahead, behind[::-1]], axis=-1)] if merges else [ahead, behind[::-1]]
        return *(output.swapaxes(0, time_axis) for output in outputs), *ahead_state, *behind_state

    return run
