"""Which models keep the rows of a batch apart. Each verdict is checked against the model's own engine."""

import numpy as np
import pytest

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.dialect import RowIndependence
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Quantization, TensorInfo
from tests.support import corpus
from tests.support.engines import assert_close, own_engine
from tests.support.models import (
    floats,
    minilm,
    onnx_file,
    tflite_file,
    tflite_graph,
    tflite_layer,
)

CONSTANTS = {
    **{name: np.int64(value) for value, name in enumerate(["zero", "one", "two", "three", "four"])},
    **{f"v{n}".replace("-", "_"): np.int64([n]) for n in (-1, 0, 1, 2, 3, 4, 12, 10**9)},
    "w": floats(4, 4),
    "qkv": floats(4, 12),
    "bias": floats(4),
    "biases": floats(12),
    "cell": floats(1, 16, 4),
    "steps": floats(100, 1, 1),
    "wide": np.float32([1, 1, 2]),
    "yes": np.bool_(True),
}
# What the cases may use, beside the input x, which is [n, 3, 4].
PRELUDE = """shape = Shape(x) n = Gather(shape, zero) length = Gather(shape, one)
    vn = Unsqueeze(n, v0) vlength = Unsqueeze(length, v0) places = Range(zero, n, one)
    scores = ReduceSum<keepdims = 0>(x, v2) best = ArgMax<axis = 1, keepdims = 0>(scores)
    flat = Flatten<axis = 2>(x) starts = Mul(places, length)"""
BRANCHES = (
    "then_branch = a () => (float[] p) { p = Neg(x) }, else_branch = b () => (float[] q) { q = Abs(x) }"
)
LOOP = "body = b (int64 i, bool go, float[] s) => (bool more, float[] t) {{ more = Identity(go) {} }}"
APPEND = "g = Gather<axis = 1>(x, i) u = Unsqueeze(g, v1) t = Concat<axis = 1>(s, u)"

# In each, the layer `bad` is to blame.
MIXING = {
    "floor under the loudest": "bad = ReduceMax(x) y = Sub(x, bad)",
    "dynamic quantization": "bad, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(bad, s, z)",
    "division by the size": "f = Cast<to = 1>(n) bad = Div(x, f) y = Neg(bad)",
    "division by the count": "c = Size(x) f = Cast<to = 1>(c) bad = Div(x, f) y = Neg(bad)",
    "place": "bad = Cast<to = 1>(places) y = Neg(bad)",
    "table by place": "bad = Gather(steps, places) y = Add(x, bad)",
    "table cut to size": "bad = Slice(steps, v0, vn) y = Add(x, bad)",
    "slice from the size": "e = Add(vn, v1) bad = Slice(steps, vn, e) y = Add(x, bad)",
    "rows by value": "s = Min(best, zero) bad = Gather(x, s) y = Neg(bad)",
    "offset that may be negative": "s = Sub(best, three) bad = Add(starts, s) y = Gather(flat, bad)",
    "wrong stride": "i = Add(places, best) bad = Gather(flat, i) y = Neg(bad)",
    "reversed": "e = Neg(v1000000000) bad = Slice(x, v_1, e, v0, v_1) y = Neg(bad)",
    "running sum": "bad = CumSum(x, zero) y = Neg(bad)",
    "sorted": "bad, i = TopK<axis = 0>(x, vn) y = Neg(bad)",
    "triangle": "bad = Trilu(scores) y = Neg(bad)",
    "regrouped": "s = Concat<axis = 0>(v4, v_1) bad = Reshape(x, s) m = Softmax(bad) y = Reshape(m, shape)",
    "time is the batch": "bad = LSTM<hidden_size = 4>(x, cell, cell) y = Neg(bad)",
    "einsum": 'bad = Einsum<equation = "bij,cij->bi">(x, x) y = Neg(bad)',
    "pairs": "t = Transpose(scores) bad = MatMul(scores, t) y = MatMul(bad, scores)",
    "contraction": "bad = Gemm<transA = 1>(scores, scores) y = MatMul(scores, bad)",
    "normalized together": "bad = MeanVarianceNormalization<axes = [0, 2]>(x) y = Neg(bad)",
    "indices of a pool": "p, bad = MaxPool<kernel_shape = [2]>(x) y = Neg(bad)",
    "branch on the size": f"c = Equal(n, one) bad = If<{BRANCHES}>(c) y = Neg(bad)",
    "steps by the size": f"bad = Loop<{LOOP.format('t = Add(s, x)')}>(n, yes, x) y = Neg(bad)",
    "inside a loop": f"y = Loop<{LOOP.format('bad = ReduceMax(s) t = Sub(s, bad)')}>(two, yes, x)",
    "a loop's second step": f"""s0 = Transpose<perm = [1, 0]>(scores)
        bad = Loop<{LOOP.format("c = CumSum(s, zero) t = Transpose(c)")}>(two, yes, s0) y = Transpose(bad)""",
    "features in a vector": "v = ReduceSum<keepdims = 0>(scores, v1)"
    ' bad = ai.onnx.ml.Normalizer<norm = "L2">(v) y = Neg(bad)',
}
APART = {
    "heads merged into the batch": """s = Concat<axis = 0>(v_1, v2, v2) h = Reshape(x, s)
        p = MatMul(h, h) y = Reshape(p, shape)""",
    "sequence first": """t = Transpose<perm = [1, 0, 2]>(x) s = Concat<axis = 0>(v_1, v4) r = Reshape(t, s)
        g = Gemm(r, w, bias) k = Mul(vn, v2) s2 = Concat<axis = 0>(vlength, k, v2) h = Reshape(g, s2)
        m = Softmax<axis = 0>(h) s3 = Concat<axis = 0>(vlength, vn, v4) b = Reshape(m, s3)
        y = Transpose<perm = [1, 0, 2]>(b)""",
    "class token": """s = Concat<axis = 0>(vn, v1, v_1) ones = ConstantOfShape<value = int64[1] {1}>(v3)
        m = Mul(ones, v_1) e = Equal(s, m) t = Where(e, ones, s) c = Expand(bias, t)
        y = Concat<axis = 1>(c, x)""",
    "shape through floats": """f = Cast<to = 1>(shape) p = Slice(f, v0, v1) i = Cast<to = 7>(p)
        s = Concat<axis = 0>(i, v_1) y = Reshape(x, s)""",
    "mean by the length": "f = Cast<to = 1>(length) y = Div(x, f)",
    "slice to the end": "y = Slice(x, v0, v1000000000, v0)",
    "best token": "i = Add(starts, best) y = Gather(flat, i)",
    "best token by coordinates": """a = Unsqueeze(places, v1) b = Unsqueeze(best, v1)
        i = Concat<axis = 1>(a, b) y = GatherND(x, i)""",
    "mask from a flattened batch": """r = Range(zero, length, one) c = Unsqueeze(starts, v1) i = Add(c, r)
        y = Gather(flat, i)""",
    "assignment": """a = Unsqueeze(places, v1) b = Unsqueeze(best, v1) i = Concat<axis = 1>(a, b)
        u = ReduceMax<keepdims = 0>(x, v1) y = ScatterND(x, i, u)""",
    "recurrent": """t = Transpose<perm = [1, 0, 2]>(x) all, h = LSTM<hidden_size = 4>(t, cell, cell)
        y = Squeeze(h, v0)""",
    "einsum": 'y = Einsum<equation = "...ij,...kj">(x, x)',
    "rows as channels": """s = Concat<axis = 0>(v1, v_1, v4) r = Reshape(x, s) f = Reshape(scores, v_1)
        v = Abs(f) b = BatchNormalization(r, f, f, f, v) y = Reshape(b, shape)""",
    "fused attention": """m = Cast<to = 6>(best) one32 = Cast<to = 6>(one) ends = Add(m, one32)
        a = com.microsoft.Attention<num_heads = 2>(x, qkv, biases, ends)
        y = com.microsoft.SkipLayerNormalization(a, x, bias, bias)""",
    "branch on the length": f"c = Equal(length, three) y = If<{BRANCHES}>(c)",
    "loop": f"y = Loop<{LOOP.format(APPEND)}>(length, yes, x)",
    "classifier": """y, p = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1],
        coefficients = [1.0, 2.0, 3.0, 3.0, 2.0, 1.0], intercepts = [0.0, 0.0]>(scores)""",
    "mixing that no output needs": "m = ReduceMax(x) y = Neg(x)",
}
WHOLE = {"indices of a pool", "classifier"}


def judged(path):
    graph = read_model(path)
    return get_dialect(graph.dialect).row_independence(graph)


def case(folder, body, dtype="float"):
    text = f"(float[n, m, 4] x) => ({dtype}[] y) {{ {PRELUDE} {body} }}"
    return onnx_file(folder, text, **{name: value for name, value in CONSTANTS.items() if name in text})


def assert_rows_apart(path, inputs):
    rows = len(next(iter(inputs.values())))
    alone = [own_engine(path, {name: x[row : row + 1] for name, x in inputs.items()}) for row in range(rows)]
    assert_close(own_engine(path, inputs), [np.concatenate(parts) for parts in zip(*alone, strict=True)])


@pytest.mark.parametrize("name", MIXING)
def test_the_layer_that_mixes_rows_is_named(name, tmp_path):
    path = case(tmp_path, MIXING[name], "int64" if name in WHOLE else "float")
    with pytest.raises(AssertionError):
        assert_rows_apart(path, {"x": floats(4, 3, 4)})
    assert "'bad'" in judged(path).problem


@pytest.mark.parametrize("name", APART)
def test_ordinary_patterns_are_proven(name, tmp_path):
    path = case(tmp_path, APART[name], "int64" if name in WHOLE else "float")
    assert_rows_apart(path, {"x": floats(4, 3, 4)})
    assert judged(path).problem == ""


def test_interpolation_that_lets_the_next_rows_nan_in(tmp_path):
    path, x = case(tmp_path, 'y = Resize<mode = "linear">(x, "", wide)'), floats(2, 3, 4)
    x[1] = np.nan
    assert np.isnan(own_engine(path, {"x": x})[0][0]).any()
    assert "(Resize)" in judged(path).problem


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = local.Unheard(x)", "layer 'y' (local:Unheard) is not known to keep the rows of a batch apart"),
        ("r = RandomNormal<shape = [4]>() y = Add(x, r)", "layer 'r' (RandomNormal) is not known"),
        ("y = Add(x, steps)", "layer 'y' (Add) makes a row depend on its place in the batch"),
        ("y = Flatten<axis = 2>(w)", "does not give 'y' one row for each row"),
        ("y = Transpose(scores)", "does not give 'y' one row for each row"),
        ("p = NonZero(scores) y = Cast<to = 1>(p)", "layer 'p' (NonZero) works across"),
    ],
)
def test_what_cannot_be_proven(body, reason, tmp_path):
    assert reason in judged(case(tmp_path, body)).problem


def test_sizes_are_taken_to_be_equal_only_at_need(tmp_path):
    text = "(float[a, b] x, float[c, d] z) => (float[] y) {{ {} }}"
    assert judged(onnx_file(tmp_path, text.format("y = Add(x, z)"))).equal_sizes == ()
    body = "m = Shape<start = 1>(z) s = Concat<axis = 0>(rest, m) y = Reshape(x, s)"
    found = judged(onnx_file(tmp_path, text.format(body), rest=np.int64([-1])))
    assert (found.problem, found.equal_sizes) == ("", ((("x", 1), ("z", 1)),))


@pytest.mark.parametrize("reference_kernels", [False, True])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D"])
def test_hybrid_kernels_choose_a_scale_for_each_row(op, asymmetric, reference_kernels, tmp_path):
    window = dict.fromkeys(["stride_w", "stride_h", "dilation_w_factor", "dilation_h_factor"], 1)
    table, shape, axis, options = {
        "FULLY_CONNECTED": ("FullyConnected", (4, 4), 0, {"keep_num_dims": True}),
        "BATCH_MATMUL": ("BatchMatMul", (4, 4), None, {}),
        "CONV_2D": ("Conv2D", (4, 2, 2, 4), 0, window),
        "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", (1, 2, 2, 4), 3, {**window, "depth_multiplier": 1}),
    }[op]
    axis = axis if asymmetric or op == "DEPTHWISE_CONV_2D" else None
    count = 1 if axis is None else 4
    operands = "x w" if op == "BATCH_MATMUL" else "x w b"
    layer = tflite_layer(
        op, operands, "y", f"{table}Options", asymmetric_quantize_inputs=asymmetric, **options
    )
    weights = TensorInfo("w", np.dtype("int8"), shape, Quantization((0.1,) * count, (0,) * count, axis))
    tensors = {"x": (None, 3, 3, 4), "y": (None, 3, 3, 4), "w": weights}
    constants = {"w": np.int8(floats(*shape) * 30), "b": np.zeros(4, "f")}
    path = tflite_file(tmp_path, tflite_graph("x", "y", [layer], tensors, **constants))
    x = floats(2, 3, 3, 4) * np.float32([1, 1e4]).reshape(2, 1, 1, 1)
    together, alone = (own_engine(path, {"x": rows}, reference_kernels)[0] for rows in (x, x[:1]))
    assert_close([together[:1]], [alone])
    assert judged(path).problem == ""


def test_litert_refuses_an_index_that_would_reach_the_next_row(tmp_path):
    layer = tflite_layer("GATHER", "x i", "y", "GatherOptions", axis=1, batch_dims=1)
    tensors = {"x": (None, 3), "i": TensorInfo("i", np.dtype("int32"), (None,)), "y": (None,)}
    path = tflite_file(tmp_path, tflite_graph("x i", "y", [layer], tensors))
    with pytest.raises(RuntimeError, match="out of bounds"):
        own_engine(path, {"x": floats(2, 3), "i": np.int32([3, 0])})
    assert judged(path).problem == ""


@pytest.mark.parametrize("name", corpus.names())
def test_the_corpus(name):
    graph = read_model(corpus.path(name))
    shapes = [graph.tensors[name].shape for name in graph.inputs]
    free = all(shape and not isinstance(shape[0], int) for shape in shapes)
    takes_one_row = name.startswith("keras_ocr")  # its loops collect their steps in a tensor of one row
    assert (judged(corpus.path(name)).problem == "") == (free and not takes_one_row)


def test_minilm():
    assert judged(minilm()) == RowIndependence("")
