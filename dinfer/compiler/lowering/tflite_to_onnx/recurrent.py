"""Recurrent layers with float activations.

Each is a Scan over its cell. ONNX's own LSTM cannot clip the cell's state, as Keras's converter asks for.
"""

from collections.abc import Callable, Sequence

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.layout import shape_of
from dinfer.compiler.lowering.tflite_to_onnx.table import rule
from dinfer.compiler.lowering.tflite_to_onnx.weighted import activated, weights

Cell = Callable[..., Sequence[Value]]
"""From the input's share of one step and the states, to the next states. The first is also the output."""

_TANH = 4
_ADMIT, _FORGET, _PROPOSE, _EMIT = _GATES = range(4)
# Where each run of an LSTM's operands starts. Most runs have one operand for each gate.
_FROM_INPUT, _FROM_HIDDEN, _BIASES, _PROJECTION, _HIDDEN, _NORMALIZATION = 1, 5, 12, 16, 18, 20
_PEEPHOLES = {_ADMIT: 9, _FORGET: 10, _EMIT: 11}
_VARIANCE_FLOOR = 1e-8


@rule("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(b: OnnxBuilder) -> Value:
    drive = _sequence(b).op("MatMul", weights(b, 1, (1, 0))) + b.stored(3)
    from_state = weights(b, 2)
    return _scan(
        b, drive, [4], lambda step, state: [_squash(b, state.op("Gemm", from_state, step, transB=1))]
    )


@rule("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(b: OnnxBuilder) -> Value:
    if b.option("kernel_type"):
        raise Refusal("it uses the basic kernel")
    gates = _GATES if b.has(_FROM_INPUT) else _GATES[1:]
    is_normalized = b.has(_NORMALIZATION + _FORGET)

    def joined(first: int) -> Value:
        return b.op("Concat", *(weights(b, first + gate) for gate in gates), axis=0)

    drive = _sequence(b).op("MatMul", joined(_FROM_INPUT).transpose((1, 0)))
    drive, from_hidden = drive if is_normalized else drive + joined(_BIASES), joined(_FROM_HIDDEN)

    def step(inputs: Value, hidden: Value, cell: Value) -> list[Value]:
        whole = hidden.op("Gemm", from_hidden, inputs, transB=1)
        parts = dict(
            zip(gates, b.ops("Split", len(gates), whole, axis=1, num_outputs=len(gates)), strict=True)
        )

        def gate(number: int, cell: Value) -> Value:
            sums = parts[number]
            if number in _PEEPHOLES and b.has(_PEEPHOLES[number]):
                sums += weights(b, _PEEPHOLES[number]) * cell
            if is_normalized:
                gain, shift = b.stored(_NORMALIZATION + number), b.stored(_BIASES + number)
                sums = sums.op("LayerNormalization", gain, shift, epsilon=_VARIANCE_FLOOR)
            return _squash(b, sums) if number == _PROPOSE else sums.op("Sigmoid")

        kept = gate(_FORGET, cell)
        admitted = gate(_ADMIT, cell) if _ADMIT in gates else 1 - kept
        cell = _clipped(kept * cell + admitted * gate(_PROPOSE, cell), b.option("cell_clip"))
        hidden = gate(_EMIT, cell) * _squash(b, cell)
        if b.has(_PROJECTION):
            shift = b.stored(_PROJECTION + 1) if b.has(_PROJECTION + 1) else None
            hidden = _clipped(
                hidden.op("Gemm", weights(b, _PROJECTION), shift, transB=1), b.option("proj_clip")
            )
        return [hidden, cell]

    return _scan(b, drive, [_HIDDEN, _HIDDEN + 1], step)


def _squash(b: OnnxBuilder, value: Value) -> Value:
    return value.op("Tanh") if b.option("fused_activation_function") == _TANH else activated(b, value)


def _clipped(value: Value, limit: float) -> Value:
    return value.op("Clip", -limit, limit) if limit > 0 else value


def _time_first(b: OnnxBuilder) -> tuple[int, ...]:
    """The transpose that puts time first is also the one back."""
    return (1, 0, 2) if "SEQUENCE" in b.layer.op_type and not b.option("time_major") else (0, 1, 2)


def _sequence(b: OnnxBuilder) -> Value:
    data = b.stored(0)
    if data.dtype.kind != "f":
        raise Refusal("its integer form rounds at every gate of every step, which ONNX cannot express")
    return data.unsqueeze([0]) if data.rank == 2 else data.transpose(_time_first(b))


def _scan(b: OnnxBuilder, drive: Value, places: Sequence[int], cell: Cell) -> Value:
    """Runs through `drive`, and updates the variables at `places`."""
    variables = {state.before for state in b.source.state}
    if not variables.issuperset(b.layer.inputs[place] for place in places):
        raise Refusal("its state is not a variable")
    starts = [b.stored(place).reshape([drive.size(1), -1]) for place in places]
    states = [b.placeholder(start.dtype, start.shape) for start in starts]
    one_step = b.placeholder(drive.dtype, drive.dims[1:])

    def build() -> list[Value]:
        following = cell(one_step, *states)
        return [*following, following[0]]

    ends = [b.placeholder(start.dtype, start.shape) for start in starts]
    outputs = b.placeholder(drive.dtype, (drive.dims[0], *starts[0].dims))
    body = b.body([*states, one_step], build)
    b.with_bodies("Scan", [*starts, drive], [*ends, outputs], body=body, num_scan_inputs=1)
    for place, end in zip(places, ends, strict=True):
        b.give(b.layer.inputs[place], end.reshape(shape_of(b.stored(place))))
    return outputs.squeeze([0]) if b.stored(0).rank == 2 else outputs.transpose(_time_first(b))
