"""Regions of layers that change their order of axes. The axes' sizes all differ, so no mix-up can pass."""

import numpy as np
import pytest

from tests.compiler.passes.cases import int64, onnx_case, ops_after, plan_of
from tests.support.models import floats

THERE, BACK = "Transpose<perm = [1, 2, 0]>", "Transpose<perm = [2, 0, 1]>"
CONSTANTS = {
    "row": floats(2),
    "pads": int64(1, 0, 0, 0, 2, 3),
    "two": int64(2),
    "one": int64(1),
    "last": int64(-1),
    "pair": int64(1, 0),
    "repeats": int64(1, 2, 3),
    "scale": np.float32(0.1),
    "scales": floats(2) ** 2,
    "zero": np.int8(3),
    "w": floats(2, 2),
}


def after(tmp_path, layers, outputs="y", opset=21):
    inputs = "float[2, 3, 4] x, float[3, 4, 2] v, float[2] u"
    return ops_after(onnx_case(tmp_path, inputs, f"a = {THERE}(x) {layers}", outputs, opset, **CONSTANTS))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("b = Relu(a) c = Mul(a, row) z = Add(b, c)", "Relu Mul Add"),
        ("b = Neg(a) z = Concat<axis = -1>(a, b)", "Neg Concat"),
        ("b, c = Split<axis = 1, num_outputs = 2>(a) z = Sub(b, c)", "Split Sub"),
        ("z = Pad(a, pads)", "Pad"),
        ("z = Slice(a, one, two, last)", "Slice"),
        ("z = Gather(a, pair)", "Gather"),
        ("z = Tile(a, repeats)", "Tile"),
        ("z = PRelu(a, row)", "PRelu"),
        ("b = ReduceMean(a, one) z = Sub(a, b)", "ReduceMean Sub"),
        ("b = ArgMax<axis = 1>(a) c = Cast<to = 1>(b) z = Add(a, c)", "ArgMax Cast Add"),
        (
            "b = QuantizeLinear(a, scale, zero) z = DequantizeLinear(b, scale, zero)",
            "QuantizeLinear DequantizeLinear",
        ),
        ("b = Relu(a) c = Add(a, v) z = Mul(b, c)", "Relu Transpose Add Mul"),
    ],
)
def test_transposes_cancel_across(tmp_path, layers, expected):
    assert after(tmp_path, f"{layers} y = {BACK}(z)") == expected


@pytest.mark.parametrize(
    "layers",
    [
        "z = Slice(a, one, two)",
        "b = ReduceMean<keepdims = 0>(a, one) z = Unsqueeze(b, one)",
        "z = Add(a, u)",
        "b = QuantizeLinear<axis = 2>(a, scales) z = Cast<to = 1>(b)",
    ],
)
def test_a_layer_that_needs_its_order_keeps_it(tmp_path, layers):
    assert after(tmp_path, f"{layers} y = {BACK}(z)").startswith("Transpose")


def test_nothing_changes_for_no_gain(tmp_path):
    layers = f"a = {THERE}(x) b = Relu(a) c = Pad(b, pads) y = Softmax(c)"
    assert not plan_of(onnx_case(tmp_path, "float[2, 3, 4] x", layers, **CONSTANTS)).rewrites


def test_a_tensor_that_others_read_keeps_its_order(tmp_path):
    layers = f"b = Relu(a) c = Pad(b, pads) y = {BACK}(c) s = Softmax(b)"
    assert after(tmp_path, layers, "y s") == "Relu Transpose Pad Softmax"


def test_no_transpose_is_put_inside_a_quantized_group(tmp_path):
    layers = f"""q = QuantizeLinear(a, scale, zero) p = {BACK}(q) y = DequantizeLinear(p, scale, zero)
        d = DequantizeLinear(q, scale, zero) m = MatMul(d, w) r = QuantizeLinear(m, scale, zero)
        s = DequantizeLinear(r, scale, zero)"""
    assert "DequantizeLinear MatMul QuantizeLinear" in after(tmp_path, layers, "y s", opset=19)
