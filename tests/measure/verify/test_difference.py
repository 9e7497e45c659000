import json
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from dinfer.ir.graph import Quantization, TensorInfo
from dinfer.measure.verify.difference import EXACT, USUAL, Tolerance, difference


def test_figures_match_those_worked_out_by_hand():
    found = difference(np.float32([[3, 0], [0, 0]]), np.float32([[3, 0], [4, 0]]))
    assert (found.largest, found.peak, found.rmse, found.index) == (4, 4, 2, (1, 0))
    assert (found.elements, found.differing, found.steps) == (4, 1, None)
    assert found.cosine == pytest.approx(0.6)


def test_quantized_errors_are_in_steps_and_in_real_values():
    info = TensorInfo("x", np.dtype("int8"), (2,), Quantization((0.5,), (-128,)))
    found = difference(np.int8([127, 0]), np.int8([-128, 0]), info)
    assert (found.steps, found.largest, found.peak, str(found)) == (255, 127.5, 64, "255 steps")
    assert USUAL.admits(difference(np.int8([1, 0]), np.int8([0, 1]), info))
    assert not USUAL.admits(difference(np.int8([2, 0]), np.int8([0, 0]), info))


@pytest.mark.parametrize("filler", [-1e9, np.finfo(np.float32).min])
def test_a_masks_filler_does_not_excuse_wrong_scores(filler):
    expected = np.float32([2, filler, filler, 1])
    assert not USUAL.admits(difference(np.float32([2, filler, filler, 5]), expected))
    assert USUAL.admits(difference(expected * np.float32(1 - 1e-6), expected))


def test_each_channel_has_its_own_scale():
    info = TensorInfo("x", np.dtype("int8"), (2, 1), Quantization((1.0, 10.0), (0, 0), axis=0))
    found = difference(np.int8([[3], [1]]), np.int8([[0], [0]]), info)
    assert (found.steps, found.largest, found.index) == (3, 10, (1, 0))


@pytest.mark.parametrize(
    ("actual", "expected", "largest"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62]), 1),
        (np.int64([-(2**63)]), np.int64([2**63 - 1]), 2.0**64),
        (np.uint8(0), np.uint8(255), 255),
        (np.array([True]), np.array([False]), 1),
    ],
)
def test_plain_integers_must_be_equal(actual, expected, largest):
    found = difference(np.asarray(actual), np.asarray(expected))
    assert found.largest == largest
    assert not Tolerance(share_of_peak=1, steps=9).admits(found)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (np.float32([1, np.nan]), np.float32([1, 2]), "[1] is nan, not 2.0"),
        (np.float32([np.inf]), np.float32([-np.inf]), "[0] is inf, not -inf"),
        (np.float32([1]), np.float32([[1]]), "the shape is [1], not [1, 1]"),
        (np.float64([1]), np.float32([1]), "the type is float64, not float32"),
        (np.array([b"a", b"b"], object), np.array([b"a", b"c"], object), "[1] is b'b', not b'c'"),
        (np.array(b"a", object), np.array(b"c", object), "[] is b'a', not b'c'"),
    ],
)
def test_no_tolerance_excuses_a_mismatch(actual, expected, words):
    found = difference(actual, expected)
    assert words in str(found)
    assert not Tolerance(share_of_peak=1e30, floor=1e30).admits(found)


def test_an_infinity_on_both_sides_does_not_widen_the_tolerance():
    assert not USUAL.admits(difference(np.float32([np.inf, np.nan, 2]), np.float32([np.inf, np.nan, 1])))


def test_text_equals_its_bytes():
    assert EXACT.admits(difference(np.array(["é"]), np.array(["é".encode()], object)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_coarse_type_may_differ_by_a_rounding(dtype):
    one = np.ones(1, dtype)
    assert USUAL.admits(difference(one + ml_dtypes.finfo(dtype).eps, one))
    assert not USUAL.admits(difference(one + dtype(0.125), one))


def test_extreme_values_neither_overflow_nor_vanish():
    for size in (1e200, 1e-200):
        found = difference(np.float64([size, 0]), np.float64([size, size]))
        assert (found.rmse / size, found.cosine) == pytest.approx((math.sqrt(0.5), math.sqrt(0.5)))


@given(arrays.arrays(arrays.scalar_dtypes().filter(lambda d: d.kind in "biufc"), (2, 3)))
def test_any_numbers_equal_themselves_and_make_valid_json(pair):
    assert EXACT.admits(difference(pair, pair.copy()))
    found = difference(pair[0], pair[1])
    assert EXACT.admits(found) == all(a == b or (a != a and b != b) for a, b in zip(*pair, strict=True))
    json.dumps(found.as_json(), allow_nan=False)


def test_empty_tensors_are_identical():
    assert str(difference(np.zeros((0, 3)), np.zeros((0, 3)))) == "identical"
