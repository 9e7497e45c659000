"""TensorFlow 1's BasicLSTMCell: one matrix for all four gates. Its last two outputs are scratch space."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import (
    Multiplier,
    multiply,
    saturate,
    shift_left,
    shift_right,
)
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels.common.operands import FLOAT, Quantized, dtype_of
from dinfer_workers.backends.reference.tflite_kernels.recurrent.recurrence import sigmoid

_GATE_INTEGER_BITS, _CELL_INTEGER_BITS = 3, 4


def basic_lstm(site: Site) -> Kernel:
    require((len(site.inputs), len(site.outputs)) == (5, 4), "the basic kernel has 5 inputs and 4 outputs")
    site.updates(1, 4)
    if dtype_of(*site.inputs[:3], *site.outputs[::2], among=(*FLOAT, "uint8")) == np.uint8:
        return _quantized(site)
    dtype_of(*site.inputs, *site.outputs)

    def run(data: Array, hidden: Array, weights: Array, bias: Array, cell: Array) -> tuple[Array, ...]:
        joined = np.concatenate([data, hidden], axis=-1)
        sums = joined @ weights.T + bias
        admitted, proposed, kept, emitted = np.split(sums, 4, axis=-1)
        cell = sigmoid(admitted) * np.tanh(proposed) + sigmoid(kept) * cell
        hidden = sigmoid(emitted) * np.tanh(cell)
        return hidden, cell, joined, sums, hidden, cell

    return run


def _quantized(site: Site) -> Kernel:
    """The operator fixes the quantization: activations span [-1, 1), and the cell [-16, 16)."""
    dtype_of(site.input(3), among=("int32",))
    dtype_of(site.input(4), *site.outputs[1::2], among=("int16",))
    cell_scale = Quantized.of(site.outputs[1]).scale
    require(abs(cell_scale * 2 ** (15 - _CELL_INTEGER_BITS) - 1) < 1e-3, "its cell's scale is not 2**-11")
    activations, stored = Quantized(np.dtype(np.uint8), 2**-7, 128, 0, 255), Quantized.of(site.input(2))
    matrix = site.prepare(2, lambda weights: stored.centred(weights, np.float64).T)
    to_gates = Multiplier.of(Quantized.of(site.input(3)).scale * 2 ** (15 - _GATE_INTEGER_BITS))
    left, right = max(int(to_gates.exponent), 0), max(-int(to_gates.exponent), 0)

    def run(data: Array, hidden: Array, weights: Array, bias: Array, cell: Array) -> tuple[Array, ...]:
        joined = np.concatenate([data, hidden], axis=-1)
        products = (activations.centred(joined, np.float64) @ matrix(weights)).astype(np.int64)
        # LiteRT leaves this product to its matrix library, which rounds ties upwards both times.
        scaled = multiply((products + bias) << left, to_gates.mantissa)
        sums = saturate((scaled + 2**right // 2) >> right, 16)
        admitted, _, kept, emitted = np.split(fixed_point.logistic(sums, _GATE_INTEGER_BITS, 16), 4, axis=-1)
        proposed = fixed_point.tanh(np.split(sums, 4, axis=-1)[1], _GATE_INTEGER_BITS, 16)
        added = shift_right(multiply(admitted, proposed, 16), _CELL_INTEGER_BITS)
        cell = saturate(added + multiply(kept, cell, 16), 16)
        squashed = fixed_point.tanh(shift_left(cell, 1, 16), _CELL_INTEGER_BITS - 1, 16)
        hidden = activations.store(shift_right(multiply(emitted, squashed, 16), 8))
        return hidden, cell, joined, sums, hidden, cell

    return run
