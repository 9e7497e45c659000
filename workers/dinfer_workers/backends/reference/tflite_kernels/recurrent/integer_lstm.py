"""The LSTM with int8 activations and weights, and with gates and cell in 16-bit fixed point."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic import fixed_point
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, saturate, shift_right
from dinfer_workers.backends.reference.kernel import Site, require
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    Quantized,
    dtype_of,
    require_rank,
)
from dinfer_workers.backends.reference.tflite_kernels.recurrent.lstm_operands import GatePlaces, LstmPlaces
from dinfer_workers.backends.reference.tflite_kernels.recurrent.recurrence import (
    Operands,
    Product,
    Scan,
    activation,
    integer_product,
    symmetric_scale,
)

_GATE_INTEGER_BITS = 3
_INTERMEDIATES = 5
"""Tensors that hold only a quantization: one for each gate's sum, then the hidden value's."""


@cache
def _table(function: Callable[[Array, int, int], Array], integer_bits: int) -> Array:
    """A function's value for every int16. A negative one indexes from the end."""
    return function(np.arange(2**16).astype(np.int16), integer_bits, 16).astype(np.int32)


def _intermediate(site: Site, number: int) -> Quantized:
    tensors = site.layer.details.get("intermediates", ())
    require(len(tensors) == _INTERMEDIATES, f"with integers it needs {_INTERMEDIATES} intermediate tensors")
    stated = tensors[number].get("quantization", {})
    require(stated.get("scale") and stated["scale"][0] > 0, f"its intermediate tensor {number} has no scale")
    return Quantized(np.dtype(np.int8), stated["scale"][0], (stated.get("zero_point") or (0,))[0], -128, 127)


class _Gate:
    def __init__(self, site: Site, lstm: LstmPlaces, places: GatePlaces, number: int) -> None:
        self._places = places
        self._is_row_by_row = site.layer.op_type != "LSTM" and not site.options.get("time_major")
        dtype_of(site.input(places.bias), among=("int32",))
        scale = np.float32(_intermediate(site, number).scale if places.normalization else 2**-12)

        def term(weights: int, operand: int) -> tuple[Product, Multiplier]:
            source = Quantized.of(site.input(operand))
            factor = symmetric_scale(site.input(weights)) * np.float32(source.scale) / scale
            return integer_product(site, weights, source), Multiplier.of(factor)

        self._input_product, self._from_input = term(places.input_weights, 0)
        self._hidden_product, self._from_hidden = term(places.recurrent_weights, lstm.hidden)
        if places.peephole:
            weights, cell = site.input(places.peephole), site.input(lstm.cell)
            dtype_of(weights, among=("int16",))
            self._from_cell = Multiplier.of(symmetric_scale(cell) * symmetric_scale(weights) / scale)
        if places.normalization:
            weights = site.input(places.normalization)
            dtype_of(weights, among=("int16",))
            self._from_normalized = Multiplier.of(symmetric_scale(weights) * 2**12)
            self._least_variance = max(1, int(10000 * symmetric_scale(weights)))
        function = fixed_point.tanh if places is lstm.cell_gate else fixed_point.logistic
        self._activation = _table(function, _GATE_INTEGER_BITS)

    def drive(self, operands: Operands, data: Array) -> Array:
        """The input's share of the gate, for every step at once."""
        bias = 0 if self._places.normalization else operands[self._places.bias]
        return saturate(self._from_input.apply(self._input_product(operands, data) + bias), 16)

    def __call__(self, operands: Operands, drive: Array, hidden: Array, cell: Array) -> Array:
        places = self._places
        sums = saturate(drive + self._from_hidden.apply(self._hidden_product(operands, hidden)), 16)
        if places.peephole:
            sums = self._with_peephole(sums, operands[places.peephole], cell, hidden.shape[1])
        if places.normalization:
            sums = self._normalized(sums, operands[places.normalization], operands[places.bias])
        activated: Array = self._activation[sums]
        return activated

    def _with_peephole(self, sums: Array, weights: Array, cell: Array, outputs: int) -> Array:
        """LiteRT takes the cell's rows to be as long as the output's, which a projection may shorten."""
        rows_at_once = 1 if self._is_row_by_row else len(cell)
        spread = np.tile(weights[:outputs].astype(np.int64), rows_at_once)
        terms = cell.reshape(len(cell) // rows_at_once, -1)[:, : spread.size] * spread
        padded = np.pad(self._from_cell.apply(terms), ((0, 0), (0, rows_at_once * (cell.shape[1] - outputs))))
        return saturate(sums + padded.reshape(sums.shape), 16)

    def _normalized(self, sums: Array, weights: Array, bias: Array) -> Array:
        """The mean and the normalized values have ten more bits of fraction than the sums."""
        count = sums.shape[1]
        mean = _divided(sums.sum(axis=1, keepdims=True) << 10, count)
        variance = ((sums * sums).sum(axis=1, keepdims=True) * (2**20 // count) - mean * mean) >> 20
        spread = fixed_point.inverse_square_root(np.where(variance < 1, self._least_variance, variance))
        scaled = (spread.apply((sums << 10) - mean) * weights + bias).astype(np.int32)
        return saturate(self._from_normalized.apply(shift_right(scaled.astype(np.int64), 10)), 16)


def _divided(values: Array, divisor: int) -> Array:
    """C's division, which rounds towards zero."""
    quotients: Array = np.sign(values) * (np.abs(values) // divisor)
    return quotients


def integer_scan(site: Site, places: LstmPlaces) -> Scan:
    dtype_of(site.input(0), site.input(places.hidden), site.output, among=("int8",))
    dtype_of(site.input(places.cell), among=("int16",))
    require(activation(site) is np.tanh, "with integers its activation must be TANH")
    cell_scale = symmetric_scale(site.input(places.cell))
    cell_bits = 15 + round(math.log2(cell_scale))
    is_fixed_point = 0 <= cell_bits <= 6 and abs(15 + math.log2(cell_scale) - cell_bits) < 1e-3
    require(is_fixed_point, "its cell's scale is not a power of two from 2**-15 to 2**-9")
    cell_clip = _clip_steps(site, "cell_clip", cell_scale, 2**15 - 1)
    squash, project = _table(fixed_point.tanh, cell_bits), _projection(site, places)
    unprojected = _intermediate(site, 4)
    to_unprojected = Multiplier.of(np.float32(2**-30 / unprojected.scale))
    admit = _Gate(site, places, places.input_gate, 0) if places.input_gate else None
    forget, propose, emit = (
        _Gate(site, places, gate, number)
        for number, gate in enumerate((places.forget_gate, places.cell_gate, places.output_gate), start=1)
    )

    def scan(operands: Operands, data: Array, _auxiliary: Array | None) -> tuple[Array, ...]:
        drives = {gate: gate.drive(operands, data) for gate in (admit, forget, propose, emit) if gate}
        cell = operands[places.cell].reshape(drives[forget].shape[1:])
        hidden = operands[places.hidden].reshape(len(cell), -1)
        outputs = np.empty((len(data), *hidden.shape), np.int8)
        for step in range(len(data)):
            kept = forget(operands, drives[forget][step], hidden, cell)
            admitted = admit(operands, drives[admit][step], hidden, cell) if admit else 2**15 - 1 - kept
            proposed = propose(operands, drives[propose][step], hidden, cell)
            cell = saturate(
                shift_right(kept * cell, 15) + shift_right(admitted * proposed, 15 + cell_bits), 16
            )
            if cell_clip > 0:
                cell = cell.clip(-cell_clip, cell_clip)
            emitted = emit(operands, drives[emit][step], hidden, cell) * squash[cell]
            hidden = outputs[step] = project(operands, unprojected.rescale(emitted, to_unprojected))
        return (
            outputs,
            hidden.reshape(operands[places.hidden].shape),
            cell.reshape(operands[places.cell].shape),
        )

    return scan


def _projection(site: Site, places: LstmPlaces) -> Product:
    if not places.projection:
        return lambda _operands, rows: rows
    if places.projection_bias:
        dtype_of(site.input(places.projection_bias), among=("int32",))
    weights = site.input(places.projection)
    require_rank(2, weights)
    outputs, cells = weights.static_shape or (0, 0)
    require(
        outputs <= cells or not places.forget_gate.peephole, "it has peepholes and more outputs than cells"
    )
    source, result = _intermediate(site, 4), Quantized.of(site.input(places.hidden))
    product = integer_product(site, places.projection, source)
    multiplier = Multiplier.of(symmetric_scale(weights) * np.float32(source.scale) / np.float32(result.scale))
    clip = _clip_steps(site, "proj_clip", np.float32(Quantized.of(site.output).scale), 127)

    def project(operands: Operands, rows: Array) -> Array:
        bias = operands[places.projection_bias] if places.projection_bias else 0
        projected = result.rescale(product(operands, rows) + bias, multiplier)
        return projected.clip(-clip, clip) if clip > 0 else projected

    return project


def _clip_steps(site: Site, option: str, scale: np.float32, most: int) -> int:
    """0 if there is no clipping."""
    return int(min(float(np.float32(site.options.get(option, 0)) / scale), most))
