"""An index out of range is the request's fault on every backend, and one in range gives the engine's answer.

With no GPU, `cuda` runs on the CPU's provider. Its checks keep a wrong index from that provider.
"""

from dataclasses import replace

import numpy as np
import pytest

import dinfer
from dinfer.backend import InputError, TensorInfo
from dinfer.backend.discovery import compile_on, discovered
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import State, Weight
from tests.support import cuda
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file, tflite_file, tflite_graph, tflite_layer

CHECKING = ["cuda", "openvino"]
DATA = floats(4, 3)
# Each reads `j`, which has two rows of one index, along an axis of size 4 of `x`.
ONNX_LAYERS = {
    "Gather": "y = Gather(x, j)",
    "Gather from a constant": "t = Gather<axis = -1>(table, j) y = Squeeze(t, zero)",
    "GatherElements": "k = Concat<axis = 1>(j, j, j) y = GatherElements(x, k)",
    "GatherND": "y = GatherND(x, j)",
    "GatherND in batches": "t = Transpose(x) u = Slice(t, zero, two) y = GatherND<batch_dims = 1>(u, j)",
    "ScatterElements": "y = ScatterElements(x, j, column)",
    "ScatterND": "y = ScatterND(x, j, rows)",
}
ONNX_BODIES = {
    "If": """y = If(yes) <then_branch = a () => (float[2, 1, 3] p) { p = Gather(x, j) },
                          else_branch = b () => (float[2, 1, 3] q) { q = Identity(start) }>""",
    # Only the first turn takes the first index.
    "Loop": """last, y = Loop(turns, yes, j) <body = a (int64 n, bool c, int64[2, 1] k)
        => (bool d, int64[2, 1] l, float[2, 1, 3] g) { d = Identity(c) l = Sub(k, k) g = Gather(x, k) }>""",
    "If in a Loop": """last, y = Loop(turns, yes, yes) <body = a (int64 n, bool c, bool first)
        => (bool d, bool next, float[2, 1, 3] g) { d = Identity(c) next = Not(first)
            g = If(first) <then_branch = b () => (float[2, 1, 3] p) { p = Gather(x, j) },
                           else_branch = e () => (float[2, 1, 3] q) { q = Neg(start) }> }>""",
    "Scan": """last, y = Scan(x, j) <num_scan_inputs = 1,
        body = a (float[4, 3] s, int64[1] k)
        => (float[4, 3] t, float[1, 3] g) { t = Neg(s) g = Gather(s, k) }>""",
}
CONSTANTS = {
    "table": floats(1, 4),
    "column": floats(2, 1),
    "rows": floats(2, 3),
    "start": floats(2, 1, 3),
    "zero": np.int64([0]),
    "two": np.int64([2]),
    "turns": np.int64(2),
}


def workload_of(name, graph):
    options = cuda.OPTIONS if name == "cuda" else {}
    backend = discovered(BackendChoice(name, name, options).create())
    assert backend.support(graph) == {}
    return compile_on(backend, graph)


def check(name, path, feeds, right, wrong, text="An index"):
    """`feeds` gives the inputs for a first index. A refused request must not spoil the next."""
    workload = workload_of(name, read_model(path))
    for index in wrong:
        with pytest.raises(InputError, match=text if name in CHECKING else None):
            workload.run(feeds(index))
    for index in right:
        assert_close(dict(workload.run(feeds(index))), own_engine(path, feeds(index)))


@pytest.mark.parametrize(
    ("source", "rows"), [("Identity(i)", 4), ("Neg(negated)", "n")], ids=["given", "computed"]
)
@pytest.mark.parametrize("case", ONNX_LAYERS | ONNX_BODIES)
@pytest.mark.parametrize("name", [*CHECKING, "onnxruntime", "reference"])
def test_onnx(tmp_path, name, case, source, rows):
    text = f"""(float[{rows}, 3] x, int64[2, 1] i, bool yes) => (float[] y) {{
        negated = Neg(i) j = {source} {(ONNX_LAYERS | ONNX_BODIES)[case]}
    }}"""
    path = onnx_file(tmp_path, text, **CONSTANTS)
    feeds = lambda index: {"x": DATA, "i": np.int64([[index], [1]]), "yes": np.array(True)}  # noqa: E731
    check(name, path, feeds, right=[3, -4], wrong=[4, -5, 2**30])


def test_indices_of_a_type_that_the_file_does_not_give(tmp_path):
    text = """(int32[1] i, bool yes) => (float[1, 3] y) {
        y = If(yes) <then_branch = a () => (float[1, 3] p) { j = Abs(i) p = Gather(x, j) },
                     else_branch = b () => (float[1, 3] q) { q = Gather(x, i) }>
    }"""
    path = onnx_file(tmp_path, text, x=DATA)
    check("cuda", path, lambda index: {"i": np.int32([index]), "yes": np.array(True)}, right=[-3], wrong=[-4])


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize("name", CHECKING)
def test_an_index_beyond_32_bits_and_an_old_opset(tmp_path, name, opset):
    path = onnx_file(tmp_path, "(int64[n] i) => (float[n, 3] y) { y = Gather(x, i) }", opset, x=DATA)
    check(name, path, lambda index: {"i": np.int64(index)}, right=[[3], []], wrong=[[4], [2**32 + 1]])


@pytest.mark.parametrize("layer", ["Gather(x, i)", "GatherND(x, i)", "ScatterND(x, i, rows)"])
@pytest.mark.parametrize("name", CHECKING)
def test_constant_indices_into_data_that_is_too_short(tmp_path, name, layer):
    text = f"(float[n, 3] x) => (float[] y) {{ y = {layer} }}"
    path = onnx_file(tmp_path, text, i=np.int64([[0], [3]]), rows=floats(2, 3))
    check(name, path, lambda rows: {"x": DATA[:rows]}, right=[4], wrong=[3, 0], text=None)


def test_coordinates_whose_number_is_free(tmp_path):
    path = onnx_file(tmp_path, "(int64[1, k] i) => (float[] y) { y = GatherND(x, i) }", x=DATA)
    check("cuda", path, lambda index: {"i": np.int64([index])}, right=[[3], [3, 2]], wrong=[[4], [3, 3]])


def integers(name, *shape):
    return TensorInfo(name, np.dtype("int32"), shape)


def in_a_while(inner, tensors):
    """Runs `inner` once, and adds `start` to its result."""
    tensors = tensors | {
        "start": tensors["y"],
        "g": tensors["y"],
        **{name: integers(name) for name in ("n", "m", "last")},
    }
    tensors |= {
        "goes": TensorInfo("goes", np.dtype(bool), ()),
        "x2": (4, 3),
        "j2": replace(tensors["j"], name="j2"),
    }
    one = {"one": np.array(1, np.int32)}
    goes_on = tflite_graph("n x j start", "goes", [tflite_layer("LESS", "n one", "goes")], tensors, **one)
    layers = [tflite_layer("ADD", "n one", "m", "AddOptions"), replace(inner, outputs=("g",))]
    layers.append(tflite_layer("ADD", "g start", "y", "AddOptions"))
    body = tflite_graph("n x j start", "m x j y", layers, tensors, **one)
    bodies = {
        "cond_subgraph_index": goes_on.with_layers(goes_on.layers),
        "body_subgraph_index": body.with_layers(layers),
    }
    return tflite_layer("WHILE", "n x j start", "last x2 j2 y", "WhileOptions", **bodies), tensors


@pytest.mark.parametrize("place", ["alone", "in a body"])
@pytest.mark.parametrize("op", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("name", [*CHECKING, "onnxruntime", "litert", "reference"])
def test_tflite(tmp_path, name, op, place):
    shape = (2, 1) if op == "GATHER_ND" else (2,)
    tensors = {"x": (4, 3), "y": (2, 3), "i": integers("i", *shape), "j": integers("j", *shape)}
    operands = "j x" if op == "EMBEDDING_LOOKUP" else "x j"
    layer = tflite_layer(op, operands, "y", "GatherOptions" if op == "GATHER" else None)
    if place == "in a body":
        layer, tensors = in_a_while(layer, tensors)
    layers = [tflite_layer("NEG", "i", "j"), layer]
    graph = tflite_graph("x i", "y", layers, tensors, n=np.array(0, np.int32), start=floats(2, 3))
    feeds = lambda index: {"x": DATA, "i": -np.int32([index, 1]).reshape(shape)}  # noqa: E731
    check(name, tflite_file(tmp_path, graph.with_layers(layers)), feeds, right=[3, 0], wrong=[4, -1, 2**30])


@pytest.mark.parametrize("name", CHECKING)
def test_a_refused_step_leaves_its_sequence_as_it_was(name):
    layers = [
        tflite_layer("GATHER", "x i", "g", "GatherOptions"),
        tflite_layer("ADD", "g sum", "y", "AddOptions"),
    ]
    graph = tflite_graph(
        "i", "y", layers, {"i": integers("i", 1), **dict.fromkeys(["g", "sum", "y"], (1, 3))}, x=DATA
    )
    graph = replace(graph, state=(State("sum", "y", Weight.of(np.zeros((1, 3), np.float32))),))
    workload, state = workload_of(name, graph), {}
    workload.run({"i": np.int32([1])}, state=state)
    with pytest.raises(InputError, match="layer 'g'"):
        workload.run({"i": np.int32([4])}, state=state)
    assert_close(dict(workload.run({"i": np.int32([2])}, state=state)), [DATA[[1]] + DATA[[2]]])


OTHERS = {
    "RoiAlign": (
        "y = RoiAlign(image, boxes, i)",
        {"image": floats(2, 1, 3, 3), "boxes": np.float32([[0, 0, 2, 2]])},
    ),
    "RotaryEmbedding": (
        "j = Unsqueeze(i, zero) y = RotaryEmbedding(x, cos, sin, j)",
        {"x": floats(1, 1, 1, 4), "cos": floats(2, 2), "sin": floats(2, 2), "zero": np.int64([0])},
    ),
    "ReverseSequence": ("y = ReverseSequence(x, i)", {"x": floats(2, 1)}),
    "NegativeLogLikelihoodLoss": ("y = NegativeLogLikelihoodLoss(x, i)", {"x": floats(1, 2)}),
    "SoftmaxCrossEntropyLoss": ("y = SoftmaxCrossEntropyLoss(x, i)", {"x": floats(1, 2)}),
    "MaxUnpool": (
        "j = Reshape(i, s) y = MaxUnpool<kernel_shape = [2]>(x, j)",
        {"x": floats(1, 1, 1), "s": np.int64([1, 1, 1])},
    ),
    "TensorScatter": ("y = TensorScatter(cache, x, i)", {"cache": floats(1, 2, 3), "x": floats(1, 1, 3)}),
}


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.parametrize("name", [*CHECKING, "onnxruntime", "reference"])
def test_other_operators_with_indices_check_them_or_go_to_a_backend_that_does(tmp_path, name, case):
    layers, constants = OTHERS[case]
    path = onnx_file(
        tmp_path, f"(int64[1] i) => (float[] y) {{ {layers} }}", 21 if case == "RoiAlign" else 24, **constants
    )
    options = {f"cuda.{key}": value for key, value in cuda.OPTIONS.items() if name == "cuda"}
    with dinfer.load(
        path, backends=list({name: 0, "onnxruntime": 0}), options=options, keep_slivers=True
    ) as model:
        with pytest.raises(InputError):
            model.run({"i": [3]})
        assert_close(model.run({"i": [1]}), own_engine(path, {"i": np.int64([1])}))
