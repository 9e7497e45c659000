"""Inputs, constants, outputs, operators by name, and what is inferred."""

import numpy as np
import onnx
import pytest

import dinfer
from tests.support.engines import assert_close
from tests.support.models import floats


def test_outputs_come_in_order_under_their_names(dialect, judge):
    net = dinfer.Network(dialect)
    x = net.input("x", [None, 2])
    doubled = net.add(x, x, name="doubled")
    net.output(net.negative(doubled), "negated")
    net.output(doubled)
    net.output(doubled, "again")
    net.output(x, "echo")
    net.output(x)
    net.output(net.constant([1.5]), "fixed")
    value = floats(3, 2)
    expected = [-2 * value, 2 * value, 2 * value, value, value, np.float32([1.5])]
    with dinfer.load(net) as model:
        assert [info.name for info in model.outputs] == ["negated", "doubled", "again", "echo", "x", "fixed"]
        assert_close(model.run({"x": value}), expected)
    assert_close(judge(net, {"x": value}), expected)


def test_a_loaded_model_is_untouched_by_what_happens_next(dialect, tmp_path):
    weights, path = np.ones(5000, np.float32), tmp_path / "model"
    net = dinfer.Network(dialect)
    total = net.add(net.input("x", [1]), weights)
    net.output(total, "y")
    weights[:] = 7
    net.save(path)
    with dinfer.load(net) as direct, dinfer.load(path) as saved:
        net.output(net.multiply(total, weights), "z")
        net.save(path)
        for model in (direct, saved):
            assert_close(model.run({"x": [1]}), [np.full(5000, 2, np.float32)])
    with dinfer.load(path) as model:
        assert model.run({"x": [1]})["z"][0] == 14


def test_a_saved_file_describes_itself_as_the_network_does(dialect, tmp_path):
    net = dinfer.Network(dialect)
    x = net.input("x", ["batch", 3], "uint8", quantization=(0.1, 128))
    net.output(net.quantize(net.tanh(net.dequantize(x)), "int8", (0.01, -3)), "y")
    net.save(tmp_path / "model")
    with dinfer.load(net) as direct, dinfer.load(tmp_path / "model") as saved:
        assert (direct.inputs, direct.outputs) == (saved.inputs, saved.outputs)
        assert direct.outputs[0].shape == ("batch" if dialect == "onnx" else None, 3)
        assert direct.inputs[0].quantization == (None if dialect == "onnx" else x.quantization)


def test_types_of_plain_values(dialect):
    net = dinfer.Network(dialect)
    assert net.constant(1.0).dtype == np.float32
    assert net.constant([1]).dtype == (np.int64 if dialect == "onnx" else np.int32)
    assert net.constant(np.zeros(2)).dtype == np.float64
    assert net.constant(np.zeros(2, ">i2")).dtype == np.int16
    assert net.subtract(1, net.input("x", [2], "int64")).dtype == np.int64


def test_strings(dialect):
    net = dinfer.Network(dialect)
    net.output(net.equal(net.input("x", [3], str), ["a", "é", ""]), "y")
    with dinfer.load(net) as model:
        assert model.run({"x": ["a", "e", ""]})["y"].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("shapes", "build", "expected"),
    [
        ([[None, 1], [5]], lambda net, x, y: net.add(x, y), (None, 5)),
        ([[None, None], [5]], lambda net, x, y: net.add(x, y), (None, 5)),
        ([[None, None], [4, 2]], lambda net, x, y: net.concat([x, y], 1), (4, None)),
        ([[None, None, 2], [3, 4, 2]], lambda net, x, y: net.concat([x, y], 2), (3, 4, 4)),
        ([[None, 3]], lambda net, x: net.reshape(x, [-1, 7]), (None, 7)),
        ([[None, 3]], lambda net, x: net.reshape(x, [11, 7, 3]), (11, 7, 3)),
        ([[None, 3]], lambda net, x: net.split(x, 5)[4], (None, 3)),
        ([[None, 3]], lambda net, x: net.split(x, [4, 9])[1], (9, 3)),
        ([[None, None]], lambda net, x: net.fully_connected(x, floats(6, 13)), (None, 6)),
        ([[None, None, 3]], lambda net, x: net.reduce_sum(x, 1, keepdims=True), (None, 1, 3)),
        ([[1, None, 64, 2]], lambda net, x: net.max_pool2d(x, 32), (1, None, 2, 2)),
        ([[1, None, 64, 2]], lambda net, x: net.max_pool2d(x, 1, stride=32), (1, None, 2, 2)),
        ([[5]], lambda net, x: net.fully_connected(x, floats(2, 5), floats(2)), (2,)),
        ([[0, 3]], lambda net, x: net.reshape(x, [3, 0]), (3, 0)),
        ([[1]], lambda net, x: net.reshape(x, []), ()),
    ],
)
def test_inferred_shapes(dialect, shapes, build, expected):
    net = dinfer.Network(dialect)
    assert (
        build(net, *(net.input(f"x{place}", shape) for place, shape in enumerate(shapes))).shape == expected
    )


def test_onnx_operators_by_name(judge):
    net = dinfer.Network()
    x = net.input("x", ["batch", 4])
    values, places = net.layer("TopK", [x, [2]], outputs=2)
    assert (places.dtype, places.shape) == (np.int64, ("batch", 2))
    net.output(places)
    net.output(net.layer("onnx.Elu", [values], {"alpha": 2}))
    net.output(net.layer("Clip", [x, None, 0.5]))
    net.output(net.layer("Pad", [x, [0, 1, 0, 0]], {"mode": "edge"}))
    net.output(net.layer("Cast", [x], {"to": onnx.TensorProto.INT32}))
    net.output(net.layer("com.microsoft:QuickGelu", [x], {"alpha": 1.0}, dtype="float32", shape=x.shape))
    data = np.float32([[-3, -1, -4, -2]])
    expected = [np.int64([[1, 3]]), 2 * np.expm1(data[:, [1, 3]]), data, data[:, [0, 0, 1, 2, 3]]]
    expected += [data.astype(np.int32), data / (1 + np.exp(-data))]
    assert_close(judge(net, {"x": data}), expected)
    with dinfer.load(net) as model:
        assert_close(model.run({"x": data}), expected)


def test_a_later_opset_has_more_operators():
    older, newer = dinfer.Network(), dinfer.Network(opset=23)
    assert newer.layer("RMSNormalization", [newer.input("x", [2, 3]), floats(3)]).shape == (2, 3)
    with pytest.raises(dinfer.Error, match="no such operator at opset 20"):
        older.layer("RMSNormalization", [older.input("x", [2, 3]), floats(3)])


def test_tflite_operators_by_name(judge):
    net = dinfer.Network("tflite")
    x = net.input("x", [None, 4])
    results = [
        net.layer("TOPK_V2", [x, 2], outputs=2)[1],
        net.layer("tflite.ADD", [x, 1.5], {"fused_activation_function": "RELU"}),
        net.layer("GATHER", [x, [2, 0]]),
        net.layer("MIRROR_PAD", [x, [[0, 0], [1, 0]]], {"mode": "SYMMETRIC"}),
        net.layer("CAST", [x], dtype="int32"),
        net.layer("ARG_MAX", [x, 1], dtype="int64"),
        net.layer("BROADCAST_TO", [net.reduce_max(x), [2]]),
        net.layer("RESHAPE", [net.reshape(x, [-1]), net.layer("SHAPE", [x])], shape=x.shape),
        net.layer("STRIDED_SLICE", [x, [0, 0], [2, 4], [1, 2]]),
        net.layer("SQUEEZE", [net.reshape(x, [-1, 1])], {"squeeze_dims": [1]}),
    ]
    shapes = [
        (None, 2),
        (None, 4),
        (2, 4),
        (None, 5),
        (None, 4),
        (None,),
        (2,),
        (None, 4),
        (None, 2),
        (None,),
    ]
    assert [result.shape for result in results] == shapes
    for result in results:
        net.output(result)
    data = np.float32([[-3, -1, -4, -2]] * 3)
    expected = [np.int32([[1, 3]] * 3), np.maximum(data + 1.5, 0), data[:2], data[:, [0, 0, 1, 2, 3]]]
    expected += [
        data.astype(np.int32),
        np.int64([1] * 3),
        np.float32([-1, -1]),
        data,
        data[:2, ::2],
        data.ravel(),
    ]
    assert_close(judge(net, {"x": data}), expected)
    with dinfer.load(net) as model:
        assert_close(model.run({"x": data}), expected)


def test_tflite_options_that_count_operands_are_filled_in(judge):
    net = dinfer.Network("tflite")
    first, second = net.layer("UNPACK", [net.input("x", [2, 3])], outputs=2)
    net.output(net.layer("PACK", [second, first, second]))
    assert_close(judge(net, {"x": floats(2, 3)}), [floats(2, 3)[[1, 0, 1]]])


def test_a_custom_operator_is_built_as_stated_and_left_to_the_backends(tmp_path):
    net = dinfer.Network("tflite")
    stated = [{"shape": [2]}, {"shape": [], "dtype": "int32"}]
    pair = net.layer("CUSTOM:Mine", [net.input("x", [4])], {"custom_options": b"\x01"}, outputs=stated)
    assert [(info.dtype, info.shape) for info in pair] == [(np.float32, (2,)), (np.int32, ())]
    net.output(pair[0])
    net.save(tmp_path / "custom.tflite")
    with pytest.raises(dinfer.Error, match=r"(?s)Failed to assign.*tflite.CUSTOM:Mine"):
        dinfer.load(tmp_path / "custom.tflite")
