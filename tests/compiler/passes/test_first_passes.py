import numpy as np
import pytest

import dinfer
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, ops_of


def optimized(path, inputs):
    with dinfer.load(path) as model:
        assert_close(model.run(inputs), own_engine(path, inputs))
        return model.plan.graph


def test_constants_are_folded_and_their_sources_dropped(tmp_path):
    text = "(float[1, 64] x) => (float[1, 32] y) { t = Transpose(w) n = Neg(t) y = MatMul(x, n) }"
    graph = optimized(onnx_file(tmp_path, text, w=floats(32, 64)), {"x": floats(1, 64)})
    assert (ops_of(graph.layers), list(graph.constants)) == (["MatMul"], ["n"])


def test_arithmetic_on_fixed_shapes_is_folded(tmp_path):
    text = """(float[2, 6] x) => (float[2, 3, 2] y) {
        s = Shape<end = 1>(x) t = Concat<axis = 0>(s, rest) r = Reshape(x, t)
        u = Shape(r) y = Expand(r, u) }"""
    graph = optimized(onnx_file(tmp_path, text, rest=np.int64([3, -1])), {"x": floats(2, 6)})
    assert not {"Shape", "Concat"} & set(ops_of(graph.layers))


@pytest.mark.parametrize(
    ("layers", "kept"),
    [
        ("c = Expand(one, shape) y = MatMul(x, c)", "Expand"),
        ("c = Cast<to = 1>(half) y = Mul(x, c)", "Cast"),
        ("c = Transpose(w) p = MatMul(x, w) y = MatMul(c, p)", "Transpose"),  # w would be stored twice
        ("c = DequantizeLinear(bias, one) y = Mul(x, c)", "DequantizeLinear"),
    ],
)
def test_folding_never_inflates_a_model_or_unpacks_a_weight(tmp_path, layers, kept):
    constants = {"one": np.float32(1), "shape": np.int64([32, 32]), "w": floats(32, 32)}
    constants |= {"half": floats(32, 32).astype(np.float16), "bias": np.arange(32, dtype=np.int32)}
    path = onnx_file(tmp_path, f"(float[32, 32] x) => (float[32, 32] y) {{ {layers} }}", **constants)
    assert kept in ops_of(optimized(path, {"x": floats(32, 32)}).layers)


def test_a_random_layer_is_neither_folded_nor_duplicated(tmp_path):
    text = """(float[4] x) => (float[4] y, float[4] z) {
        r = RandomNormal<shape = [4]>() y = Add(x, r) z = Sub(x, r) }"""
    with dinfer.load(onnx_file(tmp_path, text), stages=3) as model:
        first, second = (model.run({"x": np.zeros(4, np.float32)}) for _ in range(2))
    np.testing.assert_array_equal(first["y"], -first["z"])
    assert not np.array_equal(first["y"], second["y"])


def test_dead_layers_go_even_if_nothing_could_run_them(tmp_path):
    text = "(float[2] x) => (float[2] y) { a = local.Mystery(x, w) b = Neg(a) y = Abs(x) }"
    with dinfer.load(onnx_file(tmp_path, text, w=floats(2))) as model:
        assert (ops_of(model.plan.graph.layers), model.plan.graph.constants) == (["Abs"], {})


def test_identities_go_and_outputs_keep_their_names(tmp_path):
    text = """(float[2] x) => (float[2] y, float[2] z, float[2] same) {
        a = Identity(x) b = Dropout(a) c = Cast<to = 1>(b) d = Neg(c)
        y = Identity(d) z = Identity(d) same = Identity(a) }"""
    graph = optimized(onnx_file(tmp_path, text), {"x": floats(2)})
    assert sorted(ops_of(graph.layers)) == ["Identity", "Identity", "Neg"]
