"""Each rule on generated shapes and options. Arm's model runs it, and onnxruntime judges."""

import numpy as np
import pytest
from onnx import helper

from dinfer.ir.dialects.files import read_model
from tests.support import tosa

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 1e-20, 80, -80, np.inf, -np.inf, np.nan])
UNARY = "Abs Ceil Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Softplus Sqrt Tanh Identity".split()


@pytest.mark.parametrize("op", [*UNARY, "Cos", "Sin", "HardSwish"])
def test_unary(node, op):
    for _ in range(3):
        node.check(op, node.data(node.shape()))


@pytest.mark.parametrize("op", [*UNARY, "LeakyRelu", "Elu"])
def test_zeros_infinities_and_nan(node, op):
    node.check(op, SPECIAL)


@pytest.mark.parametrize("op", ["Abs", "Neg", "Relu"])
def test_unary_on_integers(node, op):
    node.check(op, node.data([3, 4], "int32"))


def test_activations_with_options(node):
    for _ in range(5):
        x, alpha = node.data(node.shape()), node.pick(-0.5, 0.0, 0.01, 1.0, 2.5)
        node.check("LeakyRelu", x, alpha=alpha)
        node.check("Elu", x, alpha=alpha)
        node.check("Selu", x, **node.pick({}, {"alpha": 2.0, "gamma": 3.0}))
        node.check("HardSigmoid", x, **node.pick({}, {"alpha": alpha, "beta": 0.3}))
        node.check("Gelu", x, approximate=node.pick("none", "tanh"))
        node.check("PRelu", x, node.constant(node.data(node.broadcastable(x.shape))))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8", "uint8"])
def test_clip(node, dtype):
    for _ in range(6):
        limits = [node.pick(None, node.data((), dtype)[()]) for _ in range(2)]
        node.check("Clip", node.data(node.shape(), dtype), *limits)


def test_clip_with_attributes_or_computed_limits(node):
    x = node.data([4, 5])
    assert node.check("Clip", x, min=-1.0, max=2.0, opset=9) == ["CLAMP"]
    assert node.check("Clip", x, node.data(()), node.data(()))[1::2] == ["MAXIMUM", "MINIMUM"]
    assert node.check("Clip", x, None, node.data(()))[1:] == ["MINIMUM"]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *((op, dtype) for op in "Add Sub Mul Div Max Min".split() for dtype in ("float32", "int32")),
        *((op, "bool") for op in "And Or Xor Equal".split()),
        *(
            (op, dtype)
            for op in "Equal Greater GreaterOrEqual Less LessOrEqual".split()
            for dtype in ("float32", "int32", "uint8")
        ),
    ],
)
def test_binary(node, op, dtype):
    for _ in range(3):
        shape = node.shape()
        x, y = (node.data(node.broadcastable(shape), dtype) for _ in range(2))
        if op == "Div":
            y = np.where(y == 0, 1, y).astype(dtype)
        elif op.startswith(("Equal", "Greater", "Less")) and dtype != "bool":  # so that some are equal
            x, y = (np.asarray(item // (2 if dtype == "float32" else 70)) for item in (x, y))
        node.check(op, x, node.pick(y, node.constant(y)))


@pytest.mark.parametrize("op", ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Div"])
def test_binary_on_special_values(node, op):
    node.check(op, SPECIAL[:, None], SPECIAL)


def test_any_byte_but_zero_is_true(node):
    x, y = np.uint8([1, 11, 111, 0]).view(bool), np.uint8([0, 111, 111, 0]).view(bool)
    path, feeds = node.build("And", x, node.constant(y))
    assert tosa.run(read_model(path), feeds)[0].view(np.uint8).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("op", ["Max", "Mean", "Min", "Sum"])
def test_any_number_of_operands(node, op):
    for count in (1, 3):
        node.check(op, *(node.data([3, 4]) for _ in range(count)))


def test_not_and_where(node):
    for dtype in ("float32", "int32", "uint8"):
        shape = node.shape()
        node.check("Not", node.data(shape, "bool"))
        node.check("Where", *(node.data(node.broadcastable(shape), kind) for kind in ("bool", dtype, dtype)))


def test_powers_of_either_sign(node):
    x = np.append(node.data([20]), np.float32([0, 1, -1]))
    for exponent in (0, 1, 2, 3, 5, 8, -1, -2, 0.5, 1.5, -0.3):
        node.check("Pow", x, np.float32(exponent))
    node.check("Pow", x, np.int64(3))
    node.check("Pow", x[:, None], np.float32([0, 2, 3, -1, 0.7]))
    node.check("Pow", x[:, None], np.int32([0, 2, -3]))


TYPES = ["bool", "uint8", "int8", "int16", "int32", "float16", "float32"]


@pytest.mark.parametrize("source", TYPES)
def test_cast(node, source):
    for target in TYPES:
        x = node.data([40], source)
        if x.dtype.kind == "f" and target == "uint8":  # ONNX leaves a negative one undefined
            x = abs(x)
        node.check("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantize_and_dequantize(node, dtype):
    for shape in ((), (), (), (3,), (3,)):
        # With these scales, halves are common and a product is exactly the quotient.
        scale = node.constant(np.float32(2.0 ** node.rng.integers(-3, 2, shape)))
        zero, axis = node.constant(node.data(shape, dtype)), node.pick(0, 1, -1)
        node.check("QuantizeLinear", (node.data([3, 3, 3]) * 64).round() / 8, scale, zero, axis=axis)
        x = node.data([3, 3, 3], dtype)
        node.check("DequantizeLinear", node.pick(x, node.constant(x)), scale, zero, axis=axis)
    node.check("QuantizeLinear", node.data([9]), np.float32(0.125))
    node.check("DequantizeLinear", node.data([9], dtype), np.float32(0.3))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(node, op, opset):
    for _ in range(4):
        x = node.data(node.shape(2)) * node.pick(1, 100)
        node.check(op, x, opset=opset, **node.pick({}, {"axis": node.size(-x.ndim, x.ndim - 1)}))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *((f"Reduce{kind}", "float32") for kind in ("Max", "Mean", "Min", "Prod", "Sum")),
        *((f"Reduce{kind}", dtype) for kind in ("Max", "Min") for dtype in ("bool", "uint8", "int32")),
        ("ReduceSum", "int32"),
    ],
)
def test_reductions(node, op, dtype):
    for _ in range(4):
        x = node.data(node.shape(1, 3), dtype)
        axes = (node.rng.permutation(x.ndim)[: node.size(1, x.ndim)] - node.pick(0, x.ndim)).tolist()
        node.check(op, x, node.pick(None, axes, axes), keepdims=node.size(0, 1))
    node.check(op, x, noop_with_empty_axes=1)
    if dtype == "float32":
        node.check(op, x, axes=[0], opset=11)


def test_normalizations(node):
    for _ in range(4):
        x = node.data([2, 3, *node.size(2, 4, node.size(1, 3))])
        scale, bias, mean, variance = (node.constant(abs(node.data([3]))) for _ in range(4))
        options = node.pick({}, {"epsilon": 0.1})
        node.check("BatchNormalization", x, scale, bias, mean, variance, opset=node.pick(9, 15), **options)
        node.check("InstanceNormalization", x, scale, bias, **options)
        axis = node.size(-x.ndim, -1)
        scale, bias = (node.data(x.shape[axis:]) for _ in range(2))
        node.check("LayerNormalization", x, scale, node.pick(None, bias), axis=axis, **options)


def test_half_precision(node):
    x = node.data([2, 3, 4, 4], "float16")
    precision = 2 * np.finfo(np.float16).eps  # the judge computes in single precision, and rounds once
    node.check("Add", x, x, share_of_peak=precision)
    node.check("Clip", x, np.float16(-0.3), np.float16(1.1), share_of_peak=0)
    node.check("ReduceMean", x + 60000, share_of_peak=precision)
    node.check("Conv", x, node.data([2, 3, 2, 2], "float16"), share_of_peak=precision)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Div", [[1e-5, 0], [1e-5, 1e-6]], {}),
        ("HardSwish", [[20000]], {}),
        ("Mean", [[60000], [60000]], {}),
        ("Gemm", [[[300, 300]], [[300], [300]]], {"alpha": 0.01}),
        *((op, [[1] * 5000], {}) for op in ("ReduceSum", "Softmax", "LogSoftmax")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_steps_on_the_way_are_not_held_to_half_precision(node, op, operands, attributes):
    node.check(op, *map(np.float16, operands), share_of_peak=np.finfo(np.float16).eps, **attributes)


def test_the_lowest_byte_is_its_own_negative(node):
    node.check("Neg", np.int8([-128, 3]))
