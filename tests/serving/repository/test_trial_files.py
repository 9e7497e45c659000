"""Reading a model's `model_warmup` and `checks`."""

import json
import os

import numpy as np
import pytest

from dinfer.errors import ForbiddenError, ModelError
from dinfer.ir.graph import TensorInfo
from dinfer.serving.gateway.trials.made_up import guesses
from dinfer.serving.repository import Folder
from dinfer.serving.repository.trial_files import read_trials
from tests.support.repositories import npy, put

CHECK = "checks: [{inputs: x.npy, outputs: y.npy}]"


def entry(folder, files, override=""):
    repository = Folder(put(folder, files))
    return repository.scan()["m"], repository.entry("m", override)


def trials(folder, files):
    _, found = entry(folder, {"m/1/model.onnx": b"x"} | {f"m/{name}": each for name, each in files.items()})
    return read_trials(found.configuration, found.versions[0])


def warm_up(given):
    return {"config.pbtxt": f'model_warmup {{ batch_size: 2 inputs {{ key: "x" value {{ {given} }} }} }}'}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("data_type: TYPE_INT8 dims: [1, 2] zero_data: true", np.int8([[0, 0]])),
        ("data_type: TYPE_STRING dims: 2 random_data: true", np.array([b"", b""], object)),
        ('data_type: TYPE_UINT16 dims: 2 input_data_file: "set/raw"', np.uint16([1, 2])),
    ],
)
def test_the_values_of_a_warm_up(tmp_path, given, expected):
    (sample,) = trials(tmp_path, warm_up(given) | {"warmup/set/raw": b"\1\0\2\0\3\0"}).samples
    np.testing.assert_array_equal(sample.inputs["x"], expected, strict=True)
    assert (sample.batch_size, sample.runs) == (2, 1)


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (warm_up("dims: 1 zero_data: true"), "must give 'x' a data_type"),
        (warm_up("data_type: TYPE_FP32 dims: -1 zero_data: true"), "dims with no -1"),
        (warm_up("data_type: TYPE_FP32 dims: 1"), "zero_data, random_data or an input_data_file"),
        (warm_up("data_type: TYPE_FP32 dims: [99999, 99999] random_data: true"), "limit of 1 GiB"),
        (warm_up('data_type: TYPE_FP32 dims: 1 input_data_file: "absent"'), "is missing"),
        (warm_up('input_data_file: "../../other"'), "outside the model's folder"),
        (warm_up('input_data_file: "/etc/hosts"'), "outside the model's folder"),
        (warm_up('input_data_file: "a/b/c"'), "too deep"),
        *(
            ({"dinfer.yaml": CHECK.replace("x.npy", name)}, "beside it or one folder down")
            for name in ("../x.npy", "/etc/hosts", ".env", "a/b/x.npy", "''")
        ),
        ({"dinfer.yaml": "checks: {inputs: x.npy, outputs: y.npy}"}, "must be a list of"),
        ({"dinfer.yaml": "checks: [{inputs: x.npy}]"}, "must be a list of"),
        ({"dinfer.yaml": CHECK.replace("}", ", tolerence: 1}")}, "must be a list of"),
        ({"dinfer.yaml": CHECK.replace("}", ", tolerance: -1}")}, "finite number of 0 or more, not -1"),
        ({"dinfer.yaml": CHECK, "x.npy": "secret"}, r"^The check file x.npy cannot be read; [^']*$"),
    ],
)
def test_what_is_refused(tmp_path, files, problem):
    with pytest.raises(ModelError, match=problem):
        trials(tmp_path, files)


def test_a_check_file_that_is_a_pipe_is_not_waited_for(tmp_path):
    (tmp_path / "m").mkdir()
    os.mkfifo(tmp_path / "m/x.npy")
    with pytest.raises(ModelError, match="not a regular file"):
        trials(tmp_path, {"dinfer.yaml": CHECK})


def test_a_check_has_its_own_tolerance_or_else_the_model_s(tmp_path):
    own = "tolerance: 0.5\n" + CHECK.replace("]", ", {inputs: x.npy, outputs: y.npy, tolerance: 1e-2}]")
    found = trials(tmp_path, {"dinfer.yaml": own, "x.npy": npy(1), "y.npy": npy(1)})
    assert [check.tolerance for check in found.checks] == [0.5, 0.01]


@pytest.mark.parametrize(
    ("files", "changed"),
    [
        ({"m.onnx": b"x", "m.dinfer.yaml": CHECK}, "y.npy"),
        ({"m/1/model.onnx": b"x", "m/dinfer.yaml": CHECK}, "m/y.npy"),
        (
            {"m/1/model.onnx": b"x", "m/config.pbtxt": warm_up('input_data_file: "x"')["config.pbtxt"]},
            "m/warmup/x",
        ),
    ],
)
def test_a_change_to_their_files_is_a_change_of_the_model(tmp_path, files, changed):
    states = [entry(tmp_path, each) for each in (files, {changed: b"1"}, {changed: b"22"})]
    assert len({stamp for stamp, _ in states}) == len({each.configuration.stamp for _, each in states}) == 3


def test_a_client_s_config_cannot_name_a_warm_up_file_of_its_own(tmp_path):
    def naming(file):
        return json.dumps({"model_warmup": [{"inputs": {"x": {"input_data_file": file}}}]})

    files = {"m/1/model.onnx": b"x", "m/config.pbtxt": warm_up('input_data_file: "own"')["config.pbtxt"]}
    assert entry(tmp_path, files, naming("own"))[1].configuration.stated.model_warmup
    with pytest.raises(ForbiddenError, match="'other'"):
        entry(tmp_path, files, naming("other"))


def test_made_up_inputs_are_of_no_size_that_would_exhaust_a_gateway_s_memory(monkeypatch):
    monkeypatch.setattr("dinfer.serving.gateway.trials.made_up.random_values", lambda _, shape: shape)
    volume = TensorInfo("x", np.dtype(np.float32), (None,) * 5)
    assert [each["x"] for each in guesses([volume], {})] == [(1, 16, 16, 16, 16), (1, 1, 1, 1, 1)]
