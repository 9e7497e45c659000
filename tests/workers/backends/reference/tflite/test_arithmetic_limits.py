"""What the kernels that compute refuse while planning, and what is the fault of a request's values."""

import numpy as np
import pytest

from dinfer.errors import BackendError, InputError
from tests.support.single_op import SingleOp, Tensor, constant, quantization, result

WINDOW = {"padding": 0, "stride_h": 1, "stride_w": 1}
PIXEL = (1, 1, 1, 1)


def ones(dtype="float32", scale=None, zero=0, shape=(2, 2), axis=None):
    return Tensor(np.ones(shape, dtype), quantization(scale, zero, axis))


def unary(op, data, output=None, **options):
    return SingleOp(op, [data], output or data.alike(), **options)


def binary(op, left, right=None, output=None, **options):
    return SingleOp(op, [left, right or left], output or left.alike(), **options)


FLOATS, INT8, INT16 = ones(), ones("int8", 0.1), ones("int16", 2**-12)
REFUSALS = {
    "int16 with a zero point": unary("RELU", ones("int16", 0.1, 3)),
    "must be quantized": unary("SQRT", ones("int16")),
    "scale is not 1/256": unary("LOGISTIC", INT8),
    "scale is not 1/32768": unary("TANH", INT16),
    "too small for that of its input": unary("HARD_SWISH", INT8, ones("int8", 1e-4)),
    "in steps of 1/16": unary("LOG_SOFTMAX", INT8),
    "in steps of 1/32768": unary("SOFTMAX", INT16, beta=1.0),
    "in steps of 1/128": unary("L2_NORMALIZATION", INT8),
    "it has a zero point": unary("NEG", ones("int8", 0.1, 3)),
    "narrow_range": unary("FAKE_QUANT", FLOATS, narrow_range=True),
    "takes int8 or int16 or int32": unary("QUANTIZE", INT16, ones("uint8", 0.1)),
    "takes float32 or int8 or uint8": binary("PRELU", INT16),
    "no quantized form": binary("FLOOR_MOD", INT8),
    "with pot_scale_int16": binary("ADD", INT16, output=ones("int16", 2**-11), pot_scale_int16=True),
    "not quantized alike": binary("REDUCE_MAX", INT8, constant(0), ones("int8", 0.2)),
    "output_type": binary("ARG_MAX", FLOATS, constant(0), result("int32"), output_type=4),
    "is a vector": binary("BATCH_MATMUL", ones(shape=2)),
    "one scale for the whole": binary("BATCH_MATMUL", ones("int8", [1, 2], axis=1), INT8, INT8),
    "not per output channel": binary("BATCH_MATMUL", INT8, ones("int8", [1, 2], axis=0)),
    "weights are not quantized": binary("FULLY_CONNECTED", FLOATS, ones("int8")),
    "bias's scale": SingleOp("FULLY_CONNECTED", [INT8, INT8, ones("int32", 0.5, shape=2)], INT8),
    "int4 weights with int16": binary(
        "DEPTHWISE_CONV_2D", ones("int16", 1, shape=PIXEL), ones("int4", 1, shape=PIXEL), **WINDOW
    ),
    "no padding and strides": SingleOp(
        "CUSTOM:Convolution2DTransposeBias", [ones(shape=PIXEL)] * 3, result()
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason_and_compile_agrees(backend, reason):
    assert reason in REFUSALS[reason].refusal(backend)
    with pytest.raises(BackendError, match=reason):
        backend.compile(REFUSALS[reason].graph)


FAULTS = [
    ("divided by zero", binary("DIV", ones("int32"), constant(0))),
    ("divided by zero", binary("DIV", INT8, ones("int8", 0.1, 1))),
    ("divided by zero", binary("FLOOR_MOD", ones("int32"), constant(0))),
    ("negative", binary("POW", ones("int32"), constant(-1))),
    ("no square root", unary("RSQRT", ones("int8", 0.1, 5))),
    ("same shape", binary("ADD_N", FLOATS, ones(shape=2))),
    ("out of bounds", binary("SUM", FLOATS, constant(2))),
    ("out of bounds", binary("CUMSUM", FLOATS, constant(-3))),
    ("mismatch", binary("BATCH_MATMUL", FLOATS, ones(shape=(3, 2)))),
    ("cannot resize", binary("RESIZE_NEAREST_NEIGHBOR", ones(shape=PIXEL), constant([0, 2]))),
    (
        "cannot have the shape",
        SingleOp("TRANSPOSE_CONV", [constant([1, 1, 1, 2]), *[ones(shape=PIXEL)] * 2], result(), **WINDOW),
    ),
]


@pytest.mark.parametrize(("message", "op"), FAULTS)
def test_values_that_have_no_result_are_an_input_error_naming_the_layer(backend, message, op):
    workload = backend.compile(op.graph)
    with pytest.raises(InputError, match=f"Layer 'layer' .*{message}"):
        workload.run(op.feeds)
