"""Refusals, and what happens between layers."""

import numpy as np
import pytest

from dinfer.compiler.lowering import CannotLower, lower
from dinfer.ir.dialects.files import read_model
from tests.support import tosa
from tests.support.models import floats, onnx_file

X = floats(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("op", "operands", "options", "reason"),
    [
        ("Atan", [X], {}, "no rule lowers Atan to tosa"),
        ("Add", [X.astype(np.int64)] * 2, {}, "'in0' is int64, which TOSA does not have"),
        ("Add", [X.astype(np.int8)] * 2, {}, "TOSA's ADD takes no int8"),
        ("Mul", [X.astype(np.uint8)] * 2, {}, "its result is uint8, where TOSA gives int32"),
        ("Abs", [X[:0]], {}, "TOSA has no empty ones"),
        ("Abs", [X[None, None, None]], {}, "7 axes, and TOSA allows 6"),
        ("Abs", [X], {"opset": 6}, "its opset is 6"),
        ("Reshape", [X, np.int64([2, 16])], {}, "its `shape` is computed at run time"),
        ("MaxPool", [X], {"kernel_shape": [2, 2], "outputs": 2}, "only its first output"),
        ("MaxPool", [X], {"kernel_shape": [2, 2], "dilations": [2, 2]}, "with no dilation"),
        ("MaxPool", [X[None]], {"kernel_shape": [2, 2, 2]}, "pools in two dimensions"),
        ("ConvTranspose", [X, floats(2, 1, 2, 2)], {"dilations": [2, 2]}, "no dilation"),
        ("Resize", [X, None, None, [1, 2, 8, 8]], {"mode": "cubic"}, "its mode is 'cubic'"),
        ("Resize", [X, None, list(np.float32([1, 1, 1.1, 1.1]))], {}, "scales are too near 1"),
        ("Resize", [X, None, None, [1, 2, 2**40, 8]], {}, "over TOSA's limit of 2 GiB"),
        ("ReduceMean", [X.astype(np.int32)], {}, "for floats, not for int32"),
    ],
)
def test_refusals(node, op, operands, options, reason):
    assert reason in node.refusal(op, *operands, **options)


def test_an_attribute_that_no_rule_reads_is_not_dropped(node):
    graph = read_model(node.build("Relu", X)[0])
    graph.layers[0].attributes["from_a_later_opset"] = 1
    assert tosa.refusal(graph) == "its attribute 'from_a_later_opset' is not lowered"


def test_every_refused_layer_is_listed_and_no_other(tmp_path):
    text = "(float[2] x) => (float[2] y) { [first] a = Atan(x) b = Relu(a) [second] y = Asin(b) }"
    with pytest.raises(
        CannotLower, match=r"2 of the 3 layers to tosa:\n  'first' \(onnx.Atan\): no rule"
    ) as raised:
        lower(read_model(onnx_file(tmp_path, text)), "tosa")
    assert list(raised.value.reasons) == ["first", "second"]


def test_free_dimensions_are_supported_but_must_be_fixed_to_lower(tmp_path):
    graph = read_model(onnx_file(tmp_path, "(float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }"))
    assert tosa.refusals(graph) == {}
    with pytest.raises(CannotLower, match=r"the input 'x' is \[n, 3\], and TOSA needs fixed sizes"):
        lower(graph, "tosa")


def test_support_looks_for_free_sizes_that_suit_a_layer(tmp_path):
    def refusals(inputs, layer):
        return tosa.refusals(read_model(onnx_file(tmp_path, f"({inputs}) => (float[] y) {{ y = {layer} }}")))

    assert refusals("float[n, k] a, float[7, 3] b", "MatMul(a, b)") == {}
    assert refusals("float[n, c, h, w] a, float[2, 3, 5, 5] b", "Conv(a, b)") == {}
    assert "do not fit together" in refusals("float[n, 4, h, w] a, float[2, 3, 5, 5] b", "Conv(a, b)")["y"]


def test_only_the_transposes_at_the_edges_remain(tmp_path):
    text = """(float[2, 3, 8, 8] x) => (float[2, 6, 6, 6] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = BatchNormalization(a, channels, channels, channels, channels)
        c = PRelu(b, slopes)
        d = Add(x, c)
        gate = GlobalAveragePool(d)
        e = Mul(d, gate)
        f = Concat<axis = 1>(e, a)
        g = Pad(f, pads)
        h = Slice(g, starts, ends, axes)
        i = Softmax<axis = 1>(h)
        j = MaxPool<kernel_shape = [3, 3], strides = [3, 3]>(i)
        y = Resize(j, , scales)
    }"""
    constants = {"w": floats(3, 3, 3, 3), "channels": np.float32([1, 2, 3]), "slopes": floats(3, 1, 1)}
    constants |= {"pads": [0, 0, 2, 1, 0, 0, 1, 0], "starts": [1], "ends": [10], "axes": [2]}
    graph = read_model(onnx_file(tmp_path, text, scales=np.float32([1, 1, 2, 2]), **constants))
    operators = [op_type for op_type, _ in tosa.operators(graph)]
    assert [place for place, op in enumerate(operators) if op == "TRANSPOSE"] == [0, len(operators) - 1]
    tosa.check(graph, {"x": floats(2, 3, 8, 8)})


def test_outputs_may_repeat_a_value_an_input_or_a_constant(tmp_path):
    text = """(float[2] x) => (float[2] a, float[2] b, float[2] x, float[2] k, float[2] c) {
        a = Neg(x) b = Identity(a) c = Identity(k)
    }"""
    tosa.check(read_model(onnx_file(tmp_path, text, k=floats(2, seed=1))), {"x": floats(2)})
