"""What the onnxruntime backend does beyond handing a model over: its gaps, and models newer than it."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import dinfer
from dinfer.backend import Graph, Layer
from dinfer.ir.dialects.files import read_model
from dinfer_workers.backends.onnxruntime.backend import OnnxRuntimeBackend
from dinfer_workers.backends.onnxruntime.versions import changed_since
from tests.support.engines import assert_close
from tests.support.models import floats, onnx_file
from tests.workers.backends.reference.onnx.models import judge, parse, single

X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 1, 6, 8) ** 3
BYTES = np.arange(48, dtype=np.uint8).reshape(X.shape)
DILATED_SAME = {"kernel_shape": [3, 3], "dilations": [2, 2], "auto_pad": "SAME_UPPER"}
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.fixture
def save(tmp_path):
    def save(model):
        onnx.save(model, path := tmp_path / "model.onnx")
        return path

    return save


def backends_of(model):
    return [partition.backend for partition in model.plan.partitions]


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("AveragePool", [X], DILATED_SAME),
        ("MaxPool", [X], DILATED_SAME),
        ("LpPool", [X], DILATED_SAME),
        ("Conv", [X, X[..., :3, :3]], DILATED_SAME),
        ("ConvInteger", [BYTES, BYTES[..., :3, :3]], DILATED_SAME),
        ("ConvInteger", [BYTES, BYTES.reshape(2, 1, 4, 6), None, np.uint8([1, 2])], {}),
        ("MatMulInteger", [BYTES[0, 0], BYTES[0, 0].T, BYTES[0, 0, :, 0]], {}),
        ("Resize", [X, np.float32([0, 0, 0, 0, 1, 1, 0.5, 0.5]), None, np.array([1, 1, 3, 8])], CROP),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gap_is_real_and_falls_back(save, op, operands, options):
    """When onnxruntime mends one, this fails, and its row can go."""
    model, feeds = single(op, operands, 19, **options)
    with dinfer.load(path := save(model)) as loaded:
        assert backends_of(loaded) == ["reference"]
        results = loaded.run(feeds)
    with pytest.raises((AssertionError, Fail, InvalidArgument, RuntimeException)):
        assert_close(results, judge(path, feeds))


def test_a_gap_inside_a_body_is_found(save):
    text = """g (bool c, float[1,1,6] x) => (float[1,1,?] y) {
        y = If(c) <then_branch = a () => (float[1,1,?] r) { r = Neg(x) },
                   else_branch = b () => (float[1,1,?] s) {
                       s = MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_LOWER">(x) }>
    }"""
    assert "dilation" in OnnxRuntimeBackend().support(read_model(save(parse(text))))["y"]


def test_signed_products_give_way_only_to_unsigned_ones(save):
    text = """g (int8[1,2] a, uint8[1,2] b) => (int8[1,1] y, TYPE z)
    <int8[2,1] w = {127, 127}, float s = {1}, int8 zero = {0}> {
        y = QLinearMatMul(a, s, zero, w, s, zero, s, zero)
        z = SECOND
    }"""
    alone = text.replace("TYPE", "uint8[1,2]").replace("SECOND", "Identity(b)")
    assert OnnxRuntimeBackend().support(read_model(save(parse(alone)))) == {}
    mixed = text.replace("TYPE", "int32[1,1]").replace("SECOND", "MatMulInteger(b, w)")
    with dinfer.load(save(parse(mixed)), keep_slivers=True) as model:
        assert sorted(backends_of(model)) == ["onnxruntime", "reference"]
        results = model.run({"a": np.int8([[2, -3]]), "b": np.uint8([[255, 255]])})
    assert (results["y"].item(), results["z"].item()) == (-127, 2 * 255 * 127)


def test_the_newest_opset_runs_where_its_operators_are_old(save):
    model, feeds = single("Tanh", [X], onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    with dinfer.load(save(model), backends=["onnxruntime"]) as loaded:
        assert_close(loaded.run(feeds), [np.tanh(X)])


def test_an_operator_that_changed_later_is_not_run_as_its_older_self():
    newer, older = (Graph("onnx", "", (), (), (), {}, details={"opsets": {"": opset}}) for opset in (13, 12))
    assert "from opset 13" in changed_since(Layer("a", "onnx.Softmax", ("x",), ("y",)), newer, older)
    assert changed_since(Layer("b", "onnx.Sin", ("x",), ("y",)), newer, older) is None


def test_a_last_operand_that_is_left_out_by_an_empty_name(tmp_path):
    text = '(float[2, 3] x) => (float[2, 3] y) { y = LayerNormalization(x, scale, "") }'
    x = floats(2, 3)
    with dinfer.load(
        onnx_file(tmp_path, text, scale=np.ones(3, np.float32)), backends="onnxruntime"
    ) as model:
        got = model.run({"x": x})["y"]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(got, expected, atol=1e-5)


DEQUANTIZED = "p = DequantizeLinear(a, one, unsigned) q = DequantizeLinear(b, one, signed)"
REQUANTIZED = "f = Cast<to = 1>(b) c = QuantizeLinear(f, one, signed) " + DEQUANTIZED.replace("(b,", "(c,")


@pytest.mark.parametrize(
    "layers",
    [
        "m = MatMulInteger(a, b) y = Cast<to = 1>(m)",
        "m = QLinearMatMul(a, one, unsigned, b, one, signed, step, unsigned) y = DequantizeLinear(m, step)",
        f"{DEQUANTIZED} y = MatMul(p, q)",
        f"{DEQUANTIZED} t = Transpose(q) y = MatMul(p, t)",
        f"{DEQUANTIZED} g = Gemm(p, q) m = QuantizeLinear(g, step, unsigned) y = DequantizeLinear(m, step)",
        f"{REQUANTIZED} y = MatMul(p, q)",
        f"{REQUANTIZED} m = MatMul(p, q) r = DequantizeLinear(c, step, signed) s = Sub(r, r) y = Add(m, s)",
        "p = DequantizeLinear(a, one, unsigned) q = DequantizeLinear(b, ones) y = MatMul(p, q)",
    ],
)
def test_a_product_by_int8_values_that_are_not_constant_does_not_saturate(tmp_path, layers):
    numbers = {"one": np.float32(1), "ones": np.ones(8, np.float32), "step": np.float32(255 * 127 / 16)}
    text = f"(uint8[8, 8] a, int8[8, 8] b) => (float[8, 8] y) {{ {layers} }}"
    path = onnx_file(tmp_path, text, unsigned=np.uint8(0), signed=np.int8(0), **numbers)
    with dinfer.load(path, backends="onnxruntime") as model:
        y = model.run({"a": np.full((8, 8), 255, np.uint8), "b": np.full((8, 8), 127, np.int8)})["y"]
    np.testing.assert_array_equal(y, np.full((8, 8), 8 * 255 * 127))


@pytest.mark.parametrize("factor", ["b", "stored"])
def test_a_product_in_a_branch_does_not_saturate(tmp_path, factor):
    text = f"""(bool c, uint8[8, 8] a, int8[8, 8] b) => (int32[8, 8] y) {{
        y = If(c) <then_branch = yes () => (int32[8, 8] p) {{ p = MatMulInteger(a, {factor}) }},
                   else_branch = no () => (int32[8, 8] q) {{ q = Cast<to = 6>(a) }}>
    }}"""
    most = np.full((8, 8), 127, np.int8)
    with dinfer.load(onnx_file(tmp_path, text, stored=most), backends="onnxruntime") as model:
        y = model.run({"c": True, "a": np.full((8, 8), 255, np.uint8), "b": most})["y"]
    np.testing.assert_array_equal(y, np.full((8, 8), 8 * 255 * 127))


def test_a_crop_whose_size_is_free_is_right_when_the_size_stays(tmp_path):
    text = """(float[1, 1, n] x) => (float[1, 1, 3] y) {
        y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, "", sizes)
    }"""
    path = onnx_file(tmp_path, text, roi=np.float32([0, 0, 0, 1, 1, 0.5]), sizes=np.int64([1, 1, 3]))
    with dinfer.load(path) as model:
        assert model.run({"x": [[[0, 2, 4]]]})["y"].tolist() == [[[0, 1, 2]]]
