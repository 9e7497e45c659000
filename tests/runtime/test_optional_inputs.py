"""Inputs of ONNX's optional type, left out and given. onnxruntime says what is right."""

import numpy as np
import onnxruntime
import pytest

import dinfer
from dinfer.cli.flags.tensors import input_sets
from tests.support.command import command
from tests.support.models import onnx_file

ADD_IF_GIVEN = """(float[2] x, optional(float[2]) extra) => (float[2] y, bool has) {
    a = Neg(x)
    given = OptionalHasElement(extra)
    y = If(given) <
        then_branch = yes () => (float[2] sum) { e = OptionalGetElement(extra) sum = Add(a, e) },
        else_branch = no () => (float[2] same) { same = Identity(a) }>
    again = Identity(extra)
    has = OptionalHasElement(again)
}"""
X, EXTRA = np.float32([1, 2]), np.float32([10, 20])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stages": 3},
        {"backends": ["reference"]},
        {"backends": ["reference"], "stages": 3, "optimize": False},
        {"backends": ["mock", "onnxruntime"], "keep_slivers": True},
        {"stages": 2, "goal": "throughput", "tune_seconds": 0.3},
        {"stages": 2, "goal": "throughput", "tune_seconds": 0.3, "samples": [{"x": X}]},
    ],
)
def test_it_is_left_out_or_given(tmp_path, settings):
    path = onnx_file(tmp_path, ADD_IF_GIVEN)
    engine = onnxruntime.InferenceSession(path)
    with dinfer.load(path, **settings) as model:
        for inputs in ({"x": X}, {"x": X, "extra": EXTRA}, {"x": X, "extra": None}):
            y, has = engine.run(None, inputs)
            np.testing.assert_equal(model.run(inputs), {"y": y, "has": has})


def test_it_is_described_and_checked_as_the_tensor_that_it_holds(tmp_path):
    with dinfer.load(onnx_file(tmp_path, ADD_IF_GIVEN)) as model:
        described = [(info.name, info.dtype, info.shape, info.optional) for info in model.inputs]
        assert described == [("x", np.float32, (2,), False), ("extra", np.float32, (2,), True)]
        assert model.run({"x": X, "extra": [1, 1]})["y"].tolist() == [0, -1]
        for inputs, message in (
            ({"extra": EXTRA}, "lacks the input 'x'"),
            ({"x": X, "extra": EXTRA[:1]}, r"'extra' has the shape \[1\]"),
            ({"x": X, "extra": np.int32([1, 2])}, "'extra' is int32"),
        ):
            with pytest.raises(dinfer.Error, match=message):
                model.run(inputs)


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_strings_sequences_and_optional_outputs(tmp_path, backend):
    text = """(optional(string[1]) word, optional(seq(float[2])) rows)
        => (optional(string[1]) same, bool has) { same = Identity(word) has = OptionalHasElement(rows) }"""
    with dinfer.load(onnx_file(tmp_path, text), backends=[backend]) as model:
        assert model.run({}) == {"same": None, "has": False}
        results = model.run({"word": ["é"], "rows": [X]})
        assert (results["same"].tolist(), results["has"]) == (["é".encode()], True)


@pytest.mark.parametrize(("flags", "y"), [("", [0, 0]), ("-d x.npy", -X), ("-d x.npy,e.npy", EXTRA - X)])
def test_dinfer_run(tmp_path, monkeypatch, flags, y):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("e.npy", EXTRA)
    result = command(f"run {onnx_file(tmp_path, ADD_IF_GIVEN)} {flags} -B reference -o y -w y.npy")
    assert result.status == 0, result.err
    np.testing.assert_array_equal(np.load("y.npy"), y)


def test_which_files_give_it(tmp_path, monkeypatch):
    with dinfer.load(onnx_file(tmp_path, ADD_IF_GIVEN)) as model:
        inputs = model.inputs
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", X)
    np.savez("both.npz", x=X, extra=EXTRA)

    def names(**flags):
        return [list(each) for each in input_sets(inputs, **flags)]

    assert names() == names(data=["a.npy"]) == names(data=["a.npy"], shapes=["2"]) == [["x"]]
    assert names(data=["a.npy,a.npy"]) == names(data=["both.npz"]) == [["x", "extra"]]
    assert names(data=["a.npy,a.npy"], names=["x"]) == [["x"], ["x"]]
