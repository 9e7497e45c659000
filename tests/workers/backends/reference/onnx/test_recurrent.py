"""RNN, GRU and LSTM against onnxruntime."""

import itertools

import numpy as np
import pytest

from dinfer.errors import InputError
from tests.support.engines import assert_close
from tests.workers.backends.reference.onnx.models import single

STEPS, BATCH, DEPTH, WIDTH = 5, 3, 4, 6
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
every_op = pytest.mark.parametrize("op", GATES)


@pytest.fixture
def operands(floats):
    def operands(op, direction="forward", lengths=None):
        count, rows = 1 + (direction == "bidirectional"), GATES[op] * WIDTH
        weights = [floats(count, rows, DEPTH) / 2, floats(count, rows, WIDTH) / 3, floats(count, 2 * rows)]
        extra = [floats(count, BATCH, WIDTH), floats(count, 3 * WIDTH)] if op == "LSTM" else []
        return [
            floats(STEPS, BATCH, DEPTH),
            *weights,
            lengths and np.int32(lengths),
            floats(count, BATCH, WIDTH),
            *extra,
        ]

    return operands


def outputs(op):
    return 3 if op == "LSTM" else 2


@every_op
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_operands_and_options(check_op, operands, op, direction):
    own = {"RNN": {}, "GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}[op]
    for lengths, count, options in itertools.product(
        [None, [5, 1, 3], [2, 0, 4]], [3, 5, 8], [{}, own, {"clip": 0.7}]
    ):
        given = operands(op, direction, lengths)[:count]
        check_op(op, given, 14, outputs(op), direction=direction, hidden_size=WIDTH, **options)


@every_op
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", 0),
        ("Softsign", 0),
        ("Softplus", 0),
        ("LeakyRelu", 1),
        ("ThresholdedRelu", 1),
        ("Elu", 1),
        ("Affine", 2),
        ("ScaledTanh", 2),
        ("HardSigmoid", 2),
    ],
)
def test_activations(check_op, operands, op, name, parameters):
    names = {"RNN": [name], "GRU": ["Sigmoid", name], "LSTM": ["Sigmoid", name, "Tanh"]}[op]
    options = dict([("activation_alpha", [0.3]), ("activation_beta", [0.6])][:parameters])
    check_op(op, operands(op), 7, outputs(op), hidden_size=WIDTH, activations=names, **options)


@every_op
def test_batch_first_is_the_same_transposed(run, operands, op):
    given = operands(op, "bidirectional", [5, 1, 3])
    flipped = [value.swapaxes(0, 1) if place in (0, 5, 6) else value for place, value in enumerate(given)]
    options = {"outputs": outputs(op), "direction": "bidirectional", "hidden_size": WIDTH}
    history, *finals = run(*single(op, given, **options))
    expected = [history.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)]
    assert_close(run(*single(op, flipped, layout=1, **options)), expected)


def test_a_length_beyond_the_sequence_is_an_input_error(run, operands):
    with pytest.raises(InputError, match="sequence lengths of 0 to 5"):
        run(*single("GRU", operands("GRU", lengths=[6, 1, 1]), hidden_size=WIDTH))
