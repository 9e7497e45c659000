"""Nothing that happens to a model's files after it was read reaches its answers."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import dinfer
from dinfer.compiler.planner.saved import model_sha256
from dinfer.errors import UnavailableError
from dinfer.ir.dialects import copies
from dinfer.ir.dialects.files import read_model, read_signatures
from dinfer.loading import pick_graph
from dinfer.runtime.load_settings import LoadSettings
from dinfer.tools.run.stock_litert import run_stock
from tests.support.models import floats, onnx_model, tflite_file, tflite_graph, tflite_layer
from tests.support.processes import run
from tests.support.repositories import WIDTH, put, rows, scaler, scaler_with_external_data


def tripler(folder, kind):
    if kind == "tflite":
        layer, shapes = tflite_layer("MUL", "x w", "y", "MulOptions"), dict.fromkeys("xy", (1, WIDTH))
        return tflite_file(folder, tflite_graph("x", "y", [layer], shapes, w=np.full(WIDTH, 3, np.float32)))
    if kind == "external":
        scaler_with_external_data(folder / "model.onnx", 3, "weights")
        return folder / "model.onnx"
    return put(folder, {"model.onnx": scaler(3)}) / "model.onnx"


def zero(folder):
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("kind", ["onnx", "external", "tflite"])
def test_a_loaded_model_outlives_its_files(tmp_path, kind, backend):
    with dinfer.load(tripler(tmp_path, kind), backends=backend) as model:
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()  # so none can end this process
        for damage in (zero, lambda folder: [os.truncate(path, 0) for path in folder.iterdir()]):
            damage(tmp_path)
            with model.profile(layers=True):  # it compiles the model again
                np.testing.assert_array_equal(model.run(rows())["y"], rows(value=3)["x"])


def test_litert_itself_is_given_the_file_as_it_was_read(tmp_path):
    graph = read_model(tripler(tmp_path, "tflite"))
    zero(tmp_path)
    np.testing.assert_array_equal(run_stock(graph, rows())["y"], rows(value=3)["x"])


def test_a_saved_plan_is_matched_with_the_file_as_it_was_read(tmp_path):
    path, plan = tripler(tmp_path, "onnx"), tmp_path / "plan.json"
    assert run("plan", path, "--out", plan).returncode == 0
    assert json.loads(plan.read_text())["model_sha256"] == hashlib.sha256(scaler(3)).hexdigest()
    path.write_bytes(scaler(4))
    graphs = read_signatures(path)
    path.write_bytes(scaler(3))
    with pytest.raises(dinfer.Error, match="a plan for another model"):
        pick_graph(path, graphs, None, LoadSettings(), plan)


@pytest.mark.parametrize(
    ("copied", "changed"), [("model.onnx", "model.onnx"), ("weights", "weights"), ("weights", "model.onnx")]
)
def test_a_file_that_changes_during_the_load_is_an_error(tmp_path, monkeypatch, copied, changed):
    path, copy = tripler(tmp_path, "external"), shutil.copyfileobj
    os.utime(tmp_path / changed, (0, 0))

    def interrupted(source, target, length):
        target.write(source.read(10))
        if source.name.endswith(copied):
            (tmp_path / changed).write_bytes((tmp_path / changed).read_bytes())
        copy(source, target, length)

    monkeypatch.setattr(shutil, "copyfileobj", interrupted)
    with pytest.raises(UnavailableError, match=f"{changed} changed while it was read"):
        dinfer.load(path)


def test_a_file_for_each_tensor_takes_few_descriptors(tmp_path):
    weights = {f"w{n}": floats(1 + n % 3, 1100, seed=n) for n in range(200)}
    text = f"(float[1, 1100] x) => (float[] y) {{ y = Concat<axis = 0>(x, {', '.join(weights)}) }}"
    path, x = tmp_path / "model.onnx", floats(1, 1100)
    onnx.save(
        onnx_model(text, 21, **weights), path, save_as_external_data=True, all_tensors_to_one_file=False
    )
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in tmp_path.iterdir()}
    in_a_row = "".join([hashes.pop(path.name), *sorted(hashes.values())])
    before = len(os.listdir("/proc/self/fd"))
    graph = read_model(path)
    assert len(os.listdir("/proc/self/fd")) < before + 20
    assert model_sha256([graph]) == hashlib.sha256(in_a_row.encode()).hexdigest()
    with dinfer.load(path) as model:
        np.testing.assert_array_equal(model.run({"x": x})["y"], np.concatenate([x, *weights.values()]))


def test_a_full_temporary_folder_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "scratch_file", lambda _: Path("/dev/full").open("wb"))  # noqa: SIM115
    with pytest.raises(UnavailableError, match=rf"model\.onnx.*{os.strerror(errno.ENOSPC)}\. TMPDIR"):
        dinfer.load(tripler(tmp_path, "onnx"))
