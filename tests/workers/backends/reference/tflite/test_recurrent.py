"""LSTMs, RNNs and SVDF against LiteRT, over several requests so that the state counts too."""

import itertools

import numpy as np
import pytest

from dinfer.errors import InputError
from tests.support.engines import assert_close
from tests.support.single_op import (
    SingleOp,
    Tensor,
    check_sequence,
    constant,
    quantization,
    random,
    result,
    run_both,
)

BATCH, STEPS, DEPTH, CELLS = 3, 4, 5, 8
NONE, RELU, RELU6, TANH = 0, 1, 3, 4
KINDS = ["float", "symmetric", "asymmetric", "uint8"]


class Parts:
    """Operands for a layer with float activations. Its weights are floats, or 8-bit in the other kinds."""

    def __init__(self, rng, kind):
        self.rng, self.kind = rng, kind
        self.options = {"asymmetric_quantize_inputs": kind == "asymmetric"}

    def floats(self, *shape):
        return constant(self.rng.normal(0, 0.5, shape), "float32")

    def weights(self, *shape):
        if self.kind == "float":
            return self.floats(*shape)
        values = self.rng.integers(-127, 128, shape).astype("uint8" if self.kind == "uint8" else "int8")
        return Tensor(values, quantization(self.rng.uniform(0.003, 0.007)), is_constant=True)

    def sequence(self, time_major, depth=DEPTH):
        return random(self.rng, (STEPS, BATCH, depth) if time_major else (BATCH, STEPS, depth))

    def state(self, size):
        return random(self.rng, (BATCH, size)).as_variable()

    def check(self, backend, op):
        requests = [
            {name: random(self.rng, feed.shape).value for name, feed in op.feeds.items()} for _ in range(3)
        ]
        for actual, expected in run_both(backend, op.graph, requests):
            # In a hybrid layer, a rounding error can move a quantized activation by a whole step. It is rare.
            assert_close(actual, expected, share_of_peak=1e-4 if self.kind == "float" else 0.024)
            for got, want in zip(actual, expected, strict=True):
                assert np.median(abs(got - want)) <= 1e-5 * abs(want).max()


@pytest.fixture(params=KINDS)
def parts(request, rng):
    return Parts(rng, request.param)


FEATURES = [
    "",
    "coupled",
    "peephole",
    "projection",
    "normalized",
    "coupled peephole projection biased",
    "peephole projection biased normalized",
]


def lstm_operands(features, matrix, peephole, bias, normalization, projection_bias):
    """One direction's weights, the size of its output, and its normalization weights."""
    size = 6 if "projection" in features else CELLS

    def per_gate(make, count=4):
        return [None if "coupled" in features and not gate else make() for gate in range(count)]

    weights = [
        *per_gate(lambda: matrix(CELLS, DEPTH)),
        *per_gate(lambda: matrix(CELLS, size)),
        *per_gate(lambda: peephole(CELLS) if "peephole" in features else None, 3),
        *per_gate(lambda: bias(CELLS)),
        matrix(size, CELLS) if "projection" in features else None,
        projection_bias(size) if "biased" in features else None,
    ]
    return weights, size, per_gate(lambda: normalization(CELLS)) if "normalized" in features else []


def real_lstm_operands(parts, features):
    return lstm_operands(features, parts.weights, parts.weights, parts.floats, parts.floats, parts.floats)


@pytest.mark.parametrize("features", FEATURES)
def test_lstm(backend, parts, features):
    weights, size, normalization = real_lstm_operands(parts, features)
    rest = [*weights, parts.state(size), parts.state(CELLS), *normalization]
    for time_major, activation, clip in [(True, TANH, 0), (False, TANH, 0.4), (False, RELU6, 3)]:
        options = parts.options | {
            "fused_activation_function": activation,
            "cell_clip": clip,
            "proj_clip": clip / 2,
        }
        operands = [parts.sequence(time_major), *rest]
        parts.check(
            backend,
            SingleOp(
                "UNIDIRECTIONAL_SEQUENCE_LSTM",
                operands,
                result(),
                "UnidirectionalSequenceLSTMOptions",
                time_major=time_major,
                **options,
            ),
        )
    options = parts.options | {"fused_activation_function": TANH, "cell_clip": 0.9}
    parts.check(
        backend,
        SingleOp("LSTM", [random(parts.rng, (BATCH, DEPTH)), *rest], result(), "LSTMOptions", **options),
    )


def test_lstm_with_diagonal_recurrent_weights(backend, parts):
    weights, size, _ = real_lstm_operands(parts, "")
    weights[4:8] = [parts.floats(CELLS) for _ in range(4)]
    operands = [parts.sequence(False), *weights, parts.state(size), parts.state(CELLS)]
    options = parts.options | {"fused_activation_function": TANH, "diagonal_recurrent_tensors": True}
    parts.check(
        backend,
        SingleOp(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, result(), "UnidirectionalSequenceLSTMOptions", **options
        ),
    )


@pytest.mark.parametrize("auxiliary", ["none", "weighted", "backward"])
@pytest.mark.parametrize("features", ["", "coupled peephole projection biased"])
def test_bidirectional_lstm(backend, parts, features, auxiliary):
    """With batch first and merged outputs, LiteRT steps outside its state: see the test after this one."""
    for time_major, merges in [(True, False), (True, True), (False, False)]:
        (ahead, size, _), (behind, _, _) = (real_lstm_operands(parts, features) for _ in range(2))
        states = [parts.state(size), parts.state(CELLS)] * 2
        extra = None if auxiliary == "none" else parts.sequence(time_major)
        extra_weights = [
            parts.weights(CELLS, DEPTH) if gate and auxiliary == "weighted" else None
            for gate in ahead[:4] * 2
        ]
        operands = [parts.sequence(time_major), *ahead, *behind, *states, extra, *extra_weights]
        options = parts.options | {
            "fused_activation_function": TANH,
            "time_major": time_major,
            "merge_outputs": merges,
        }
        parts.check(
            backend,
            SingleOp(
                "BIDIRECTIONAL_SEQUENCE_LSTM",
                operands,
                [result()] * (2 - merges),
                "BidirectionalSequenceLSTMOptions",
                **options,
            ),
        )


def test_merged_outputs_with_batch_first_are_the_two_outputs_side_by_side(backend, rng):
    parts = Parts(rng, "float")
    weights = [*real_lstm_operands(parts, "")[0], *real_lstm_operands(parts, "")[0]]
    operands = [parts.sequence(False), *weights, *[parts.state(CELLS)] * 4, *[None] * 9]
    apart, merged = (
        SingleOp(
            "BIDIRECTIONAL_SEQUENCE_LSTM", operands, [result()] * (2 - merges), merge_outputs=merges
        ).run(backend)
        for merges in (False, True)
    )
    assert_close(merged, [np.concatenate(apart, axis=-1)])


def test_basic_lstm(backend, rng):
    parts = Parts(rng, "float")
    operands = [
        random(rng, (BATCH, DEPTH)),
        parts.state(CELLS),
        parts.floats(4 * CELLS, DEPTH + CELLS),
        parts.floats(4 * CELLS),
        parts.state(CELLS),
    ]
    parts.check(
        backend,
        SingleOp(
            "LSTM", operands, [result()] * 4, "LSTMOptions", kernel_type=1, fused_activation_function=TANH
        ),
    )


@pytest.mark.parametrize("scale", [0.002, 2**-7, 0.011, 0.07])
def test_basic_lstm_in_uint8(backend, rng, scale):
    data, hidden = (random(rng, (BATCH, size), "uint8", 2**-7, 128) for size in (DEPTH, CELLS))
    cell = random(rng, (BATCH, CELLS), "int16", 2**-11)
    weights = random(rng, (4 * CELLS, DEPTH + CELLS), "uint8", scale, 120).as_constant()
    bias = random(rng, 4 * CELLS, "int32", scale / 128).as_constant()
    operands = [data, hidden.as_variable(), weights, bias, cell.as_variable()]
    op = SingleOp(
        "LSTM",
        operands,
        [hidden.alike(), cell.alike()] * 2,
        "LSTMOptions",
        kernel_type=1,
        fused_activation_function=TANH,
    )
    check_sequence(
        backend, op.graph, [{"in0": random(rng, (BATCH, DEPTH), "uint8").value} for _ in range(20)]
    )


def integer_lstm(rng, op, shape, features="", cell_scale=2**-11, **options):
    def weights(dtype, scale):
        return lambda *shape: random(rng, shape, dtype, scale * rng.uniform(0.5, 1.5)).as_constant()

    def intermediate(scale, zero=0):
        stated = {"$table": "QuantizationParameters", "scale": (scale,), "zero_point": (zero,)}
        return {"$table": "Tensor", "type": 7, "shape": (), "quantization": stated}

    bias = weights("int32", 1e-4)
    matrices, size, normalization = lstm_operands(
        features, weights("int8", 0.005), weights("int16", 3e-5), bias, weights("int16", 4e-5), bias
    )
    hidden = random(rng, (BATCH, size), "int8", 0.008, -7).as_variable()
    cell = random(rng, (BATCH, CELLS), "int16", cell_scale).as_variable()
    operands = [random(rng, shape, "int8", 0.02, 11), *matrices, hidden, cell, *(normalization or [None] * 4)]
    unprojected = intermediate(0.007, 5) if "projection" in features else intermediate(0.008, -7)
    intermediates = (*(intermediate(rng.uniform(2e-4, 6e-4)) for _ in range(4)), unprojected)
    table = "LSTMOptions" if op == "LSTM" else "UnidirectionalSequenceLSTMOptions"
    options = {"fused_activation_function": TANH} | options
    return SingleOp(op, operands, hidden.alike(), table, **options).with_details(intermediates=intermediates)


def check_int8(backend, rng, op, count=4):
    shape = op.feeds["in0"].shape
    check_sequence(backend, op.graph, [{"in0": random(rng, shape, "int8").value} for _ in range(count)])


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("cell_scale", [2**-15, 2**-12, 2**-11, 2**-9])
def test_integer_lstm(backend, rng, features, cell_scale):
    for op, shape, options in [
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", (20, BATCH, DEPTH), {"time_major": True}),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", (BATCH, 20, DEPTH), {"cell_clip": 0.7, "proj_clip": 0.5}),
        ("LSTM", (BATCH, DEPTH), {"cell_clip": 10.0}),
    ]:
        check_int8(backend, rng, integer_lstm(rng, op, shape, features, cell_scale, **options))


def rnn_operands(parts):
    return [parts.weights(CELLS, DEPTH), parts.weights(CELLS, CELLS), parts.floats(CELLS), parts.state(CELLS)]


@pytest.mark.parametrize("activation", [NONE, RELU, RELU6, TANH])
def test_rnn(backend, parts, activation):
    options = parts.options | {"fused_activation_function": activation}
    operands = [random(parts.rng, (BATCH, DEPTH)), *rnn_operands(parts)]
    parts.check(backend, SingleOp("RNN", operands, result(), "RNNOptions", **options))
    for time_major in [False, True]:
        operands = [parts.sequence(time_major), *rnn_operands(parts)]
        parts.check(
            backend,
            SingleOp(
                "UNIDIRECTIONAL_SEQUENCE_RNN",
                operands,
                result(),
                "SequenceRNNOptions",
                time_major=time_major,
                **options,
            ),
        )


@pytest.mark.parametrize(
    ("kind", "auxiliary", "time_major"),
    [
        *itertools.product(["float"], ["none", "weighted", "backward"], [True]),
        *itertools.product(KINDS, ["none", "weighted"], [False]),
    ],
)
def test_bidirectional_rnn(backend, rng, kind, auxiliary, time_major):
    """LiteRT is no guide to the other cases.

    With 8-bit weights and time first, it runs the whole sequence once for each step. An auxiliary input
    without weights crashes it if the others are 8-bit, and is ignored with batch first.
    """
    parts = Parts(rng, kind)
    for merges in [False, True]:
        extra = None if auxiliary == "none" else parts.sequence(time_major)
        extra_weights = [parts.weights(CELLS, DEPTH) if auxiliary == "weighted" else None for _ in range(2)]
        operands = [
            parts.sequence(time_major),
            *rnn_operands(parts),
            *rnn_operands(parts),
            extra,
            *extra_weights,
        ]
        options = parts.options | {
            "fused_activation_function": TANH,
            "time_major": time_major,
            "merge_outputs": merges,
        }
        parts.check(
            backend,
            SingleOp(
                "BIDIRECTIONAL_SEQUENCE_RNN",
                operands,
                [result()] * (2 - merges),
                "BidirectionalSequenceRNNOptions",
                **options,
            ),
        )


@pytest.mark.parametrize(
    ("rank", "activation", "has_bias"), [(1, NONE, True), (2, RELU, False), (4, TANH, True)]
)
def test_svdf(backend, parts, rank, activation, has_bias):
    bias = parts.floats(CELLS // rank) if has_bias else None
    operands = [
        random(parts.rng, (BATCH, DEPTH)),
        parts.weights(CELLS, DEPTH),
        parts.weights(CELLS, 2),
        bias,
        parts.state(CELLS * 2),
    ]
    parts.check(
        backend,
        SingleOp(
            "SVDF",
            operands,
            result(),
            "SVDFOptions",
            rank=rank,
            fused_activation_function=activation,
            **parts.options,
        ),
    )


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("scales", [(0.02, 0.005, 1e-4, 0.0007, 0.3), (2**-6, 2**-7, 2**-14, 2**-11, 2**-2)])
def test_integer_svdf(backend, rng, rank, scales):
    operands = [
        random(rng, (BATCH, DEPTH), "int8", scales[0], 9),
        random(rng, (CELLS, DEPTH), "int8", scales[1]).as_constant(),
        random(rng, (CELLS, 3), "int16", scales[2]).as_constant(),
        random(rng, (CELLS // rank,), "int32", scales[2] * scales[3]).as_constant() if rank == 1 else None,
        random(rng, (BATCH, CELLS * 3), "int16", scales[3]).as_variable(),
    ]
    op = SingleOp(
        "SVDF",
        operands,
        result("int8", scales[4], -20),
        "SVDFOptions",
        rank=rank,
        fused_activation_function=RELU,
    )
    check_int8(backend, rng, op, count=12)


def test_refusals(backend, rng):
    def lstm(**options):
        return integer_lstm(rng, "LSTM", (BATCH, DEPTH), **options)

    assert "power of two" in lstm(cell_scale=0.0007).refusal(backend)
    assert "must be TANH" in lstm(fused_activation_function=RELU).refusal(backend)
    assert "5 intermediate tensors" in lstm().with_details(intermediates=()).refusal(backend)
    parts = Parts(rng, "float")
    operands = [random(rng, (BATCH, DEPTH)), *rnn_operands(parts)[:3], parts.floats(BATCH, CELLS)]
    assert "not a variable" in SingleOp("RNN", operands, result()).refusal(backend)


def test_a_batch_that_the_state_does_not_have_is_the_requests_fault(backend, rng):
    operands = [random(rng, (BATCH + 1, DEPTH)), *rnn_operands(Parts(rng, "float"))]
    with pytest.raises(InputError, match="cannot reshape"):
        SingleOp("RNN", operands, result()).run(backend)


def test_an_lstm_that_lacks_its_projection_is_refused(backend, rng):
    parts = Parts(rng, "float")
    weights, size, _ = real_lstm_operands(parts, "projection")
    operands = [parts.sequence(False), *weights[:15], None, None, parts.state(size), parts.state(CELLS)]
    assert "no projection" in SingleOp("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, result()).refusal(backend)
