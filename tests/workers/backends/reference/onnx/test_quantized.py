"""Quantized operators, ONNX's and onnxruntime's own, against onnxruntime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.support.engines import assert_close, own_engine
from tests.workers.backends.reference.onnx.models import single

either_byte = pytest.mark.parametrize("dtype", [np.int8, np.uint8])
byte_pairs = pytest.mark.parametrize(
    ("left_type", "right_type"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("domain", "opset"), [("", 10), ("", 13), ("", 19), ("", 21), ("com.microsoft:", 13)]
)
def test_quantize_and_dequantize(check_op, floats, integers, scales, dtype, domain, opset):
    if np.dtype(dtype).itemsize == 2 and not domain:
        opset = max(opset, 23)
    real = floats(2, 3, 4) * 9
    real.flat[:6] = [0.25, 0.75, -0.25, 1e20, -1e20, np.inf]
    forms = [([np.float32(0.5), integers(dtype)], {}), ([scales(0.1)], {})]
    if opset >= 13:
        forms += [
            ([scales(0.1, 3), integers(dtype, 3)], {"axis": 1}),
            ([scales(0.1, 4), integers(dtype, 4)], {"axis": -1}),
        ]
    for parameters, options in forms:
        check_op(domain + "QuantizeLinear", [real, *parameters], opset, **options)
        check_op(domain + "DequantizeLinear", [integers(dtype, 2, 3, 4), *parameters], opset, **options)


def test_dequantize_biases_and_blocks(check_op, integers, scales):
    check_op("DequantizeLinear", [integers(np.int32, 5), scales(0.1, 5)], 13, axis=0)
    nibbles = (integers(np.int8, 3, 8) >> 4).astype(ml_dtypes.int4)
    check_op("DequantizeLinear", [nibbles, scales(0.1, 3, 2)], 21, variables=0, block_size=4)


def test_dynamic_quantize_linear(check_op, floats):
    for data in (floats(40, 9), abs(floats(7)), -abs(floats(7)), floats(3) * 0):
        check_op("DynamicQuantizeLinear", [data], outputs=3)


@either_byte
@pytest.mark.parametrize(("op", "magnitude"), [("QLinearAdd", 1), ("QLinearMul", 8)])
@pytest.mark.parametrize("steps", [(0.25, 0.125, 0.5), (0.031, 0.047, 0.059), (0.03, 0.05, 0.06)])
def test_every_pair_of_bytes(check_op, rng, dtype, op, magnitude, steps):
    left, right = np.indices((256, 256)).astype(dtype)
    left_scale, right_scale, scale = map(np.float32, steps)
    for zeros in rng.integers(0, 127, (4, 3)).astype(dtype):
        operands = [left, left_scale, zeros[0], right, right_scale, zeros[1], scale * magnitude, zeros[2]]
        check_op(f"com.microsoft:{op}", operands)


def test_qlinear_add_broadcasts_and_needs_no_zero_points(run):
    left, half = np.array([[10], [250]], np.uint8), np.float32(0.5)
    operands = [left, half, None, np.array([1, 9], np.uint8), half, None, half]
    assert_close(run(*single("com.microsoft:QLinearAdd", operands)), [np.uint8([[11, 19], [251, 255]])])


@either_byte
def test_activations(check_op, integers, scales, dtype):
    data, lowest = np.arange(256).astype(dtype), dtype(np.iinfo(dtype).min)
    for _ in range(5):
        given = [data, scales(0.05), integers(dtype)]
        check_op("com.microsoft:QLinearSigmoid", [*given, np.float32(1 / 256), lowest])
        check_op("com.microsoft:QLinearLeakyRelu", [*given, scales(0.05), integers(dtype)], alpha=0.2)


@either_byte
@pytest.mark.parametrize("replaced", [11, 13])
def test_softmax(run, save, integers, scales, dtype, replaced):
    for axis, scale in itertools.product([0, 1, -1], [1 / 256, 0.0047]):
        parameters = [scales(0.02), integers(dtype), np.float32(scale), dtype(np.iinfo(dtype).min)]
        model, feeds = single(
            "com.microsoft:QLinearSoftmax", [integers(dtype, 3, 4, 5), *parameters], axis=axis
        )
        model.graph.node[0].attribute.append(helper.make_attribute("opset", replaced))
        assert_close(run(model, feeds), own_engine(save(model), feeds))


@either_byte
def test_concat_and_where(check_op, integers, scales, rng, dtype):
    result = [scales(0.1), integers(dtype)]
    first, second = [integers(dtype, 9, 30), scales(0.1), integers(dtype)], [integers(dtype, 9, 30), *result]
    for axis in (0, -1):
        check_op("com.microsoft:QLinearConcat", [*result, *first, *second], variables=3, axis=axis)
    check_op("com.microsoft:QLinearWhere", [rng.random((9, 1)) < 0.5, *first, *second, *result])


@byte_pairs
@pytest.mark.parametrize(
    "shapes",
    [((5, 40), (40, 7)), ((2, 3, 5, 40), (40, 7)), ((2, 5, 40), (2, 40, 7)), ((40,), (40, 7))],
    ids=str,
)
def test_products(check_op, floats, integers, scales, left_type, right_type, shapes):
    for per_column, variables in itertools.product(range(1 + (len(shapes[1]) == 2)), [1, 8]):
        left, right, columns = (
            integers(left_type, *shapes[0]),
            integers(right_type, *shapes[1]),
            [7] * per_column,
        )
        left_scale, left_zero = scales(0.1), integers(left_type)
        right_scale, right_zero = scales(0.01, *columns), integers(right_type, *columns) // 8
        check_op("MatMulInteger", [left, right, left_zero, right_zero], variables=variables)
        check_op("MatMulInteger", [left, right], variables=variables)
        operands = [left, left_scale, left_zero, right, right_scale, right_zero, scales(3), left_zero]
        check_op("QLinearMatMul", operands, variables=variables)
        operands = [left, right, left_scale, right_scale, left_zero, right_zero, floats(7)]
        check_op("com.microsoft:MatMulIntegerToFloat", operands[: 4 + 3 * per_column], variables=variables)
        operands = [floats(*shapes[0]), right, right_scale, right_zero, floats(7)]
        check_op("com.microsoft:DynamicQuantizeMatMul", operands[: 4 + per_column], variables=variables)


@byte_pairs
def test_qgemm(check_op, integers, scales, left_type, right_type):
    for flip_left, flip_right, per_column, count in itertools.product([0, 1], [0, 1], [0, 1], [6, 7, 9]):
        left, right, columns = integers(left_type, 5, 40), integers(right_type, 40, 7), [7] * per_column
        operands = [
            *(left.T if flip_left else left, scales(0.1), integers(left_type)),
            *(right.T if flip_right else right, scales(0.01, *columns), integers(right_type, *columns) // 8),
            *(integers(np.int16, 7).astype(np.int32), scales(3), integers(left_type)),
        ]
        check_op("com.microsoft:QGemm", operands[:count], transA=flip_left, transB=flip_right, alpha=0.7)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "block"), [(64, 32), (40, 16)])
def test_matmul_n_bits(check_op, floats, integers, scales, bits, depth, block):
    blocks = -(-depth // block)
    operands = [floats(2, 3, depth), integers(np.uint8, 5, blocks, block * bits // 8), scales(0.1, 5, blocks)]
    packed_zeros = integers(np.uint8, 5, -(-blocks * bits // 8))
    for rest in [[], [packed_zeros], [packed_zeros, None, floats(5)], *[[floats(5, blocks)]] * (bits == 4)]:
        check_op("com.microsoft:MatMulNBits", operands + rest, K=depth, N=5, bits=bits, block_size=block)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "block"), [(32, 16), (21, 32)])
def test_matmul_bnb4(check_op, floats, integers, scales, kind, depth, block):
    operands = [
        floats(2, 3, depth),
        integers(np.uint8, -(-5 * depth // 2)),
        scales(0.1, -(-5 * depth // block)),
    ]
    check_op("com.microsoft:MatMulBnb4", operands, K=depth, N=5, block_size=block, quant_type=kind)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_block_quantized(check_op, integers, scales, dtype):
    table, zeros = ((integers(np.uint8, 6, count) >> 4).astype(dtype) for count in (40, 3))
    for rest in [[], [zeros]]:
        operands = [table, np.array([[5, 0], [-1, 2]]), scales(0.1, 6, 3), *rest]
        check_op("com.microsoft:GatherBlockQuantized", operands, 21, variables=0, block_size=16)


@either_byte
@pytest.mark.parametrize("causal", [0, 1])
def test_qattention(check_op, floats, integers, scales, dtype, causal):
    masks = [
        None,
        np.int32([5, 3]),
        np.int32([5, 4, 0, 0 if causal else 2]),
        np.int32([[1, 1, 0, 1, 0], [1] * 5]),
    ]
    for mask, per_column in itertools.product(masks, [0, 1]):
        operands = [
            integers(np.uint8, 2, 5, 8),
            integers(dtype, 8, 24),
            floats(24),
            scales(0.01),
            scales(0.004, *[24] * per_column),
        ]
        operands += [mask, np.uint8(120), integers(dtype, *[24] * per_column) // 8]
        check_op("com.microsoft:QAttention", operands, num_heads=2, unidirectional=causal)
    operands[5] = None
    check_op(
        "com.microsoft:QAttention",
        [*operands, floats(2, 2, 2, 3, 4)],
        outputs=2,
        num_heads=2,
        unidirectional=causal,
    )


@pytest.mark.parametrize("is_complete", [False, True])
def test_qembed_layer_normalization(check_op, integers, scales, rng, is_complete):
    tables = [integers(np.uint8, *shape) for shape in [(9, 8), (6, 8), (2, 8), (8,), (8,)]]
    operands = [rng.integers(0, count, (2, 4), np.int32) for count in (9, 2)]
    operands += [*tables, np.int32([[1, 1, 1, 0], [1, 0, 0, 0]]), *scales(0.02, 5), *integers(np.uint8, 5)]
    if not is_complete:
        operands = [None if place in (1, 4, 7, 10, 15) else value for place, value in enumerate(operands)]
    check_op("com.microsoft:QEmbedLayerNormalization", operands, outputs=2, epsilon=1e-5)
