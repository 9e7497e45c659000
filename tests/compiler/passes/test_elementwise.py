"""Clamps, broadcasts, conversions and constant Dequantize layers."""

import numpy as np
import pytest

import dinfer
from tests.compiler.passes.cases import conv, int32, int64, onnx_case, op, ops, ops_after, tflite_case
from tests.support.engines import assert_identical, own_engine
from tests.support.models import floats

LIMITS = {"zero": np.float32(0), "one": np.float32([1]), "six": np.float32(6), "minus": np.float32(-1)}
LIMITS |= {"row": floats(4), "deep": np.zeros((1, 1, 1), np.float32)}


@pytest.mark.parametrize(
    ("layers", "outputs", "expected"),
    [
        ("a = Max(x, zero) y = Min(a, one)", "y", "Clip"),
        ("a = Min(one, x) y = Max(minus, a)", "y", "Clip"),
        ("a = Min(x, zero) y = Max(a, one)", "y", "Min Max"),  # a Clip would give the upper limit
        ("a = Max(x, zero) y = Max(a, one)", "y", "Max Max"),
        ("a = Max(x, row) y = Min(a, six)", "y", "Max Min"),
        ("a = Max(x, deep) y = Min(a, six)", "y", "Max Min"),
        ("a = Max(x, zero, one) y = Min(a, six)", "y", "Max Min"),
        ("a = Max(x, zero) y = Min(a, six)", "y a", "Max Min"),
    ],
)
@pytest.mark.parametrize("opset", [9, 21])
def test_onnx_clamps(tmp_path, opset, layers, outputs, expected):
    assert ops_after(onnx_case(tmp_path, "float[8, 4] x", layers, outputs, opset, **LIMITS)) == expected


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("a = MAXIMUM x zero; y = MINIMUM a six", "RELU6"),
        ("a = MINIMUM one x; y = MAXIMUM a minus", "RELU_N1_TO_1"),
        ("a = MAXIMUM x minus; y = MINIMUM a six", "MAXIMUM MINIMUM"),
        ("a = MAXIMUM x deep; y = MINIMUM a six", "MAXIMUM MINIMUM"),
    ],
)
def test_tflite_clamps(tmp_path, layers, expected):
    assert ops_after(tflite_case(tmp_path, {"x": (8, 4)}, ops(layers), **LIMITS)) == expected


def test_a_clamp_passes_on_what_is_not_a_number(tmp_path):
    inputs = {"x": np.float32([np.nan, np.inf, -np.inf, 1])}
    for path in (
        onnx_case(tmp_path, "float[4] x", "a = Max(x, zero) y = Min(a, six)", **LIMITS),
        tflite_case(tmp_path, {"x": (4,)}, ops("a = MAXIMUM x zero; y = MINIMUM a six"), **LIMITS),
    ):
        with dinfer.load(path) as model:
            assert list(model.plan.rewrites) == ["form clamps"]
            assert_identical(model.run(inputs), own_engine(path, inputs))


@pytest.mark.parametrize(
    ("other", "drops"),
    [((3, 4), True), ((2, 3, 4), True), ((1, 4), False), ((4,), False), ((None, 4), False)],
)
def test_a_broadcast_goes_if_the_other_operand_is_as_large(tmp_path, other, drops):
    dims = ", ".join(str(size or "N") for size in other)
    onnx = onnx_case(
        tmp_path, f"float[4] x, float[{dims}] z", "a = Expand(x, s) y = Sub(z, a)", s=int64(3, 4)
    )
    layers = ops("a = BROADCAST_TO x s; y = SUB z a")
    for path in (onnx, tflite_case(tmp_path, {"x": (4,), "z": other}, layers, s=int32(3, 4))):
        assert (ops_after(path, free_sizes=(1, 3)).lower() == "sub") == drops


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("a = Expand(x, s) b = Expand(column, s) y = Mul(a, b)", "Mul"),
        ("a = Expand(x, s) y = Mul(a, a)", "Expand Mul"),
        ("a = Expand(x, s) y = Relu(a)", "Expand Relu"),
        ("a = Expand(x, leading) y = Add(a, x)", "Expand Add"),
        ("a = Expand(x, s) y = Concat<axis = 0>(a, z)", "Expand Concat"),
    ],
)
def test_onnx_broadcasts(tmp_path, layers, expected):
    inputs = "float[4] x, float[3, 1] column, float[3, 4] z"
    assert ops_after(onnx_case(tmp_path, inputs, layers, s=int64(3, 4), leading=int64(1, 4))) == expected


def test_a_quantized_broadcast_goes(tmp_path):
    types = dict.fromkeys("xa", ("int8", 0.3, 4)) | {"z": ("int8", 0.7, -9), "y": ("int8", 0.9, 1)}
    layers = ops("a = BROADCAST_TO x s; y = ADD a z")
    path = tflite_case(tmp_path, {"x": (9, 1), "z": (9, 40)}, layers, types=types, s=int32(9, 40))
    assert ops_after(path) == "ADD"


@pytest.mark.parametrize(
    ("given", "there", "back", "cancels"),
    [("float16", 1, 10, True), ("float", 11, 1, True), ("float", 10, 1, False), ("float", 6, 1, False)],
)
def test_onnx_conversions_cancel_unless_they_round(tmp_path, given, there, back, cancels):
    layers = f"a = Cast<to = {there}>(x) b = Cast<to = {back}>(a) y = Concat<axis = 0>(b, x)"
    path = onnx_case(tmp_path, f"{given}[9] x", layers, f"{given}[] y")
    assert ops_after(path, exact=True) == ("Concat" if cancels else "Cast Cast Concat")


@pytest.mark.parametrize(
    ("layers", "halves", "expected"),
    [
        ("a = DEQUANTIZE x; b = CAST a; y = CAST b", "xb", "CAST"),
        ("a = CAST x; b = CAST a; y = DEQUANTIZE b", "xb", "DEQUANTIZE"),
        ("a = CAST x; b = CAST a; y = SIN b", "a", "CAST CAST SIN"),
    ],
)
def test_tflite_conversions_cancel_unless_they_round(tmp_path, layers, halves, expected):
    path = tflite_case(tmp_path, {"x": (9,)}, ops(layers), types=dict.fromkeys(halves, ("float16",)))
    assert ops_after(path) == expected


UNPACK = "c = DequantizeLinear(packed, scale)"
GROUP = "q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale) a = Add(d, c) r = Relu(a)"


@pytest.mark.parametrize(
    ("size", "layers", "folds"),
    [
        (8, f"{UNPACK} y = Mul(x, c)", True),
        (200, f"{UNPACK} y = Mul(x, c)", False),
        (8, f"{UNPACK} a = Mul(x, c) y = MatMul(a, c)", False),
        (8, f"{UNPACK} {GROUP} o = QuantizeLinear(r, scale) y = Cast<to = 1>(o)", False),
    ],
)
def test_onnx_unpacks_only_what_no_engine_wants_packed(tmp_path, size, layers, folds):
    constants = {"packed": (abs(floats(size, size)) * 30).astype(np.uint8), "scale": np.float32(0.1)}
    path = onnx_case(tmp_path, f"float[{size}, {size}] x", layers, **constants)
    assert ("DequantizeLinear" not in ops_after(path)) == folds


@pytest.mark.parametrize(
    ("packing", "layer", "folds"),
    [
        (("float16",), op("y = MUL x c"), True),
        (("int8", 0.3, 0), op("y = MUL x c"), True),
        (("int8", 0.3, 2), op("y = MUL x c"), False),
        (("float16",), conv("y = CONV_2D x c b"), False),
        (("int8", 0.3, 0), conv("y = CONV_2D x c b"), False),
    ],
)
def test_tflite_unpacks_only_what_no_engine_wants_packed(tmp_path, packing, layer, folds):
    constants = {"packed": (floats(2, 3, 3, 2) * 30).astype(packing[0]), "b": floats(2)}
    layers = [op("c = DEQUANTIZE packed"), layer]
    path = tflite_case(tmp_path, {"x": (1, 3, 3, 2)}, layers, types={"packed": packing}, **constants)
    assert ("DEQUANTIZE" not in ops_after(path)) == folds
