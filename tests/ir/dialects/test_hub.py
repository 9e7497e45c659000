"""Models in the hub's cache, where each file is a link to a link into one store."""

import hashlib
import os

import numpy as np
import pytest
from huggingface_hub import constants

import dinfer
from dinfer.ir.dialects import hub
from tests.support.repositories import put, rows, scaler_with_external_data

COMMIT = "c0" * 20


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.fixture(params=[["data"], ["data", "model.onnx"]], ids=["data in the store", "both in the store"])
def snapshot(request, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = put(cache, {"blobs/.huggingface-shared-blobs": "1\n"}) / "models--us--tripler"
    put(repository / "refs", dict.fromkeys(["main", "refs/pr/7", "release/v1"], COMMIT))
    scaler_with_external_data(tmp_path / "export/model.onnx", 3, "data")
    for file in (tmp_path / "export").iterdir():
        name = hashlib.sha256(content := file.read_bytes()).hexdigest()
        if file.name in request.param:
            put(cache / "blobs" / name[:2], {name: content})
            link(repository / "blobs" / name, cache / "blobs" / name[:2] / name)
        else:
            put(repository / "blobs", {name: content})
        link(repository / "snapshots" / COMMIT / "onnx" / file.name, repository / "blobs" / name)
    return repository / "snapshots" / COMMIT / "onnx"


def assert_triples(source):
    with dinfer.load(source) as model:
        np.testing.assert_array_equal(model.run(rows())["y"], rows(value=3)["x"])


@pytest.mark.parametrize("revision", ["", "@refs/pr/7", "@refs%2Fpr%2F7", "@release%2Fv1", f"@{COMMIT}"])
def test_an_address_with_any_revision(snapshot, revision):
    assert_triples(f"hf://us/tripler{revision}/onnx/model.onnx")


def test_a_snapshot_by_its_path_and_through_links(snapshot, tmp_path):
    assert_triples(snapshot / "model.onnx")
    assert_triples(link(tmp_path / "models/a/1", snapshot) / "model.onnx")
    assert_triples(link(tmp_path / "models/b/1/model.onnx", snapshot / "model.onnx"))
    link(tmp_path / "models/c/1/data", (snapshot / "data").resolve())
    assert_triples(link(tmp_path / "models/c/1/model.onnx", (snapshot / "model.onnx").resolve()))


def test_data_comes_from_the_models_commit_though_the_branch_moves(snapshot, monkeypatch):
    def then_move(address, download=hub.download):
        path = download(address)
        put(snapshot.parents[2], {"refs/main": "d1" * 20})
        return path

    monkeypatch.setattr(hub, "download", then_move)
    assert_triples("hf://us/tripler/onnx/model.onnx")


def test_a_link_still_may_not_lead_elsewhere(snapshot, tmp_path):
    stored = (snapshot / "data").resolve()
    (snapshot / "data").unlink()
    link(snapshot / "data", put(tmp_path / "cache", {"token": stored.read_bytes()}) / "token")
    (tmp_path / "export/data").unlink()
    link(tmp_path / "export/data", stored)  # a model outside the cache has no claim on its store
    for folder in (snapshot, tmp_path / "export"):
        with pytest.raises(dinfer.Error, match="outside the model's folder"):
            dinfer.load(folder / "model.onnx")
