"""Activations, normalization and other functions of one operand, against LiteRT."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.support.draw import NUMBERS, QUANTIZED, QUANTIZED_16, PackedOp, both_results
from tests.support.engines import assert_close
from tests.support.single_op import SingleOp, Tensor, random, result

SIGNED = ["float32", "int8", "int16"]
BYTES = ["float32", *QUANTIZED]


def cases(**types):
    return pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in types for dtype in types[op]])


@cases(
    RELU=NUMBERS,
    RELU6=NUMBERS,
    RELU_N1_TO_1=BYTES,
    RELU_0_TO_1=BYTES,
    HARD_SWISH=BYTES,
    ELU=["float32", "int8"],
    EXP=SIGNED,
    ABS=[*SIGNED, "int32"],
    NEG=["float32", "float16", "int32", "int64"],
)
def test_functions_of_any_number(backend, draw, op):
    for about, result_about in itertools.product([0.001, 0.01, 0.03], [0.005, 0.05]):
        SingleOp(op, [draw.every_value(about)], draw.result(result_about)).check(backend)
    for shape in [(), (2, 3, 1, 2, 3), (0, 2)]:
        data = draw.data(shape)
        SingleOp(op, [data], data.alike()).check(backend)


@cases(ABS=["int16"], NEG=["int8", "int16"])
def test_small_integers_that_are_not_quantized(backend, draw, op):
    SingleOp(op, [Tensor(draw.every_value().value)], result(draw.dtype)).check(backend)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_neg_with_symmetric_quantization(backend, rng, dtype):
    data = random(rng, 900, dtype, 0.1)
    SingleOp("NEG", [data], data.alike()).check(backend)


@cases(LOG=SIGNED, SQRT=SIGNED, RSQRT=SIGNED)
def test_functions_of_positive_numbers(backend, draw, op):
    for about, result_about in itertools.product([0.002, 0.03, 0.5], [0.01, 0.05]):
        data = draw.every_value(about)
        if op != "LOG" and data.quantization:
            data = replace(data, value=data.value.clip(data.quantization.zero_points[0]))
        SingleOp(op, [data], draw.result(result_about)).check(backend)


@cases(
    **{op: ["float32", "float16"] for op in ("SIN", "COS", "FLOOR", "ROUND")},
    CEIL=["float32"],
    SQUARE=["float32"],
    SIGN=["float32", "float64", "int32"],
)
def test_functions_with_no_quantized_form(backend, rng, op, dtype):
    halves = Tensor((np.arange(-9, 9) / 2).astype(dtype))
    for data in [halves, random(rng, (), dtype), random(rng, (3, 4, 50), dtype)]:
        SingleOp(op, [data], data.alike()).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("op", ["LOGISTIC", "TANH"])
def test_sigmoids(backend, draw, op):
    scale = 2**-15 if draw.dtype == "int16" else 2**-8 if op == "LOGISTIC" else 2**-7
    for about in [0.001, 0.03, 0.06, 0.06, 0.125, 0.125, 0.5, 30]:
        SingleOp(op, [draw.every_value(about)], result(draw.dtype, scale, draw.zero())).check(backend)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_leaky_relu(backend, draw):
    for alpha, about in itertools.product([0.0, 0.01, 0.25, 1.5, -0.3], [0.01, 0.06]):
        op = SingleOp("LEAKY_RELU", [draw.every_value()], draw.result(about), "LeakyReluOptions", alpha=alpha)
        op.check(backend)


@pytest.mark.parametrize("dtype", BYTES)
def test_prelu(backend, draw):
    for shape, about in itertools.product([(), (6,), (1, 1, 6), (9, 8, 1), (2, 9, 8, 6)], [0.01, 0.06]):
        operands = [draw.data((2, 9, 8, 6)), draw.data(shape, 0.005).as_constant()]
        SingleOp("PRELU", operands, draw.result(about)).check(backend)


@pytest.mark.parametrize("dtype", [*BYTES, "int16"])
@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(backend, draw, approximate):
    # So many, since one int16 table in forty hangs on the last bit of the C library's erfcf.
    for about in [0.003, 0.03, 0.2] * (20 if draw.dtype == "int16" else 1):
        operands, output = [draw.every_value(about)], draw.result(about)
        SingleOp("GELU", operands, output, "GeluOptions", approximate=approximate).check(backend)


ROWS = [(1,), (500, 2), (60, 12), (2, 3, 4, 40), (3, 400)]


@pytest.mark.parametrize(
    ("dtype", "output"),
    [
        ("float32", result()),
        ("int8", result("int8", 2**-8, -128)),
        ("uint8", result("uint8", 2**-8)),
        ("int8", result("int16", 2**-16, -32768)),
        ("uint8", result("int16", 2**-16, -32768)),
        ("int16", result("int16", 2**-15)),
    ],
)
def test_softmax(backend, draw, output):
    for shape, about, beta in itertools.product(ROWS, [0.004, 0.05, 0.3, 40], [1.0, 0.4]):
        SingleOp("SOFTMAX", [draw.data(shape, about)], output, "SoftmaxOptions", beta=beta).check(backend)


def test_softmax_of_more_equal_values_than_litert_can_sum(backend):
    op = SingleOp("SOFTMAX", [result("int8", 0.1, shape=1000)], result("int8", 2**-8, -128), beta=1.0)
    (shares,) = backend.compile(op.graph).run({"in0": np.zeros(1000, np.int8)}).values()
    assert shares.tolist() == [-128] * 1000


@pytest.mark.parametrize("dtype", BYTES)
def test_log_softmax(backend, draw):
    output = result(draw.dtype, 1 / 16, 255 if draw.dtype == "uint8" else 127)
    for shape, about in itertools.product(ROWS, [0.004, 0.05, 0.1, 0.3, 4]):
        SingleOp("LOG_SOFTMAX", [draw.data(shape, about)], output).check(backend)


@pytest.mark.parametrize("dtype", BYTES)
def test_l2_normalization(backend, draw):
    output = result(draw.dtype, 1 / 128, 128 if draw.dtype == "uint8" else 0)
    for shape in [*ROWS, (3000, 4), (2, 9000)]:
        data = draw.data(shape)
        data.value[:1] = data.quantization.zero_points[0] if data.quantization else 0
        SingleOp("L2_NORMALIZATION", [data], output, "L2NormOptions").check(backend)


def test_local_response_normalization(backend, rng, tmp_path):
    """LiteRT's reference kernel leaves out each window's last channel, so the default one is the judge."""
    for radius, beta in itertools.product([0, 1, 2, 20], [0.5, 0.75, 1.0]):
        options = {"radius": radius, "bias": 2.0, "alpha": 0.3, "beta": beta}
        operands, table = [random(rng, (2, 3, 4, 9))], "LocalResponseNormalizationOptions"
        op = SingleOp("LOCAL_RESPONSE_NORMALIZATION", operands, result(), table, **options)
        assert_close(*both_results(backend, op, tmp_path, reference_kernels=False), share_of_peak=1e-5)


@pytest.mark.parametrize("dtype", QUANTIZED_16)
def test_quantize_and_dequantize(backend, draw, rng):
    per_channel = [((40, 5, 6), 1), ((3, 50), 0)] if draw.dtype in QUANTIZED else []
    for shape, axis in [((), None), ((900,), None), *per_channel]:
        scale = draw.scale(0.02, None if axis is None else shape[axis])
        stored = random(rng, shape, draw.dtype, scale, draw.zero(), axis)
        halves = Tensor(np.asarray(rng.integers(-900, 900, shape) * np.min(scale) / 2, np.float32))
        SingleOp("QUANTIZE", [halves], stored).check(backend)
        SingleOp("DEQUANTIZE", [stored], result()).check(backend)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        *itertools.product(QUANTIZED, QUANTIZED_16),
        *itertools.product(["int16"], ["int8", "int16", "int32"]),
        *itertools.product(["int32"], ["int8", "int16"]),
    ],
)
def test_requantize(backend, draw, rng, other):
    for about in [0.002, 0.03, 0.03, 0.2, 3]:
        zeros = (0, 0) if draw.dtype == other == "int16" else (draw.size(0, 9), draw.size(0, 120))
        data = random(rng, 900, draw.dtype, draw.scale(0.03), zeros[0])
        SingleOp("QUANTIZE", [data], result(other, draw.scale(about), zeros[1])).check(backend)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2"])
def test_dequantize_packed_weights(backend, draw):
    for axis in [None, 0, 1]:
        PackedOp("DEQUANTIZE", [draw.weights((5, 7), draw.dtype, axis).as_constant()], result()).check(
            backend
        )


def test_dequantize_half_floats(backend, rng):
    SingleOp("DEQUANTIZE", [random(rng, (3, 4), "float16").as_constant()], result()).check(backend)


def test_fake_quant(backend, rng):
    for (low, high), bits in itertools.product([(0, 6), (-1, 1), (-3.3, 0.7), (-2, 0)], [2, 8, 16]):
        options = {"min": low, "max": high, "num_bits": bits}
        SingleOp("FAKE_QUANT", [random(rng, (9, 99))], result(), "FakeQuantOptions", **options).check(backend)
