"""The LSTM operators, and their arithmetic with float activations."""

import math
from collections.abc import Callable

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    clamp,
    dtype_of,
)
from dinfer_workers.backends.reference.tflite_kernels.recurrent.basic_lstm import basic_lstm
from dinfer_workers.backends.reference.tflite_kernels.recurrent.integer_lstm import integer_scan
from dinfer_workers.backends.reference.tflite_kernels.recurrent.lstm_operands import GatePlaces, LstmPlaces
from dinfer_workers.backends.reference.tflite_kernels.recurrent.recurrence import (
    Operands,
    Product,
    Scan,
    activation,
    both_ways,
    one_way,
    real_product,
    real_weights,
    sigmoid,
)

_BASIC = 1


@kernel("LSTM", inputs=(5, 24), outputs=(1, 4))
@kernel("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs=(20, 24))
def lstm(site: Site) -> Kernel:
    """float32, hybrid, and int8 with an int16 cell. LSTM's basic kernel: float32 and uint8."""
    if site.options.get("kernel_type") == _BASIC:
        return basic_lstm(site)
    require(len(site.outputs) == 1, f"it has {len(site.outputs)} outputs, not 1")
    places = LstmPlaces.of(site, first=1, state=18, normalization=20)
    site.updates(places.hidden, places.cell)
    is_integer = dtype_of(site.input(0), site.output, among=(*FLOAT, "int8")) == np.int8
    scan = integer_scan(site, places) if is_integer else _real_scan(site, places)
    return one_way(site, scan, is_sequence=site.layer.op_type != "LSTM")


@kernel("BIDIRECTIONAL_SEQUENCE_LSTM", inputs=48, outputs=(1, 2))
def bidirectional_lstm(site: Site) -> Kernel:
    """float32 and hybrid."""
    ahead = LstmPlaces.of(site, first=1, state=35, auxiliary=40)
    behind = LstmPlaces.of(site, first=18, state=37, auxiliary=44)
    site.updates(ahead.hidden, ahead.cell, behind.hidden, behind.cell)
    is_weighted = bool(ahead.forget_gate.auxiliary_weights)
    return both_ways(site, _real_scan(site, ahead), _real_scan(site, behind), 39, is_weighted)


class _Gate:
    def __init__(self, site: Site, places: GatePlaces, activate: Callable[[Array], Array] = sigmoid) -> None:
        self._places, self._activate = places, activate
        dtype_of(site.input(places.bias), site.input(places.normalization or places.bias), among=FLOAT)
        self._from_input = real_product(site, places.input_weights)
        self._from_hidden = real_product(site, places.recurrent_weights)
        self._from_auxiliary = (
            real_product(site, places.auxiliary_weights) if places.auxiliary_weights else None
        )
        self._peephole = real_weights(site, places.peephole) if places.peephole else None

    def drive(self, operands: Operands, data: Array, auxiliary: Array | None) -> Array:
        """The inputs' share of the gate, for every step at once."""
        sums = self._from_input(operands, data)
        if not self._places.normalization:
            sums += operands[self._places.bias]
        if self._from_auxiliary and auxiliary is not None:
            sums += self._from_auxiliary(operands, auxiliary)
        return sums

    def __call__(self, operands: Operands, drive: Array, hidden: Array, cell: Array) -> Array:
        sums = drive + self._from_hidden(operands, hidden)
        if self._peephole:
            sums += self._peephole(operands) * cell
        if self._places.normalization:
            sums = (sums - sums.mean(axis=1, keepdims=True)) / np.sqrt(sums.var(axis=1, keepdims=True) + 1e-8)
            sums = sums * operands[self._places.normalization] + operands[self._places.bias]
        return self._activate(sums)


def _real_scan(site: Site, places: LstmPlaces) -> Scan:
    dtype_of(site.input(places.hidden), site.input(places.cell), among=FLOAT)
    squash, project, clip_cell = activation(site), _projection(site, places), _clip(site, "cell_clip")
    admit = _Gate(site, places.input_gate) if places.input_gate else None
    forget, emit = _Gate(site, places.forget_gate), _Gate(site, places.output_gate)
    propose = _Gate(site, places.cell_gate, squash)

    def scan(operands: Operands, data: Array, auxiliary: Array | None) -> tuple[Array, ...]:
        drives = {
            gate: gate.drive(operands, data, auxiliary) for gate in (admit, forget, propose, emit) if gate
        }
        cell = operands[places.cell].reshape(drives[forget].shape[1:])
        hidden = operands[places.hidden].reshape(len(cell), -1)
        outputs = np.empty((len(data), *hidden.shape), np.float32)
        for step in range(len(data)):
            kept = forget(operands, drives[forget][step], hidden, cell)
            admitted = admit(operands, drives[admit][step], hidden, cell) if admit else 1 - kept
            cell = clip_cell(kept * cell + admitted * propose(operands, drives[propose][step], hidden, cell))
            emitted = emit(operands, drives[emit][step], hidden, cell) * squash(cell)
            hidden = outputs[step] = project(operands, emitted)
        return (
            outputs,
            hidden.reshape(operands[places.hidden].shape),
            cell.reshape(operands[places.cell].shape),
        )

    return scan


def _projection(site: Site, places: LstmPlaces) -> Product:
    if not places.projection:
        return lambda _operands, rows: rows
    product, clip, bias = (
        real_product(site, places.projection),
        _clip(site, "proj_clip"),
        places.projection_bias,
    )
    if bias:
        dtype_of(site.input(bias), among=FLOAT)
    return lambda operands, rows: clip(product(operands, rows) + (operands[bias] if bias else 0))


def _clip(site: Site, option: str) -> Callable[[Array], Array]:
    limit = site.options.get(option, 0)
    require(limit >= 0, f"its {option} is negative")
    return clamp((-limit, limit) if limit else (-math.inf, math.inf))
