"""The named layers mean what NumPy says, to onnxruntime and LiteRT given the saved file."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dinfer
from dinfer.testing.layers import expectations
from dinfer.testing.layers.cases import CASES, FREE_CASES
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, ops_of


@pytest.mark.parametrize("case", CASES + FREE_CASES, ids=lambda case: case.id + "-free" * case.has_free_batch)
def test_each_layer_of_the_shared_tests(case, judge):
    request = case.request(seed=7, batch=5 if case.has_free_batch else 2)
    case.check(request, judge(case.network, request))


def both_ways(net, folder, x):
    net.save(path := folder / f"window.{net.dialect}")
    with dinfer.load(net, backends="reference") as model:
        return own_engine(path, {"x": x})[0], *model.run({"x": x}).values()


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
sides = st.tuples(st.integers(0, 2), st.integers(0, 2))


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
@settings(max_examples=60)
@given(
    method=st.sampled_from(["conv2d", "depthwise_conv2d", "max_pool2d", "average_pool2d"]),
    lengths=st.tuples(st.integers(5, 9), st.integers(5, 9)),
    size=pairs,
    stride=pairs,
    dilation=st.integers(1, 2),
    padding=st.sampled_from(["same", "valid"]) | st.tuples(sides, sides),
    count_padding=st.booleans(),
)
def test_any_window(tmp_path, dialect, method, lengths, size, stride, dilation, padding, count_padding):
    x, arguments = floats(2, *lengths, 2), {"stride": stride, "padding": padding}
    if method.endswith("conv2d"):
        operand = floats(4, *size, 2) if method == "conv2d" else floats(1, *size, 4)
        arguments["dilation"] = dilation
    else:
        assume(isinstance(padding, str) or all(np.max(padding, axis=1) < size))
        operand = size
        arguments |= {"count_padding": count_padding} if method == "average_pool2d" else {}
    expected = getattr(expectations, method)(x, operand, **arguments).astype(np.float32)
    net = dinfer.Network(dialect)
    net.output(result := getattr(net, method)(net.input("x", x.shape), operand, **arguments))
    assert result.shape == expected.shape
    assert_close(both_ways(net, tmp_path, x), [expected] * 2)


@pytest.mark.parametrize(
    ("method", "operand", "arguments"),
    [
        ("conv2d", floats(4, 3, 3, 2), {}),
        ("conv2d", floats(4, 3, 3, 2), {"stride": 2, "padding": "same"}),
        ("conv2d", floats(4, 1, 1, 2), {"stride": 2, "padding": "same"}),
        ("conv2d", floats(4, 3, 3, 2), {"dilation": 3}),
        ("max_pool2d", 7, {}),
        ("max_pool2d", 3, {"stride": 2, "padding": "same"}),
        ("average_pool2d", 3, {"stride": 2, "padding": 1}),
        ("average_pool2d", 3, {"stride": 1, "padding": "same", "count_padding": True}),
    ],
)
def test_a_window_over_an_image_of_any_size(dialect, method, operand, arguments):
    net = dinfer.Network(dialect)
    net.output(result := getattr(net, method)(net.input("x", [None, None, None, 2]), operand, **arguments))
    assert result.shape[:3] == (None, None, None)
    with dinfer.load(net) as model:
        assert "reference" not in [partition.backend for partition in model.plan.partitions]
        for x in (floats(1, 8, 15, 2), floats(3, 14, 9, 2)):
            expected = getattr(expectations, method)(x, operand, **arguments).astype(np.float32)
            assert_close(model.run({"x": x}), [expected])


@pytest.mark.parametrize(("count_padding", "corner", "edge"), [(True, 0.25, 0.5), (False, 1, 1)])
def test_padding_in_the_divisor_or_not(dialect, judge, count_padding, corner, edge):
    net = dinfer.Network(dialect)
    net.output(net.average_pool2d(net.input("x", [1, 4, 4, 1]), 2, padding=1, count_padding=count_padding))
    (result,) = judge(net, {"x": np.ones((1, 4, 4, 1), np.float32)})
    assert result.reshape(3, 3).tolist() == [[corner, edge, corner], [edge, 1, edge], [corner, edge, corner]]


def test_weights_may_be_inputs(dialect, judge):
    net = dinfer.Network(dialect)
    values = {"x": floats(1, 5, 5, 2), "w": floats(3, 2, 2, 2), "b": floats(3), "m": floats(4, 3)}
    x, w, b, m = (net.input(name, value.shape) for name, value in values.items())
    net.output(net.fully_connected(net.conv2d(x, w, b), m, floats(4)))
    expected = expectations.conv2d(values["x"], values["w"], values["b"]) @ values["m"].T + floats(4)
    assert_close(judge(net, values), [expected])


def test_integers_divide_toward_zero(dialect, judge):
    net = dinfer.Network(dialect)
    net.output(net.divide(net.input("x", [4], "int32"), 2))
    assert judge(net, {"x": np.int32([7, -7, 1, -1])})[0].tolist() == [3, -3, 0, 0]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda net, x, y, **q: net.concat([x, y], **q), lambda x, y: np.concatenate([x, y])),
        (lambda net, x, y, **q: net.maximum(x, y, **q), np.maximum),
        (lambda net, x, y, **q: net.max_pool2d(x, 2, **q), lambda x, y: expectations.max_pool2d(x, 2)),
        (lambda net, x, y, **q: net.reshape(x, [-1], **q), lambda x, y: x.ravel()),
        (lambda net, x, y, **q: net.split(x, 2, 1, **q)[1], lambda x, y: x[:, 2:]),
        (lambda net, x, y, **q: net.sigmoid(x, **q), lambda x, y: 1 / (1 + np.exp(-x))),
    ],
)
def test_a_layer_that_cannot_rescale_still_gives_the_quantization_asked_for(judge, build, expected):
    net = dinfer.Network("tflite")
    x = net.input("x", [1, 4, 4, 2], "int8", quantization=(0.03, 10))
    y = net.input("y", [1, 4, 4, 2], "int8", quantization=(0.02, -20))
    net.output(result := build(net, x, y, quantization=(0.0625, 3)))
    assert (result.quantization.scales, result.quantization.zero_points) == ((0.0625,), (3,))
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 1, 4, 4, 2))
    (stored,) = judge(net, {"x": a.astype(np.int8), "y": b.astype(np.int8)})
    np.testing.assert_allclose(stored, expected((a - 10) * 0.03, (b + 20) * 0.02) / 0.0625 + 3, atol=1)


def test_quantizing_by_channel_and_again(dialect, judge):
    net = dinfer.Network(dialect)
    first = net.quantize(net.input("x", [2, 3]), "int8", ([0.5, 0.25, 0.125], [1, 2, 3], 1))
    second = net.quantize(first, "uint8", (0.125, 100))
    for tensor in (first, second, net.dequantize(second)):
        net.output(tensor)
    x = np.float32([[1, 2, 3], [-1, -2, -3]])
    assert [result.tolist() for result in judge(net, {"x": x})] == [
        (x * [2, 4, 8] + [1, 2, 3]).tolist(),
        (x * 8 + 100).tolist(),
        x.tolist(),
    ]


def test_onnxruntime_takes_int8_around_a_convolution_at_a_later_opset():
    net = dinfer.Network(opset=21)
    x = net.dequantize(net.input("x", [1, 3, 3, 1], "int8", quantization=(0.5, 0)))
    weights = net.dequantize(net.constant(np.ones((1, 2, 2, 1), np.int8), quantization=(0.5, 0)))
    net.output(net.quantize(net.conv2d(x, weights), "int8", (0.25, 0)), "y")
    with dinfer.load(net, backends="onnxruntime", optimize=False) as model:
        assert "Conv" in ops_of(model.plan.partitions[0].layers)
        result = model.run({"x": np.arange(9, dtype=np.int8).reshape(1, 3, 3, 1)})["y"]
    assert result.ravel().tolist() == [8, 12, 20, 24]
