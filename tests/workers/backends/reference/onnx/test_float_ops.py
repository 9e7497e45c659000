"""Activations, normalizations, reductions, slices and products against onnxruntime."""

import itertools
import math

import numpy as np
import pytest

from dinfer_workers.backends.reference.arithmetic.error_function import erf
from tests.workers.backends.reference.onnx.models import single


def test_the_error_function_is_as_exact_as_it_says():
    places = np.linspace(-6, 6, 100_001, dtype=np.float32)
    exact = np.array([math.erf(place) for place in places.tolist()])
    assert abs(erf(places) - exact).max() < 3e-7
    assert erf(places.astype(np.float64)).tolist() == exact.tolist()
    np.testing.assert_array_equal(erf(np.float32([np.inf, -9, 0, np.nan])), [1, -1, 0, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(), (0, 2), (7, 30)])
def test_activations(check_op, floats, dtype, shape):
    data = np.asarray(floats(*shape) * 4, dtype)
    for op in ("Erf", "Sigmoid", "LeakyRelu", "Gelu", "HardSwish", "Mish", "Softsign"):
        check_op(op, [data], 20)
    check_op("Gelu", [data], 20, approximate="tanh")
    check_op("LeakyRelu", [data], alpha=1.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int32, np.int64])
def test_matmul(check_op, floats, dtype):
    for shapes in [
        ((4,), (4,)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((2, 3, 4), (4,)),
        ((2, 3, 0), (0, 2)),
    ]:
        check_op("MatMul", [(floats(*shape) * 5).astype(dtype) for shape in shapes])


@pytest.mark.parametrize("opset", [7, 9, 13, 15])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 4, 5)])
def test_batch_normalization(check_op, floats, opset, shape):
    operands = [floats(*shape), floats(3), floats(3), floats(3), abs(floats(3))]
    check_op("BatchNormalization", operands, opset, epsilon=0.01)


@pytest.mark.parametrize("shape", [(2, 6, 5), (1, 6, 3, 4)])
def test_group_normalization(check_op, floats, shape):
    check_op("GroupNormalization", [floats(*shape), floats(6), floats(6)], 21, num_groups=2, epsilon=0.01)


def test_the_deprecated_group_normalization_scales_each_group(run):
    operands = [np.float32([[[1], [3], [0], [8]]]), np.float32([2, 3]), np.float32([10, 20])]
    (normal,) = run(*single("GroupNormalization", operands, 18, num_groups=2, epsilon=0.0))
    assert normal.ravel().tolist() == [8, 12, 17, 23]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_spans_the_axes_that_its_opset_says(check_op, floats, op, opset):
    for attributes in [{}, {"axis": 0}, {"axis": -2}, {"axis": 2}]:
        check_op(op, [floats(2, 3, 4)], opset, **attributes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 4, 3)])
def test_reduce_mean(check_op, floats, shape):
    check_op("ReduceMean", [floats(*shape)], 13)
    check_op("ReduceMean", [floats(*shape)], 13, axes=[1], keepdims=0)
    check_op("ReduceMean", [floats(*shape), np.array([0, -1])], 18)


@pytest.mark.parametrize("op", ["ReduceLogSum", "ReduceLogSumExp"])
@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_reductions_to_a_logarithm(check_op, floats, op, shape):
    check_op(op, [abs(floats(*shape)) + 1], 18)


def test_a_logarithm_of_integers_is_truncated(check_op):
    check_op("ReduceLogSum", [np.int32([[9, 20], [300, 4]]), np.array([1])], 18)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clamped(check_op, floats, step):
    for start, end in itertools.product([-9, -4, -1, 0, 2, 9], [-(2**63), -5, -1, 0, 3, 99]):
        check_op("Slice", [floats(2, 4), *np.array([[start], [end], [-1], [step]])])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (2, 3, 4), (2, 3, 4, 5)])
def test_the_end_of_a_classifier_takes_an_empty_batch_too(check_op, floats, shape):
    check_op("GlobalAveragePool", [floats(*shape)])
    for axis in (0, 1, -1, len(shape)):
        check_op("Flatten", [floats(*shape)], axis=axis)


def test_one_hot_truncates_float_indices(check_op):
    check_op("OneHot", [np.float32([1.7, -1.2, 0.4, 9]), np.float32([3.5]), np.float32([0, 5])], variables=3)


def test_a_negative_power_of_an_integer_is_truncated(check_op):
    check_op("Pow", [np.int32([[2], [1], [-1], [-3]]), np.int32([-2, -1, 0, 3])], variables=2)
