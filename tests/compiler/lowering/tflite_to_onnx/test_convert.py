"""`dinfer convert`, judged by ONNX's checker and by onnxruntime on the file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from dinfer.cli.main import app
from dinfer.compiler.lowering import CannotLower
from dinfer.errors import UsageError
from tests.compiler.passes.cases import SAME, conv, inputs_for, ops, tflite_case
from tests.support import corpus
from tests.support.engines import assert_close, invoke, litert_interpreter, onnxruntime_session, own_engine
from tests.support.models import floats


def convert(source, out, *flags):
    app(["convert", source, "--out", str(out), *flags], standalone_mode=False)


@pytest.fixture
def model(tmp_path):
    layers = [conv("a = CONV_2D image w bias", SAME), *ops("z = TANH a; y = ADD a z")]
    return tflite_case(
        tmp_path, {"image": (None, 5, 6, 3)}, layers, "z y", w=floats(2, 3, 3, 3), bias=floats(2)
    )


def test_the_command_writes_a_valid_model_with_the_same_names(model, tmp_path):
    out = tmp_path / "out.onnx"
    command = [sys.executable, "-m", "dinfer", "convert", model, "--out", out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert done.stdout.startswith(f"Wrote {out}: ")
    onnx.checker.check_model(out, full_check=True)
    session = onnxruntime_session(out)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("image", [None, 5, 6, 3])]
    assert [x.name for x in session.get_outputs()] == ["z", "y"]
    for batch in (1, 3):
        assert_close(session.run(None, inputs_for(model, batch)), own_engine(model, inputs_for(model, batch)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.tflite", "out.onnx"]


def test_a_shape_fixes_a_free_dimension(model, tmp_path):
    convert(str(model), out := tmp_path / "out.onnx", "--shape", "image=4,5,6,3")
    assert [x.shape for x in onnxruntime_session(out).get_outputs()] == [[4, 5, 6, 2]] * 2


def test_every_refusal_is_listed_and_nothing_is_written(tmp_path):
    model = tflite_case(tmp_path, {"x": (3,)}, ops("a = ATAN2 x x; b = SIN a; y = ATAN2 b x"))
    (out := tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(CannotLower, match="2 of the 3 layers") as raised:
        convert(str(model), out)
    assert list(raised.value.reasons) == ["a", "y"]
    assert out.read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("out", "problem"),
    [("out.pb", "end it in .onnx or .tosa"), ("no/out.onnx", "no folder"), ("same.onnx", "the model itself")],
)
def test_a_bad_destination(model, tmp_path, out, problem):
    (tmp_path / "same.onnx").symlink_to(model)
    with pytest.raises(UsageError, match=problem):
        convert(str(model), tmp_path / out)


@pytest.mark.parametrize("name", ["tflm_mnist_lstm_f32.tflite", "microwakeword_okay_nabu_int8.tflite"])
def test_state_becomes_outputs_and_optional_inputs(tmp_path, name, capsys):
    convert(str(corpus.path(name)), out := tmp_path / "out.onnx")
    onnx.checker.check_model(out, full_check=True)
    session, interpreter = onnxruntime_session(out), litert_interpreter(corpus.path(name), True)
    names, (source,) = (
        [x.name for x in session.get_overridable_initializers()],
        interpreter.get_input_details(),
    )
    assert capsys.readouterr().out.count("State: ") == len(names) > 0
    state = {}
    for seed in range(4):
        data = np.asarray(floats(*source["shape"], seed=seed) * 30, source["dtype"])
        result, *following = session.run(None, {source["name"]: data, **state})
        state = dict(zip(names, following, strict=True))
        assert_close([result], invoke(interpreter, [data]))
