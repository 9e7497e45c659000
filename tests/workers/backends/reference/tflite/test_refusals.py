"""What is not implemented is refused while planning, and a request's faults are the request's."""

import numpy as np
import pytest

from dinfer.errors import BackendError, InputError
from tests.support.single_op import SingleOp, constant, random, result

RNG = np.random.default_rng(0)
WINDOW = {"padding": 0, "stride_h": 1, "stride_w": 1}


def floats(*shape):
    return random(RNG, shape)


def int8(*shape, scale=0.1, zero=0, axis=None):
    return random(RNG, shape, "int8", scale, zero, axis)


def conv(data, weights, output=None, **options):
    return SingleOp("CONV_2D", [data, weights], output or data.alike(), **WINDOW | options)


REFUSALS = {
    "no kernel for CUSTOM:Mine": SingleOp("CUSTOM:Mine", [floats(1)], result()),
    "3 inputs, not 2": SingleOp("ADD", [floats(1)] * 3, result()),
    "is complex64": SingleOp("ADD", [result("complex64")] * 2, result("complex64")),
    "not the same": SingleOp("ADD", [floats(1), int8(1)], result()),
    "activation TANH": SingleOp("MUL", [floats(1)] * 2, result(), fused_activation_function=4),
    "must be quantized": SingleOp("ADD", [int8(1, scale=None)] * 2, int8()),
    "scale is too small": SingleOp("SUB", [int8(1)] * 2, int8(scale=1e-9)),
    "float32 weights with int8": conv(int8(1, 3, 3, 1), floats(1, 1, 1, 1)),
    "have a zero point": conv(int8(1, 3, 3, 1), int8(1, 1, 1, 1, zero=3)),
    "not per output channel": conv(int8(1, 3, 3, 2), int8(2, 1, 1, 2, scale=[1, 2], axis=3)),
    "rank 3, not 4": conv(floats(3, 3, 1), floats(1, 1, 1, 1)),
    "neither SAME nor VALID": conv(floats(1, 3, 3, 1), floats(1, 1, 1, 1), padding=2),
    "no filter_height": SingleOp("MAX_POOL_2D", [floats(1, 3, 3, 1)], result(), **WINDOW),
    "shuffled": SingleOp("FULLY_CONNECTED", [floats(1, 2), floats(2, 2)], result(), weights_format=1),
    "steps of 1/256": SingleOp("SOFTMAX", [int8(4)], int8(), beta=1.0),
    "not quantized alike": SingleOp("CONCATENATION", [int8(1), int8(1, scale=2)], int8()),
    "kernel takes float32": SingleOp("CEIL", [int8(4)], int8()),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason_and_compile_agrees(backend, reason):
    assert reason in REFUSALS[reason].refusal(backend)
    with pytest.raises(BackendError, match=reason):
        backend.compile(REFUSALS[reason].graph)


FAULTS = {
    "broadcast": SingleOp("ADD", [floats(2), floats(3)], result()),
    "channels do not suit": conv(floats(1, 3, 3, 3), floats(2, 1, 1, 2)),
    "too small": conv(floats(1, 2, 2, 1), floats(1, 5, 5, 1), padding=1),
    "cannot reshape": SingleOp("RESHAPE", [floats(6), constant([4])], result()),
    "not a shape": SingleOp("RESHAPE", [floats(6), constant([-2, 2])], result()),
    "negative": SingleOp("PAD", [floats(6), constant([[-1, 0]])], result()),
    "out of bounds": SingleOp(
        "STRIDED_SLICE", [floats(2), *map(constant, ([5], [6], [1]))], result(), shrink_axis_mask=1
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_operands_that_do_not_fit_are_an_input_error_naming_the_layer(backend, message):
    workload = backend.compile(FAULTS[message].graph)
    with pytest.raises(InputError, match=f"Layer 'layer' .*{message}"):
        workload.run(FAULTS[message].feeds)
