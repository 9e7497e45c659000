"""A graph is never read with the weights of another export."""

import hashlib
import itertools
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from dinfer import timers
from dinfer.errors import ModelError, UnavailableError
from dinfer.serving.repository import Folder, SingleModel, together
from tests.support.models import onnx_model
from tests.support.repositories import WIDTH, put, scaler

FILES = ("model.onnx", "a", "b")
PARTLY = "Only some of the files of .*model.onnx are new"


def export(folder, number, checksums=False):
    """The graph and each of its two data files hold the number."""
    text = f"(float[{WIDTH}] x) => (float[{WIDTH}] y) {{ y = Sum(x, a, b, inside) }}"
    full = np.full(WIDTH, number, np.float32)
    model = onnx_model(text, a=full, b=full, inside=np.float32([number]))
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    for tensor in model.graph.initializer:
        if checksums and tensor.external_data:
            tensor.external_data.add(key="checksum", value=hashlib.sha1(full).hexdigest())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder


def in_place_of_its_pause(patch, action):
    """Only its own, since a server's threads in this process sleep too."""
    patch.setattr(together, "time", SimpleNamespace(time=time.time, sleep=action))


class Served:
    def __init__(self, root, alone):
        self.folder = export(root / "models/m/1", 1)
        self._exports = (root / str(n) for n in itertools.count())
        self._alone = alone
        assert self.start() == {1}

    def start(self, watch=True):
        model, models = self.folder / "model.onnx", self.folder.parent.parent
        self.repository = SingleModel(model, "m", watch) if self._alone else Folder(models, watch)
        return self.read()

    def copy(self, number, *names, **options):
        source = export(next(self._exports), number, **options)
        for name in names:
            shutil.copy(source / name, self.folder)

    def read(self):
        self.repository.scan()
        (graph,) = self.repository.read(self.repository.entry("m").versions[0]).values()
        return {np.frombuffer(weight.view(), np.float32)[0] for weight in graph.weights()}

    def waits(self, match=PARTLY):
        with pytest.raises(ModelError, match=match):
            self.read()


@pytest.fixture(params=[False, True], ids=["folder", "alone"])
def served(request, tmp_path):
    return Served(tmp_path, request.param)


def test_in_whatever_order_files_come_they_are_read_after_the_last(served):
    for number, (*first, last) in enumerate(itertools.permutations(FILES), 2):
        for name in first:
            served.copy(number, name)
            served.waits()
        served.copy(number, last)
        assert served.read() == {number}


def test_a_copy_that_keeps_sizes_and_times_counts(served):
    before = (served.folder / "a").stat()
    served.copy(2, "a")
    os.utime(served.folder / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    served.waits("'a', but not 'model.onnx'.*'b'")


def test_a_copy_that_stalls_in_its_last_file_is_read_when_it_ends(served):
    served.copy(2, *FILES)
    os.truncate(served.folder / "b", 10)
    served.waits("needs bytes")
    served.copy(2, "b")
    assert served.read() == {2}


def test_other_changes_neither_begin_nor_end_a_wait(served, tmp_path):
    (served.folder / "a").chmod(0o750)
    assert served.read() == {1}
    served.copy(2, "model.onnx", "a")
    os.link(served.folder / "b", tmp_path / "backup")
    put(served.folder, {"../config.pbtxt": "", "notes.txt": "new"})
    served.waits()


def test_one_file_alone_is_taken_after_a_touch_or_on_request(served):
    served.copy(2, "a", "b")
    served.waits("`touch` them")
    (served.folder / "model.onnx").touch()
    assert served.read() == {1, 2}
    served.copy(3, "model.onnx")
    served.waits()
    served.repository.trust(served.repository.scan()["m"])
    assert served.read() == {2, 3}


def test_checksums_show_that_a_new_graph_is_for_the_old_weights(served):
    served.copy(2, "model.onnx", checksums=True)
    served.waits()
    served.copy(1, "model.onnx", checksums=True)
    assert served.read() == {1}
    served.copy(2, "a")
    served.waits()


def test_a_graph_that_no_longer_names_the_old_files_does_not_wait_for_them(served):
    put(served.folder, {"model.onnx": scaler(2)})
    assert served.read() == {2}


def test_a_link_to_another_folder_changes_all_files_at_once(served, tmp_path):
    release = export(tmp_path / "release", 2)
    (release / "b").unlink()
    os.link(served.folder / "b", release / "b")
    shutil.rmtree(served.folder)
    served.folder.symlink_to(release)
    assert served.read() == {1, 2}


@pytest.fixture
def aged(served, monkeypatch, shorten):
    """The files are made to seem a day old, since no call sets the time of a change."""
    states_of, split = together._states_of, max((served.folder / x).stat().st_ctime for x in FILES)

    def older(files):
        for path, state in states_of(files):
            yield path, state._replace(changed=state.changed - 86400 * (state.changed <= split))

    monkeypatch.setattr(together, "_states_of", older)
    shorten(timers.COPY_PAUSE, 0)
    time.sleep(0.02)  # a tick of the file system's clock
    return served


def test_a_server_that_starts_within_a_copy_takes_the_rest(aged):
    aged.copy(2, "model.onnx")
    assert aged.start() == {1, 2}
    aged.copy(2, "a")
    aged.waits()
    aged.copy(2, "b")
    assert aged.read() == {2}


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("first", [["model.onnx"], ["a"], ["a", "b"], ["model.onnx", "a"]])
def test_a_start_reads_nothing_if_the_rest_of_a_copy_comes_soon(aged, monkeypatch, shorten, first, watch):
    shorten(timers.COPY_PAUSE, 60)
    aged.copy(2, *first)
    with monkeypatch.context() as patch:
        in_place_of_its_pause(patch, lambda _: aged.copy(2, *set(FILES).difference(first)))
        with pytest.raises(UnavailableError, match="changed while it was read"):
            aged.start(watch)
    assert aged.start(watch) == {2}


@pytest.mark.parametrize("draft", [".b.x7Qz1a", "b.part", "b.3fA09c1E", "b_.gstmp"])
def test_a_start_sees_a_file_that_is_being_copied_under_another_name(aged, draft):
    aged.copy(2, "model.onnx", "a")
    (aged.folder / draft).write_bytes(np.full(WIDTH, 2, np.float32))
    with pytest.raises(UnavailableError, match=f"b is about to be replaced by {draft}"):
        aged.start(watch=False)
    (aged.folder / draft).rename(aged.folder / "b")
    assert aged.start(watch=False) == {2}


def test_a_graph_that_was_edited_alone_is_served_whatever_else_is_new_beside_it(aged):
    aged.copy(2, "model.onnx")
    put(aged.folder, {"a.sha256": "", "b.log": "", "other.part": ""})
    assert aged.start(watch=False) == {1, 2}


def test_a_start_goes_by_checksums_where_there_are_some(aged, monkeypatch, shorten):
    shorten(timers.COPY_PAUSE, 60)
    in_place_of_its_pause(monkeypatch, pytest.fail)
    aged.copy(2, "model.onnx", checksums=True)
    with pytest.raises(ModelError, match="states another checksum for 'a'"):
        aged.start(watch=False)
    aged.copy(1, "model.onnx", checksums=True)
    assert aged.start(watch=False) == {1}


def test_a_start_sees_a_file_that_is_being_overwritten_in_place(served):
    with (served.folder / "a").open("r+b"), pytest.raises(UnavailableError, match="open for writing"):
        served.start(watch=False)


def test_an_ordinary_start_does_not_wait(served, monkeypatch):
    in_place_of_its_pause(monkeypatch, pytest.fail)
    served.copy(2, *FILES)
    assert served.start(watch=False) == {2}


def test_files_that_change_while_a_server_starts_are_taken_together_or_not_at_all(served):
    served.start(watch=False)
    served.copy(2, "model.onnx")
    served.waits()
