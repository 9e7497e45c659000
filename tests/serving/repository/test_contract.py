"""A model against its config.pbtxt. What onnxruntime reports of a model is what Triton goes by."""

import numpy as np
import pytest

import dinfer
from dinfer.serving.repository import Folder
from dinfer.serving.repository.contract import bind, typical_shapes, without_unlisted_outputs
from tests.support.models import onnx_model
from tests.support.repositories import put
from tests.support.triton import listed

ROWS = "(float[n, m] x) => (float[n, m] y) { y = Neg(x) }"
FIXED = "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"
SCALED = "(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"
SCALAR = "(float x) => (float y) { y = Neg(x) }"
VECTOR = "(float[n] x) => (float[n] y) { y = Neg(x) }"
X, Y = listed("input", "x", [2]), listed("output", "y", [2])


def bound(folder, model, config, flag=None, **constants):
    content = onnx_model(model, **constants).SerializeToString() if isinstance(model, str) else model
    put(folder, {"m/1/model.onnx": content, "m/config.pbtxt": config})
    repository = Folder(folder)
    repository.scan()
    entry = repository.entry("m")
    (graph,) = repository.read(entry.versions[0]).values()
    return bind(graph, entry.configuration.listing, flag)


def both(x, y, more=""):
    return listed("input", "x", x, more) + listed("output", "y", y, more)


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (FIXED, listed("input", "pixels", [1, 4]), "no input 'pixels'; its inputs are 'x'"),
        (FIXED, listed("output", "z", [1, 4]), "no output 'z'"),
        (FIXED, listed("output", "x", [1, 4]), "no output 'x'"),
        (FIXED, listed("input", "x", [1, 4], kind="FP16"), "'x' is FP32 in the model, but is listed as FP16"),
        (FIXED, listed("output", "y", [1, 4], kind="STRING"), "'y' is FP32 in the model"),
        (FIXED, both([4], [1, 4]), r"'x' is \[1, 4\] in the model, .* make it \[4\]"),
        (FIXED, both([1, 5], [1, 4]), "input 'x'"),
        (FIXED, both([1, -1], [1, 4]), "input 'x'"),
        (FIXED, both([1, 4], [4]), "output 'y'"),
        (FIXED, both([1, 4], [1, 5]), "output 'y'"),
        (FIXED, both([1, 4], [1, -1]), "output 'y'"),
        (ROWS, both([-1, -1], [-1, 3]), "output 'y'"),
        (ROWS, both([-1, 3], [-1, 5]), "output 'y'"),
        (ROWS, "max_batch_size: 8" + both([-1, -1], [-1]), r"input 'x' .* make it \[-1, -1, -1\]"),
        (FIXED, "max_batch_size: 1", "'x' is .* no free first dimension"),
        (FIXED, "max_batch_size: 8" + both([4], [4]), "'x' is .* no free first dimension"),
        (SCALAR, "max_batch_size: 8" + both([1], [1]), "no free first dimension"),
        (SCALAR, both([2], [1]), "input 'x'"),
        (VECTOR, "max_batch_size: 8" + both([1], [1]), "input 'x'"),
        (SCALED, X + Y, "input 'w' is not listed"),
        (SCALED, X + X + Y, "'x' is listed twice"),
        (SCALED, X + listed("input", "w", [2], "optional: true"), "'w' is listed as optional"),
        (FIXED, listed("input", "x", [5], "reshape { shape: [1, 4] }"), "'x' and its reshape differ in size"),
        (FIXED, listed("input", "x", [4], "reshape { shape: [2, 2] }"), r"make it \[2, 2\]"),
        (
            "(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }",
            X + Y,
            "'y' is not a tensor in the model",
        ),
    ],
)
def test_a_contradiction_names_the_tensor(tmp_path, model, config, message):
    with pytest.raises(dinfer.Error, match=f"contradicts its config.pbtxt: .*{message}"):
        bound(tmp_path, model, config)


@pytest.mark.parametrize(
    ("model", "config", "max_batch", "x", "y"),
    [
        (ROWS, "", 4, (None, None), (None, None)),
        (ROWS, "max_batch_size: 0", 4, (None, None), (None, None)),
        (ROWS, listed("input", "x", [3]), 4, (None, 3), (None, None)),
        (ROWS, listed("input", "x", [-1, 3]), 0, (None, 3), (None, None)),
        (ROWS, both([2, 3], [-1, -1]), 0, (2, 3), (None, None)),
        (ROWS, "max_batch_size: 2" + both([3], [3]), 2, (None, 3), (None, 3)),
        (VECTOR, "", 4, (None, 1), (None, 1)),
        (VECTOR, both([-1], [-1]), 0, (None,), (None,)),
        (FIXED, "dynamic_batching {}", 0, (1, 4), (1, 4)),
        (FIXED, "output { name: 'y' }", 0, (1, 4), (1, 4)),
        (SCALAR, "", 0, (1,), (1,)),
        (SCALAR, both([1], [1, 1]), 0, (1,), (1, 1)),
        ("(float[] x) => (float[] y) { y = Neg(x) }", both([3], [3]), 0, (3,), (3,)),
        # Exporters often leave the example's batch size in an output, and Triton then sees that.
        ("(float[n, 4] x) => (float[1, 4] y) { y = Neg(x) }", both([-1, 4], [1, 4]), 0, (None, 4), (1, 4)),
    ],
)
def test_what_clients_see(tmp_path, model, config, max_batch, x, y):
    found = bound(tmp_path, model, config)
    specs = found.contract.inputs["x"], found.contract.outputs["y"]
    shapes = [tuple(dim if isinstance(dim, int) else None for dim in spec.info.shape) for spec in specs]
    assert (found.max_batch, *shapes) == (max_batch, x, y)


def test_the_server_s_maximum_batch_is_only_a_default(tmp_path):
    configs = "", "max_batch_size: 2", both([-1, -1], [-1, -1])
    assert [bound(tmp_path, ROWS, config, flag=16).max_batch for config in configs] == [16, 2, 0]


@pytest.mark.parametrize(
    ("own", "most", "dims", "shape", "given", "inner"),
    [
        ("1, 3, 4", 0, [3, 4], [1, 3, 4], (3, 4), (1, 3, 4)),
        ("n", 8, [1], [], (5, 1), (5,)),
        ("n, 2, m", 8, [-1, 1, 2], [2, -1], (3, 7, 1, 2), (3, 2, 7)),
        ("n, m", 0, [-1, 1, -1], [-1, -1], (0, 1, 3), (0, 3)),
    ],
)
def test_a_reshape_applies_to_the_typical_shapes(tmp_path, own, most, dims, shape, given, inner):
    config = f"max_batch_size: {most}" + both(dims, dims, f"reshape {{ shape: {shape} }}")
    graph, contract, _, _ = bound(tmp_path, f"(float[{own}] x) => (float[{own}] y) {{ y = Neg(x) }}", config)
    assert typical_shapes(graph, contract, {"x": given}) == {"x": inner}


def test_an_initializer_is_a_constant_unless_it_is_listed_as_optional(tmp_path):
    ones, w = np.float32([1, 1]), listed("input", "w", [2], "optional: true")
    assert bound(tmp_path, SCALED, X + Y, w=ones).graph.inputs == ("x",)
    graph = bound(tmp_path, SCALED, X + w + Y, w=ones).graph
    assert (graph.inputs, list(graph.constants), graph.defaults["w"].tolist()) == (("x", "w"), [], [1, 1])
    with pytest.raises(dinfer.Error, match="'w' has a default value in the model, so it needs `optional"):
        bound(tmp_path, SCALED, X + listed("input", "w", [2]) + Y, w=ones)
    with pytest.raises(dinfer.Error, match="no input 'w'"):
        bound(tmp_path, SCALED.replace(", float[2] w", ""), X + w + Y, w=ones)
    with pytest.raises(dinfer.Error, match="'w' is optional, which needs a max_batch_size of 0"):
        bound(tmp_path, SCALED.replace("[2]", "[n, 2]"), "max_batch_size: 2" + X + w + Y, w=ones[None])


def test_unlisted_outputs_stay_only_for_the_sake_of_a_saved_plan(tmp_path):
    text = """(float[2] x) => (float[2] z, float[2] y, seq(float[2]) s) {
        y = Neg(x) z = Abs(x) s = SequenceConstruct(x) }"""
    graph, contract, _, _ = bound(tmp_path, text, X + Y)
    kept = [without_unlisted_outputs(graph, contract, keep).outputs for keep in (False, True)]
    assert kept == [("y",), ("z", "y")]
