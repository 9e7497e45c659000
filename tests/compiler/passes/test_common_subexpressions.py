import numpy as np
import pytest

import dinfer
from tests.compiler.passes.cases import int32, onnx_case, op, ops, ops_after, plan_of, tflite_case
from tests.support.models import ops_of

NUMBERS = {"two": np.float32(2), "also_two": np.float32(2), "three": np.float32(3)}
BRANCHES = (
    """then_branch = t () => (float[] o) { o = Neg(b) }, else_branch = e () => (float[] p) { p = Abs(b) }"""
)


@pytest.mark.parametrize(
    ("layers", "outputs", "expected"),
    [
        ("a = Transpose(x) b = Transpose(x) y = MatMul(a, b)", "y", "Transpose MatMul"),
        ("a = Mul(x, two) b = Mul(x, also_two) c = Sin(a) d = Sin(b) y = Add(c, d)", "y", "Mul Sin Add"),
        ("a, b = Split<num_outputs = 2>(x) c, d = Split<num_outputs = 2>(x) y = Sub(a, d)", "y", "Split Sub"),
        ("a = Sin(x) z = Cos(a) y = Sin(x)", "y z", "Sin Cos"),
        ("y = Sin(x) z = Sin(x)", "y z", "Sin Sin"),
        ("a = Mul(x, two) b = Mul(x, three) y = Add(a, b)", "y", "Mul Mul Add"),
        ("a = Sub(x, two) b = Sub(two, x) y = Mul(a, b)", "y", "Sub Sub Mul"),
        ("a = Softmax<axis = 0>(x) b = Softmax<axis = 1>(x) y = Add(a, b)", "y", "Softmax Softmax Add"),
        (f"a = Sin(x) b = Sin(x) c = If<{BRANCHES}>(yes) y = Add(a, c)", "y", "Sin If Add"),
    ],
)
def test_onnx(tmp_path, layers, outputs, expected):
    assert ops_after(onnx_case(tmp_path, "float[4, 4] x", layers, outputs, yes=True, **NUMBERS)) == expected


def test_random_layers_are_not_merged(tmp_path):
    layers = "a = RandomNormalLike<seed = 1.0>(x) b = RandomNormalLike<seed = 1.0>(x) y = Sub(a, b)"
    with dinfer.load(onnx_case(tmp_path, "float[4] x", layers)) as model:
        assert ops_of(model.plan.graph.layers).count("RandomNormalLike") == 2


def test_quantized_groups_stay_whole(tmp_path):
    layers = """d = DequantizeLinear(x, two) e = DequantizeLinear(x, two)
        a = Sigmoid(d) b = Sigmoid(d) c = Sigmoid(e)
        y = QuantizeLinear(a, two) z = QuantizeLinear(b, three) w = QuantizeLinear(c, two)"""
    path = onnx_case(tmp_path, "uint8[4] x", layers, "uint8[4] y, uint8[4] z, uint8[4] w", **NUMBERS)
    assert not plan_of(path).rewrites


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (ops("a = RESHAPE x s; b = RESHAPE x same; y = ADD a b"), "RESHAPE ADD"),
        (ops("a = MUL x two; b = MUL x also_two; c = SIN a; d = SIN b; y = ADD c d"), "MUL SIN ADD"),
        (ops("a = MUL x two; b = MUL x three; y = ADD a b"), "MUL MUL ADD"),
        (
            [
                op("a = MUL x two", "MulOptions", fused_activation_function=1),
                *ops("b = MUL x two; y = ADD a b"),
            ],
            "MUL MUL ADD",
        ),
    ],
)
def test_tflite(tmp_path, layers, expected):
    path = tflite_case(tmp_path, {"x": (4, 4)}, layers, s=int32(2, 8), same=int32(2, 8), **NUMBERS)
    assert ops_after(path) == expected


@pytest.mark.parametrize(("scale", "expected"), [(0.1, "QUANTIZE ADD"), (0.2, "QUANTIZE QUANTIZE ADD")])
def test_the_quantization_of_a_result_is_part_of_what_a_layer_does(tmp_path, scale, expected):
    types = {"a": ("int8", 0.1, 0), "b": ("int8", scale, 0), "y": ("int8", 0.3, 0)}
    layers = ops("a = QUANTIZE x; b = QUANTIZE x; y = ADD a b")
    assert ops_after(tflite_case(tmp_path, {"x": (16,)}, layers, types=types)) == expected
