"""Whichever way a backend comes to be given a subgraph, its `device()` has run first."""

import sys

import numpy as np
import pytest

import dinfer
from dinfer.backend import registry
from dinfer.backend.registry import BackendChoice
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wiring import wire
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.testing import inject
from dinfer_workers.worker import Worker
from tests.support.models import floats, onnx_file

PLUG_IN = """
from dinfer.backend import BackendError
from dinfer_workers.backends.reference import ReferenceBackend

class Driven(ReferenceBackend):
    defaults = {"is_present": True}

    def device(self):
        if not self.options["is_present"]:
            raise BackendError("There is no card.")
        self.driver = super()
        return super().device()

    def support(self, subgraph):
        return self.driver.support(subgraph)

    def infer_dtypes(self, subgraph):
        return self.driver.infer_dtypes(subgraph)

    def compile(self, subgraph):
        return self.driver.compile(subgraph)

class Apart(Driven):
    environment = "driven"
"""
X = {"x": floats(4)}


@pytest.fixture(autouse=True)
def plug_in(tmp_path, monkeypatch):
    (tmp_path / "dinfer_driven.py").write_text(PLUG_IN)
    (info := tmp_path / "dinfer_driven-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dinfer-driven\nVersion: 1\n")
    entries = "[dinfer.backends]\ndriven = dinfer_driven:Driven\ndriven_apart = dinfer_driven:Apart\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("DINFER_PYTHON_DRIVEN", sys.executable)
    registry.installed.cache_clear()
    yield
    registry.installed.cache_clear()


@pytest.fixture
def path(tmp_path):
    return onnx_file(tmp_path, "(float[4] x) => (float[4] y) { a = Abs(x) y = Neg(a) }")


@pytest.mark.parametrize(
    "settings",
    [
        {"backends": "driven", "stages": 2},
        {"backends": "driven", "goal": "latency", "tune_seconds": 0.1},
        {"backends": "driven_apart"},
    ],
    ids=["stages", "tuning", "environment"],
)
def test_in_the_callers_process(path, settings):
    with dinfer.load(path, fallback=False, **settings) as model:
        np.testing.assert_array_equal(model.run(X)["y"], -abs(X["x"]))


def test_behind_a_fake_device(path):
    with inject("driven") as faults:
        faults.fake_device("other")
        with dinfer.load(path, backends="driven", fallback=False) as model:
            np.testing.assert_array_equal(model.run(X)["y"], -abs(X["x"]))


def test_as_a_fallback_which_skips_one_that_has_no_device(path, caplog):
    backends, options = "onnxruntime,absent=driven,present=driven", {"absent.is_present": False}
    with inject("onnxruntime") as faults, dinfer.load(path, backends=backends, options=options) as model:
        faults.add("execute", error="persistent")
        np.testing.assert_array_equal(model.run(X)["y"], -abs(X["x"]))
    assert "runs on present" in caplog.text


@pytest.mark.parametrize("call", ["support", "infer_dtypes", "load"])
def test_in_a_worker_that_the_planner_never_asked(path, call):
    with dinfer.load(path) as model:
        spec = wire(model.plan, "model")[1][0]
    worker = Worker(BackendChoice("driven", "driven"), "127.0.0.1", 0, "token", WorkerSettings())
    client = WorkerClient(worker.address, "token", standalone=True)
    try:
        if call == "load":
            client.load(spec, threads=1)
            assert [partition.degraded_to for partition in client.describe().partitions] == [""]
        else:
            assert getattr(client, call)(spec.subgraph) == {}
    finally:
        client.close()
        worker.close()
