"""Rewrites beside values that are not finite, or are at the limits of their type."""

import numpy as np
import pytest

import dinfer
from tests.compiler.passes.cases import conv, int32, int64, onnx_case, op, ops, ops_after, pool, tflite_case
from tests.support.engines import assert_identical, own_engine
from tests.support.models import floats

LARGEST = np.iinfo(np.int64).max


def assert_as_the_engine(path, x):
    with dinfer.load(path, threads=1) as model:
        assert_identical(model.run({"x": x}), own_engine(path, {"x": x}))


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_a_padded_max_pool_sees_values_that_are_not_finite(tmp_path, dialect, value):
    constants = {"lowest": np.float32(-np.inf)}
    if dialect == "onnx":
        layers = "p = Pad(x, pads, lowest) y = MaxPool<kernel_shape = [3, 3]>(p)"
        path = onnx_case(
            tmp_path, "float[1, 3, 3, 3] x", layers, pads=int64(0, 0, 1, 1, 0, 0, 1, 1), **constants
        )
    else:
        layers, pads = (
            [op("p = PADV2 x pads lowest"), pool("y = MAX_POOL_2D p")],
            int32((0, 0), (1, 1), (1, 1), (0, 0)),
        )
        path = tflite_case(tmp_path, {"x": (1, 3, 3, 3)}, layers, pads=pads, **constants)
    for threshold in (0, 9):
        assert_as_the_engine(path, np.where(floats(1, 3, 3, 3) < threshold, value, floats(1, 3, 3, 3)))


def test_a_batch_norm_is_not_folded_into_weights_too_small_to_hold_it(tmp_path):
    layers = [conv("c = CONV_2D x w b"), *ops("m = MUL c gain; y = ADD m b")]
    constants = {"w": floats(2, 1, 1, 2) * 1e-20, "b": np.zeros(2, np.float32), "gain": floats(2) * 1e-30}
    assert_as_the_engine(
        tflite_case(tmp_path, {"x": (1, 2, 2, 2)}, layers, **constants), floats(1, 2, 2, 2) * 1e30
    )


@pytest.mark.parametrize(
    ("layer", "a", "expected"),
    [
        ("ReduceSum(a)", int64(LARGEST, 5), "ReduceSum Cast Add"),
        ("ReduceL2(a)", np.float32([2e38, 1e38]), "ReduceL2 Add"),
        ("ReduceSum(a)", int64(7, 5), "Add"),
        ("Neg(a)", int64(LARGEST, 5), "Add"),
        ("Concat<axis = 0>(a)", np.float32([-np.inf, 3e38]), "Add"),
    ],
)
def test_onnx_leaves_arithmetic_on_extreme_constants_to_the_engine(tmp_path, layer, a, expected):
    path = onnx_case(tmp_path, "float[2] x", f"k = {layer} c = Cast<to = 1>(k) y = Add(x, c)", a=a)
    assert ops_after(path, exact=True) == expected


@pytest.mark.parametrize("layer", ["MUL tiny huge", "HARD_SWISH huge", "SIN huge"])
def test_tflite_leaves_arithmetic_on_extreme_constants_to_the_engine(tmp_path, layer):
    constants = {"tiny": np.float32([1e-38, 1e-45]), "huge": np.float32([3e38, 3e9])}
    assert_as_the_engine(
        tflite_case(tmp_path, {"x": (2,)}, ops(f"k = {layer}; y = ADD x k"), **constants), floats(2)
    )


def test_tflite_keeps_the_layout_in_which_a_minimum_meets_nan(tmp_path):
    layers = ops("t = TRANSPOSE x order; m = MINIMUM limits t; y = TRANSPOSE m order")
    path = tflite_case(tmp_path, {"x": (3, 4)}, layers, order=int32(1, 0), limits=floats(3))
    assert_as_the_engine(path, np.full((3, 4), np.nan, np.float32))


def test_a_limit_of_minus_zero_forms_no_clamp(tmp_path):
    limits = {"low": np.float32(-0.0), "six": np.float32(6)}
    path = tflite_case(tmp_path, {"x": (4,)}, ops("a = MAXIMUM x low; y = MINIMUM a six"), **limits)
    assert ops_after(path) == "MAXIMUM MINIMUM"
