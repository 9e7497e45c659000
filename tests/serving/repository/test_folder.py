"""Which models and versions a folder has."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import dinfer
from dinfer import timers
from dinfer.errors import UnavailableError
from dinfer.ir.graph import TensorInfo
from dinfer.serving.repository import Folder, SingleModel
from tests.support.models import tflite_file, tflite_graph, tflite_layer
from tests.support.repositories import WIDTH, put, scaler, scaler_with_external_data

MODEL = scaler(1)


def entry_of(path, name="m"):
    folder = Folder(path)
    folder.scan()
    return folder.entry(name)


def sources(path, name="m"):
    return {v.number: str(v.source.relative_to(path)) for v in entry_of(path, name).versions}


def weight_of(graphs):
    (weight,) = next(iter(graphs.values())).weights()
    return np.frombuffer(weight.view(), np.float32)


def test_every_layout_is_found_and_nothing_else(tmp_path):
    layouts = {
        "triton": "triton/1/model.onnx",
        "lite": "lite/1/model.tflite",
        "nested": "nested/1/model.onnx/model.onnx",
        "other_name": "other_name/1/resnet.onnx",
        "flat": "flat/anything.onnx",
        "loose.v2": "loose.v2.ONNX",
    }
    clutter = ["README.md", ".hidden.onnx", ".git/1/model.onnx", "notes/a.txt", "x.onnx.part"]
    put(tmp_path, dict.fromkeys([*layouts.values(), *clutter], MODEL))
    assert set(Folder(tmp_path).scan()) == set(layouts)
    assert {name: sources(tmp_path, name)["1"] for name in layouts} == layouts


def test_versions_are_numbers_and_the_newest_is_first(tmp_path):
    put(tmp_path, {f"m/{name}/model.onnx": MODEL for name in ("0", "9", "10", "007", "v3", "-1", "٣")})
    (tmp_path / "m/11").mkdir()
    assert list(sources(tmp_path)) == ["10", "9", "0"]


def test_a_model_s_own_folder_is_served_under_the_name_that_it_was_given_by(tmp_path):
    put(tmp_path, {"release-7/1/model.onnx": MODEL, "release-7/2/model.onnx": MODEL})
    (tmp_path / "current").symlink_to("release-7")
    assert list(sources(tmp_path / "current", "current")) == ["2", "1"]


def test_a_model_that_is_named_by_a_number_hides_no_other(tmp_path):
    put(tmp_path, {"2024/model.onnx": MODEL, "m/1/model.onnx": MODEL})
    assert set(Folder(tmp_path).scan()) == {"2024", "m"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["m/v1/model.onnx"], "has no VERSION/model.onnx or model.tflite, where VERSION is a number"),
        (["m.onnx", "m.tflite"], "'m.onnx', 'm.tflite' would share one name"),
        (["m/1/model.plan"], "1 has 'model.plan'; expected model.onnx"),
        (["m/1/a.onnx", "m/1/b.onnx"], "1 has 'a.onnx', 'b.onnx'; expected"),
        (["m.onnx", "m.dinfer.yml"], "rename it to m.dinfer.yaml"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, message):
    put(tmp_path, dict.fromkeys(files, MODEL))
    with pytest.raises(dinfer.Error, match=message):
        Folder(tmp_path).read(entry_of(tmp_path).versions[0])


def test_odd_files_do_not_stop_a_scan(tmp_path):
    put(tmp_path, {"m/1/model.onnx": MODEL, "n" * 250 + ".onnx": MODEL, os.fsdecode(b"\xff.onnx"): MODEL})
    (tmp_path / "m/1/ring").symlink_to("..")
    (tmp_path / "m/1/self").symlink_to("self")
    (tmp_path / "dead.onnx").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.onnx")
    folder = Folder(tmp_path)
    found = folder.scan()
    assert set(found) == {"m", "n" * 250, "?"}
    assert folder.entry("m").versions[0].stamp <= found["m"]


@pytest.mark.parametrize("changed", ["m.onnx", "m.dinfer.yaml", "dinfer.yaml"])
def test_a_loose_model_changes_with_its_own_files_only(tmp_path, changed):
    folder = Folder(put(tmp_path, {"m.onnx": MODEL, "other.onnx": MODEL}))
    before = folder.scan()["m"]
    put(tmp_path, {"other.onnx": scaler(2), "README.md": ""})
    assert folder.scan()["m"] == before
    put(tmp_path, {changed: MODEL})
    assert folder.scan()["m"] != before


@pytest.mark.parametrize("model", ["m.onnx", "m/model.onnx", "m/1/model.onnx"])
@pytest.mark.parametrize("data", ["weights", ".hidden/weights"])
def test_a_version_changes_with_its_external_data_whatever_that_is_called(tmp_path, model, data):
    path = tmp_path / model
    (path.parent / data).parent.mkdir(parents=True, exist_ok=True)
    scaler_with_external_data(path, 3, data)
    folder, alone = Folder(tmp_path), SingleModel(path, "m", may_change=True)

    def stamps():
        return folder.scan()["m"], folder.entry("m").versions[0].stamp, alone.scan()["m"]

    for change in (lambda: (path.parent / data).unlink(), lambda: put(path.parent, {data: b"half"})):
        before = stamps()
        change()
        assert all(now != then for now, then in zip(stamps(), before, strict=True))


def read_watched(path):
    return weight_of(Folder(path, may_change=True).read(entry_of(path).versions[0]))


@pytest.mark.parametrize("name", ["m.onnx", "weights"])
def test_a_file_that_is_open_for_writing_is_not_read(tmp_path, name):
    scaler_with_external_data(tmp_path / "m.onnx", 3, "weights")
    with (tmp_path / name).open("r+b") as file:
        with pytest.raises(UnavailableError, match=f"{name} is still open for writing in process"):
            read_watched(tmp_path)
        file.seek(0, os.SEEK_END)
        assert read_watched(tmp_path)[-1] == 3
        other = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with other, pytest.raises(UnavailableError, match=f"in process {other.pid}"):
        read_watched(tmp_path)
    with (tmp_path / name).open("rb"):
        assert read_watched(tmp_path)[-1] == 3


@pytest.mark.parametrize("reserve", [os.ftruncate, lambda file, size: os.posix_fallocate(file, 0, size)])
def test_a_file_that_was_given_its_size_first_is_read_only_once_it_is_filled(tmp_path, monkeypatch, reserve):
    scaler_with_external_data(tmp_path / "m.onnx", 3, "weights")
    content = (tmp_path / "weights").read_bytes()
    with (tmp_path / "weights").open("wb") as file:
        reserve(file.fileno(), len(content))
        file.write(content[:100])
    with pytest.raises(UnavailableError, match="weights has parts that are not yet written"):
        read_watched(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv(timers.HOLES_SETTLE.variable, "0")
        assert read_watched(tmp_path)[-1] == 0  # by now, a sparse file
    (tmp_path / "weights").write_bytes(content)
    assert read_watched(tmp_path)[-1] == 3


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_what_was_read_outlives_its_files(tmp_path, external, alone):
    path = put(tmp_path, {"m/1/model.onnx": scaler(3)}) / "m/1/model.onnx"
    if external:
        scaler_with_external_data(path, 3, "weights")
    graphs = (
        SingleModel(path, "m", may_change=False).graphs
        if alone
        else Folder(tmp_path).read(entry_of(tmp_path).versions[0])
    )
    for file in path.parent.iterdir():
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    np.testing.assert_array_equal(weight_of(graphs), np.full(WIDTH, 3))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_no_part_of_a_graph_is_left_in_the_user_s_file(tmp_path):
    """A view there would end the process as soon as the file was cut short."""
    infos = {name: TensorInfo(name, np.dtype("float32"), (2, 2)) for name in "xy"}
    layer = tflite_layer("RESHAPE", "x", "y", "ReshapeOptions", new_shape=(2, 2))
    path = tflite_file(tmp_path, tflite_graph("x", "y", [layer], infos))
    graphs = Folder(tmp_path).read(entry_of(tmp_path, "model").versions[0])
    assert graphs
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_file_that_changes_or_is_cut_short_is_refused_by_its_own_name(tmp_path):
    version = entry_of(put(tmp_path, {"m.onnx": MODEL})).versions[0]
    put(tmp_path, {"m.onnx": scaler(2)})
    with pytest.raises(dinfer.Error, match="changed while it was read"):
        Folder(tmp_path).read(version)
    put(tmp_path, {"m.onnx": MODEL[:5000]})
    with pytest.raises(dinfer.Error, match=f"^{tmp_path}/m.onnx is "):
        Folder(tmp_path).read(entry_of(tmp_path).versions[0])


@pytest.mark.parametrize("link", ["m", "m/1", "m/1/model.onnx", "m/config.pbtxt"])
def test_a_link_that_leads_out_is_noticed_at_every_level(tmp_path, link):
    put(tmp_path, {"outside/m/1/model.onnx": MODEL, "outside/m/config.pbtxt": "", "in/n.onnx": MODEL})
    (tmp_path / "in" / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "in" / link).symlink_to(tmp_path / "outside" / link)
    (tmp_path / "in/alias.onnx").symlink_to("n.onnx")
    folder = Folder(tmp_path / "in")
    inside = {name: folder.contains(stamp) for name, stamp in folder.scan().items()}
    assert inside == {"m": False, "n": True, "alias": True}
