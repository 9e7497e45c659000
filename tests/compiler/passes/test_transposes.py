import numpy as np
import pytest

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.passes import Optimization, optimize
from dinfer.ir.dialects.files import read_model
from tests.compiler.passes.cases import int32, onnx_case, ops, ops_after, plan_of, tflite_case
from tests.support.models import floats

THERE, BACK = "Transpose<perm = [1, 2, 0]>", "Transpose<perm = [2, 0, 1]>"
ORDERS = {"there": int32(1, 2, 0), "back": int32(2, 0, 1), "negative": int32(-1, 0, 1)}
CONSTANTS = {"row": floats(2), "one": np.float32(0.5), "deep": floats(1, 1, 1, 1), "w": floats(4, 2, 3)}


@pytest.mark.parametrize(
    ("layers", "outputs", "expected"),
    [
        (f"a = {THERE}(x) b = {BACK}(a) y = Softmax(b)", "y", "Softmax"),
        (f"s = Softmax(x) a = {THERE}(s) y = {BACK}(a)", "y", "Softmax"),
        ("a = Transpose(x) b = Transpose(a) y = Softmax(b)", "y", "Softmax"),
        (f"a = {THERE}(x) y = {THERE}(a)", "y", "Transpose"),
        (f"a = {THERE}(x) y = {BACK}(a)", "y", "Reshape"),  # an output cannot be the input itself
        (f"a = {THERE}(x) b = {BACK}(a) y = Softmax(b)", "y a", "Transpose Softmax"),
        (f"a = {THERE}(x) y = {THERE}(a)", "y a", "Transpose Transpose"),
        (f"c = {THERE}(w) y = Add(x, c)", "y", "Add"),
        # Past elementwise layers.
        (f"a = {THERE}(x) b = Relu(a) c = Mul(b, one) d = Sub(row, c) y = {BACK}(d)", "y", "Relu Mul Sub"),
        (f"a = {THERE}(x) b = Clip(a, , one) y = {BACK}(b)", "y", "Clip"),
        (f"a = {THERE}(x) b = {THERE}(z) c = Relu(a) y = Div(c, b)", "y", "Relu Div Transpose"),
        (f"a = {THERE}(x) y = Relu(a)", "y", "Transpose Relu"),
        (f"a = {THERE}(x) b = Softmax(a) y = {BACK}(b)", "y", "Transpose Softmax Transpose"),
        (f"a = {THERE}(x) b = Relu(a) y = {BACK}(b)", "y b", "Relu Transpose"),
        (f"a = {THERE}(x) b = Add(a, v) y = {BACK}(b)", "y", "Transpose Add Transpose"),
        (f"a = {THERE}(x) b = Add(a, deep) y = Transpose(b)", "y", "Transpose Add Transpose"),
        (f"a = {THERE}(cube) b = {BACK}(cube) y = Sub(a, b)", "y", "Transpose Transpose Sub"),
    ],
)
def test_onnx(tmp_path, layers, outputs, expected):
    inputs = "float[2, 3, 4] x, float[2, 3, 4] z, float[2] v, float[3, 3, 3] cube"
    assert ops_after(onnx_case(tmp_path, inputs, layers, outputs, **CONSTANTS)) == expected


@pytest.mark.parametrize(
    ("layers", "outputs", "expected"),
    [
        ("a = TRANSPOSE x there; b = TRANSPOSE a back; y = SUM b back", "y", "SUM"),
        ("s = SIN x; a = TRANSPOSE s there; y = TRANSPOSE a negative", "y", "SIN"),
        ("a = TRANSPOSE x there; y = TRANSPOSE a there", "y", "TRANSPOSE"),
        ("a = TRANSPOSE x there; y = TRANSPOSE a back", "y", "RESHAPE"),
        ("a = TRANSPOSE x there; y = TRANSPOSE a there", "y a", "TRANSPOSE TRANSPOSE"),
        ("c = TRANSPOSE w there; y = ADD x c", "y", "ADD"),
        ("a = TRANSPOSE x there; b = MUL a one; c = SUB row b; y = TRANSPOSE c back", "y", "MUL SUB"),
        ("a = TRANSPOSE x there; b = TRANSPOSE z there; y = SUB a b", "y", "SUB TRANSPOSE"),
        ("a = TRANSPOSE x there; y = RELU a", "y", "TRANSPOSE RELU"),
        ("a = TRANSPOSE x there; b = ADD a v; y = TRANSPOSE b back", "y", "TRANSPOSE ADD TRANSPOSE"),
        ("a = TRANSPOSE x there; b = ABS a; y = TRANSPOSE b back", "y a", "TRANSPOSE ABS TRANSPOSE"),
    ],
)
def test_tflite(tmp_path, layers, outputs, expected):
    inputs = {"x": (2, 3, 4), "z": (2, 3, 4), "v": (2,)}
    assert ops_after(tflite_case(tmp_path, inputs, ops(layers), outputs, **ORDERS, **CONSTANTS)) == expected


def test_a_moved_layer_keeps_its_quantization(tmp_path):
    layers = ops("a = TRANSPOSE x there; b = MUL a k; y = TRANSPOSE b back")
    types = dict.fromkeys("xa", ("int8", 0.5, 3)) | dict.fromkeys("by", ("int8", 2.0, -7))
    types["k"] = ("int8", 0.125, 1)
    path = tflite_case(tmp_path, {"x": (2, 3, 4)}, layers, types=types, k=np.int8([9, -20]), **ORDERS)
    assert ops_after(path) == "MUL"


def test_a_transpose_that_changes_the_quantization_stays(tmp_path):
    layers = ops("a = TRANSPOSE x there; b = TRANSPOSE a back; y = DEQUANTIZE b")
    types = {"x": ("int8", 0.5, 0), "a": ("int8", 0.5, 0), "b": ("int8", 0.25, 0)}
    path = tflite_case(tmp_path, {"x": (2, 3, 4)}, layers, types=types, **ORDERS)
    graph = read_model(path)  # XNNPACK refuses to run it
    assert optimize(graph, Evaluator(), Optimization()) == (graph, {})


def test_nothing_moves_past_the_broadcasting_of_old_opsets(tmp_path):

    layers = f"a = {THERE}(x) b = Add<broadcast = 1, axis = 0>(a, row) y = {BACK}(b)"
    graph = read_model(onnx_case(tmp_path, "float[2, 2, 2] x", layers, opset=6, row=floats(2)))
    assert optimize(graph, Evaluator(), Optimization()) == (graph, {})


@pytest.mark.parametrize(
    ("shape", "becomes_reshape"),
    [
        ((1, 3, 4), True),
        ((3, 1, 1), True),
        ((1, None, 4), True),
        ((None, 3, 4), False),
        ((1, None, None), False),
    ],
)
def test_a_transpose_that_moves_no_data_becomes_a_reshape(tmp_path, shape, becomes_reshape):
    dims = ", ".join(str(size or "N") for size in shape)
    onnx = onnx_case(tmp_path, f"float[{dims}] x", f"y = {THERE}(x)")
    tflite = tflite_case(tmp_path, {"x": shape}, ops("y = TRANSPOSE x there"), **ORDERS)
    for path in (onnx, tflite):
        assert ops_after(path, free_sizes=(1, 5)).lower() == ("reshape" if becomes_reshape else "transpose")


def test_a_placeholder_shape_is_not_taken_for_axes_of_size_one(tmp_path):
    layers = ops("a = TILE x twice; y = TRANSPOSE a there")
    declared = dict.fromkeys("ay", (1, 1, 1))
    path = tflite_case(tmp_path, {"x": (1, 3, 4)}, layers, declared=declared, twice=int32(2, 1, 1), **ORDERS)
    assert not plan_of(path).rewrites
