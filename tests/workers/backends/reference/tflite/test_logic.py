"""Comparisons, logic, casts and operations on bits."""

import numpy as np
import pytest

from tests.support.engines import assert_identical
from tests.support.single_op import (
    SingleOp,
    Tensor,
    quantization,
    random,
    result,
    run_both,
)

EQUALITIES = ["EQUAL", "NOT_EQUAL"]
COMPARISONS = [*EQUALITIES, "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"]
SHAPES = [((4, 5), (4, 5)), ((2, 1, 3, 4), (5, 1, 4)), ((), (9,))]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


def flags(*stored):
    return Tensor(np.array(stored, np.uint8).view(np.bool_).reshape(1, 1, 1, -1))


@pytest.mark.parametrize("op", COMPARISONS)
@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_comparisons(backend, rng, op, dtype):
    for shapes in SHAPES:
        operands = [Tensor(np.asarray(rng.integers(-2, 3, shape), dtype)) for shape in shapes]
        SingleOp(op, operands, result("bool")).check(backend)


@pytest.mark.parametrize("op", COMPARISONS)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_pair_of_quantized_values(backend, op, dtype):
    values = np.arange(256).astype(dtype)
    for first, second in [(0.1, 0.1), (0.25, 0.125), (0.013, 0.07), (0.001, 0.002)]:
        operands = [Tensor(values[:, None], quantization(first, 9)), Tensor(values, quantization(second, 30))]
        SingleOp(op, operands, result("bool")).check(backend)


@pytest.mark.parametrize("op", COMPARISONS)
def test_int16_comparisons(backend, op):
    values = np.arange(-50, 50, dtype=np.int16)
    first = Tensor(values[:, None], quantization(0.1))
    SingleOp(op, [first, Tensor(values, quantization(0.1))], result("bool")).check(backend)
    unlike = SingleOp(op, [first, Tensor(values, quantization(0.2))], result("bool"))
    if op in EQUALITIES:
        unlike.check(backend)
    else:
        assert "not quantized alike" in unlike.refusal(backend)


@pytest.mark.parametrize(("scales", "expected"), [((None, None), [0, 0, 0, 1]), ((1.5, 3), [1, 0, 1, 1])])
def test_int8_comparisons_that_litert_aborts_on_or_gets_wrong(backend, scales, expected):
    values = np.array([[2, 4, 6, 1], [2, 2, 4, 2]], np.int8)
    operands = [Tensor(row, quantization(scale)) for row, scale in zip(values, scales, strict=True)]
    assert SingleOp("LESS", operands, result("bool")).run(backend)[0].tolist() == expected


@pytest.mark.parametrize("op", EQUALITIES)
def test_equality_of_booleans_and_strings(backend, rng, op):
    SingleOp(op, [random(rng, (3, 4), "bool"), random(rng, (4,), "bool")], result("bool")).check(backend)
    words = [Tensor(np.array(items, object)) for items in ([b"a", b"ab", b""], [b"ab"])]
    SingleOp(op, words, result("bool")).check(backend)


def test_logic(backend, rng):
    for shapes in SHAPES:
        operands = [random(rng, shape, "bool") for shape in shapes]
        SingleOp("LOGICAL_AND", operands, result("bool")).check(backend)
        SingleOp("LOGICAL_OR", operands, result("bool")).check(backend)
        SingleOp("LOGICAL_NOT", operands[:1], result("bool")).check(backend)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("op", "operands", "dtype", "expected"),
    [
        ("LOGICAL_NOT", [flags(1, 11, 111, 0)], "bool", [0, 0, 0, 1]),
        ("LOGICAL_AND", [flags(1, 11, 111, 0), flags(0, 111, 111, 0)], "bool", [0, 1, 1, 0]),
        ("LOGICAL_OR", [flags(1, 11, 111, 0), flags(0, 111, 111, 0)], "bool", [1, 1, 1, 0]),
        ("LOGICAL_AND", [flags(2), flags(1, 0, 0, 4)], "bool", [1, 0, 0, 1]),
        ("LOGICAL_OR", [flags(2, 0, 0, 1), flags(0)], "bool", [1, 0, 0, 1]),
        ("EQUAL", [flags(1, 11, 111, 0), flags(2)], "bool", [1, 1, 1, 0]),
        ("SELECT_V2", [flags(2, 0), flags(11), flags(0)], "bool", [1, 0]),
        ("CAST", [flags(1, 11, 111, 0)], "uint8", [1, 1, 1, 0]),
    ],
)
def test_any_byte_but_zero_is_true_and_results_are_zero_or_one(
    backend, op, operands, dtype, expected, is_constant
):
    (answer,) = SingleOp(op, [item.as_constant(is_constant) for item in operands], result(dtype)).run(backend)
    assert answer.view(np.uint8).ravel().tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "uint8", "int16", "int32", "int64"])
def test_select(backend, rng, dtype):
    for op, condition, *choices in [
        ("SELECT", (3, 4), (3, 4), (3, 4)),
        ("SELECT", (4,), (4, 2, 4), (4, 2, 4)),
        ("SELECT", (), (2, 3), (2, 3)),
        ("SELECT_V2", (4,), (4, 2, 4), (2, 1)),
        ("SELECT_V2", (2, 1, 3, 1, 2), (), (4, 2)),
    ]:
        operands = [random(rng, condition, "bool"), *(random(rng, shape, dtype) for shape in choices)]
        SingleOp(op, operands, result(dtype)).check(backend)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bits(backend, rng, dtype):
    values = Tensor(np.frombuffer(rng.bytes(64), dtype).reshape(-1, 1))
    SingleOp("BITWISE_XOR", [values, Tensor(values.value.T)], values.alike()).check(backend)
    SingleOp("RIGHT_SHIFT", [values, Tensor(np.arange(-2, 35).astype(dtype))], values.alike()).check(backend)


@pytest.mark.parametrize("source", ["bool", *INTEGERS, "int64", "float16", "float32", "float64", "complex64"])
def test_cast(backend, source):
    values = np.array([0, 1, -1, 0.5, -1.5, 2.5, 127.9, 200, -129, 300.2, 40_000, -40_000])
    if source in ("float32", "float64", "int64"):
        values = np.append(values, [3e9, -3e9, 5e12])
    values = (
        values + 1j if source == "complex64" else values if "float" in source else values.astype(np.int64)
    )
    for target in ["bool", *INTEGERS, "int64", "float32", "float64", "complex64"]:
        op = SingleOp("CAST", [Tensor(values.astype(source))], result(target))
        assert_identical(*run_both(backend, op.graph, [op.feeds])[0])


@pytest.mark.parametrize("target", ["bool", *INTEGERS, "int64", "float16"])
def test_cast_of_what_no_integer_can_hold(backend, target):
    values = Tensor(np.array([np.nan, np.inf, -np.inf, 1e20, -1e20, 2**31, 2**63, 0.3], np.float32))
    with np.errstate(over="ignore"):
        SingleOp("CAST", [values], result(target)).check(backend)


def test_bitcast(backend, rng):
    for shape, source, target in [
        ((2, 3), "float32", "int32"),
        ((3,), "int32", "uint8"),
        ((), "int64", "int16"),
        ((3, 2), "int16", "uint32"),
    ]:
        SingleOp("BITCAST", [random(rng, shape, source)], result(target)).check(backend)


def test_strings_are_neither_ordered_nor_cast(backend):
    words = Tensor(np.array([b"1"], object))
    assert "the kernel takes" in SingleOp("LESS", [words] * 2, result("bool")).refusal(backend)
    assert "the kernel takes" in SingleOp("CAST", [words], result()).refusal(backend)
