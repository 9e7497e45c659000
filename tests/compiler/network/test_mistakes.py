"""A mistake is reported by the call that made it, and leaves no trace."""

import numpy as np
import pytest

import dinfer
from tests.support.models import floats


def elsewhere(net):
    return dinfer.Network(net.dialect).input("x", [1, 4, 4, 3])


EITHER = [
    (lambda net, x: net.add(x, floats(2)), r"add of 'x' \(float32 \[1, 4, 4, 3\]\).*sizes 2 and 3"),
    (lambda net, x: net.add(x, elsewhere(net)), "'x' is not from this network"),
    (lambda net, x: net.add(x, "one"), "cannot be float32"),
    (lambda net, x: net.add(x, [[1], [2, 3]]), "not shaped like an array"),
    (lambda net, x: net.relu(None), "cannot hold this NoneType"),
    (lambda net, x: net.logical_not(x), "float"),
    (lambda net, x: net.relu(x, name="x"), "relu 'x': that name is taken"),
    (lambda net, x: net.relu(x, hint=3), "3 is not a name"),
    (lambda net, x: net.relu(x, backend="mock"), "no argument 'backend'"),
    (lambda net, x: net.relu(x, quantization=(1, 0)), "not quantized"),
    (lambda net, x: net.leaky_relu(x, "much"), "alpha is a number"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3, 2), name="y"), "conv2d 'y'.*does not suit an input of 3"),
    (lambda net, x: net.conv2d(x, floats(2, 5, 5, 3)), "spans 5 does not fit a padded length of 4"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3, 3), floats(3)), r"bias must have the shape \[2\]"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3)), "must have 4 dimensions"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3, 3), stride=0), "stride must be 1 or more"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3, 3), padding="full"), "not 'full'"),
    (lambda net, x: net.conv2d(x, floats(2, 3, 3, 3), padding=(1, 1, 1, 1)), "one entry for the height"),
    (lambda net, x: net.depthwise_conv2d(x, floats(1, 3, 3, 4)), "a multiple of 3"),
    (lambda net, x: net.fully_connected(x, floats(5, 4)), "take 4 values, not 3"),
    (lambda net, x: net.max_pool2d(x, 2, padding=2), "smaller than its window"),
    (lambda net, x: net.max_pool2d(x, 1.5), "whole numbers"),
    (lambda net, x: net.reduce_sum(x, 4), "no axis 4"),
    (lambda net, x: net.reduce_sum(x, [3, -1]), "named twice"),
    (lambda net, x: net.split(x, 3, axis=1), "4 cannot be cut into 3"),
    (lambda net, x: net.split(x, [1, 2], axis=1), "4 cannot be cut"),
    (lambda net, x: net.concat([x, floats(1, 4, 5, 3)], axis=1), "differ along axis 2"),
    (lambda net, x: net.concat([]), "one or more parts"),
    (lambda net, x: net.reshape(x, [5, -1]), "do not fill"),
    (lambda net, x: net.reshape(x, [-1, -1]), "one -1"),
    (lambda net, x: net.transpose(x, [1, 0]), "all its axes"),
    (lambda net, x: net.dequantize(x), "not quantized"),
    (lambda net, x: net.quantize(x, "uint8", (0.1, -1)), "zero point does not fit uint8"),
    (lambda net, x: net.quantize(x, "int8", (0, 0)), "positive number"),
    (lambda net, x: net.quantize(x, "int8", 0.1), r"\(scale, zero_point\)"),
    (lambda net, x: net.quantize(x, "int8", ([1, 2], 0, 3)), "2 scales do not fit axis 3"),
    (lambda net, x: net.quantize(x, "float32", (1, 0)), "only integers"),
    (lambda net, x: net.input("y", [-1, 3]), r"not free \(None, or a name\)"),
    (lambda net, x: net.input("y", 3), "a shape is a sequence"),
    (lambda net, x: net.input("y", [3], "real"), "'real' is not a type"),
    (lambda net, x: net.constant([300], "uint8"), "does not fit uint8"),
    (lambda net, x: net.constant([1.5], "int32"), "cannot be int32"),
    (lambda net, x: net.output((x, x), "y"), "one tensor"),
    (lambda net, x: net.layer("Nonesuch", [x]), "no such operator"),
    (lambda net, x: net.layer("Abs", x), "as a list"),
    (lambda net, x: net.layer("Abs", [x], axis=1), "go in `attributes`"),
]
ONNX = [
    (lambda net, x: net.layer("MatMul", [x, floats(5, 2)]), "Incompatible dimensions"),
    (lambda net, x: net.layer("Abs", [x], {"axis": 1}), "axis"),
    (lambda net, x: net.layer("Abs", [x, x]), "input size 2"),
    (lambda net, x: net.layer("Abs", [x], shape=[3]), r"has the shape \[1, 4, 4, 3\], not \[3\]"),
    (lambda net, x: net.layer("Abs", [x], dtype="int8"), "is float32, not int8"),
    (lambda net, x: net.layer("mine:Op", [x]), "give `dtype` and `shape`"),
]
TFLITE = [
    (lambda net, x: net.layer("BATCH_MATMUL", [x, floats(5, 2)]), "Cannot build BATCH_MATMUL of 'x'"),
    (lambda net, x: net.layer("GATHER", [x, [0]], {"axes": 1}), "no option 'axes'; it has 'axis'"),
    (lambda net, x: net.layer("GATHER", [x, [0]], {"axis": "one"}), "axis cannot be 'one'"),
    (lambda net, x: net.layer("ADD", [x, x], {"fused_activation_function": "GELU"}), "one of 'NONE'"),
    (lambda net, x: net.layer("ABS", [x, x]), "2 inputs"),
    (lambda net, x: net.layer("ABS", [x], shape=[3]), r"has the shape \[1, 4, 4, 3\], not \[3\]"),
    (lambda net, x: net.layer("MAX_POOL_2D", [x]), "stride_w = 0"),
    (lambda net, x: net.layer("PACK", [x, x], {"values_count": 3}), "values_count must be 2"),
    (lambda net, x: net.layer("WHERE", [x]), "depends on the values of 'x'"),
    (lambda net, x: net.layer("WHILE", [x]), "has a body"),
]


@pytest.mark.parametrize(
    ("dialect", "mistake", "message"),
    [("onnx", *row) for row in EITHER + ONNX] + [("tflite", *row) for row in EITHER + TFLITE],
)
def test_a_mistake_changes_nothing(tmp_path, dialect, mistake, message):
    def saved(makes_mistake):
        net = dinfer.Network(dialect)
        x = net.input("x", [1, 4, 4, 3])
        if makes_mistake:
            with pytest.raises(dinfer.Error, match=message):
                mistake(net, x)
        net.output(net.relu(net.add(x, 1)), "y")
        net.save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    assert saved(makes_mistake=True) == saved(makes_mistake=False)


def test_operands_must_agree_in_type_and_in_being_quantized(dialect):
    net = dinfer.Network(dialect)
    quantized = net.input("q", [2], "int8", quantization=(0.5, 0))
    with pytest.raises(dinfer.Error, match="differ in type"):
        net.add(net.input("x", [2]), net.input("i", [2], "int32"))
    with pytest.raises(dinfer.Error, match=r'use Network\("tflite"\)' if dialect == "onnx" else "only some"):
        net.add(quantized, np.int8([1, 2]))


def test_mistakes_about_the_whole_network(tmp_path):
    for arguments in ({"dialect": "torch"}, {"opset": 13}, {"dialect": "tflite", "opset": 21}):
        with pytest.raises(dinfer.Error, match=r"dialect is one of|opset"):
            dinfer.Network(**arguments)
    net = dinfer.Network()
    with pytest.raises(dinfer.Error, match="has no output"):
        dinfer.load(net)
    net.output(y := net.relu(net.input("x", [2])))
    with pytest.raises(dinfer.Error, match="an output already"):
        net.output(y)
    with pytest.raises(dinfer.Error, match="the network 'network' has no signature 'encode'"):
        dinfer.load(net, signature="encode")
    with pytest.raises(dinfer.Error, match="dialect is onnx"):
        net.save(tmp_path / "model.tflite")
    for path in (tmp_path / "missing" / "model.onnx", tmp_path):
        with pytest.raises(dinfer.Error, match="Cannot write"):
            net.save(path)


def test_a_type_that_onnx_lacks_is_named_with_the_opset():
    net = dinfer.Network()
    with pytest.raises(dinfer.Error, match="at opset 20, ONNX's QuantizeLinear does not take int16 as its"):
        net.quantize(net.input("x", [2]), "int16", (0.5, 0))
