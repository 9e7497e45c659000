"""config.pbtxt's `reshape`. onnxruntime runs the graph that comes of it, and NumPy says what is right."""

import numpy as np
import onnxruntime
import pytest

import dinfer
from dinfer.dialects import get_dialect
from dinfer.repository import Folder
from tests.support.models import floats, onnx_model
from tests.support.repositories import put


def read(folder, text, config):
    put(folder, {"m/1/model.onnx": onnx_model(text).SerializeToString(), "m/config.pbtxt": config})
    repository = Folder(folder)
    repository.scan()
    (graph,) = repository.read(repository.entry("m").versions[0]).values()
    return graph


@pytest.mark.parametrize(
    ("own", "most", "dims", "shape", "seen", "given"),
    [
        ("1, 3, 4", 0, [3, 4], [1, 3, 4], (3, 4), (3, 4)),
        ("n", 8, [1], [], ("n", 1), (5, 1)),
        ("n, 2, m", 8, [-1, 1, 2], [2, -1], ("n", None, 1, 2), (3, 7, 1, 2)),
    ],
)
def test_inputs_and_outputs_are_seen_in_the_other_shape(tmp_path, own, most, dims, shape, seen, given):
    text = f"(float[{own}] x) => (float[{own}] y, float[{own}] z) {{ y = Neg(x) z = Add(y, x) }}"
    both = f"dims: {dims} reshape {{ shape: {shape} }}"
    config = f'max_batch_size: {most} input {{ name: "x" {both} }} output {{ name: "y" {both} }}'
    graph = read(tmp_path, text, config)
    assert graph.tensors["x"].shape == graph.tensors["y"].shape == seen
    get_dialect("onnx").write(graph, tmp_path / "written")
    x = floats(*given)
    y, z = onnxruntime.InferenceSession(tmp_path / "written").run(["y", "z"], {"x": x})
    np.testing.assert_array_equal(y, -x, strict=True)
    assert z.shape == x.reshape([len(x)] * bool(most) + shape).shape


@pytest.mark.parametrize(
    ("dims", "shape", "message"),
    [
        ([5], [1, 4], "differ in size"),
        ([4], [2, 2], r"gives \[2, 2\] where the model has \[1, 4\]"),
        ([-1, 1, -1], [-1, -1], "several free dimensions"),
    ],
)
def test_one_that_cannot_be_followed_is_explained(tmp_path, dims, shape, message):
    config = f'input {{ name: "x" dims: {dims} reshape {{ shape: {shape} }} }}'
    with pytest.raises(dinfer.Error, match=message):
        read(tmp_path, "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }", config)
