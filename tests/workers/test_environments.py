"""Backends that name a Python environment. This one's is the tests' own, which shows the mechanism alone."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

import dinfer
from dinfer.backend import BackendError, UsageError, registry
from dinfer.backend.environments import interpreter_for
from dinfer.backend.registry import BackendChoice
from dinfer.errors import InputError
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer_workers.worker import Worker
from tests.support.models import floats
from tests.support.processes import is_alive, wait_until

PLUG_IN = '''
import os
import numpy as np
from dinfer.backend import Backend, Counter, Device, InputError, LayersFailed, UsageError, Workload

class Summing(Workload):
    """Adds up a sequence's inputs."""
    def __init__(self, subgraph):
        (self.input,), (self.output,) = subgraph.inputs, subgraph.outputs

    def run(self, inputs, outputs=None, state=None):
        x, state = inputs[self.input], {} if state is None else state
        if np.isnan(x).any():
            raise InputError("It is NaN.")
        if np.isinf(x).any():
            os.abort()
        state["sum"] = state.get("sum", 0) + x
        return {self.output: state["sum"].copy()}

class Apart(Backend):
    environment = "far-away"
    defaults = {"level": 0}

    def __init__(self, options=None):
        super().__init__(options)
        print("A greeting from the engine")
        if self.options["level"] < 0:
            raise UsageError("The level is negative.")

    def device(self):
        return Device(str(os.getpid()))

    def support(self, subgraph):
        return {}

    def compile(self, subgraph):
        if subgraph.layers[0].name == "hard":
            raise LayersFailed({"hard": "it is hard"})
        return Summing(subgraph)

    def counters(self):
        return {Counter("apart", "heat", unit="K", cores=2): [1, 2]}
'''


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "apart.py").write_text(PLUG_IN)
    (info := folder / "apart-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: apart\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dinfer.backends]\napart = apart:Apart\n")
    return folder


@pytest.fixture(autouse=True)
def plug_in(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("DINFER_PYTHON_FAR_AWAY", sys.executable)
    registry.installed.cache_clear()
    yield
    registry.installed.cache_clear()


def create(**options):
    return BackendChoice("apart", "apart", options).create()


def network(name="easy"):
    net = dinfer.Network()
    net.output(net.abs(net.input("x", [None]), name=name), "y")
    return net


def workload():
    return create().compile(dinfer.compiler.network.graph_of(network()))


def child(backend):
    return psutil.Process(int(backend.device().name))


def test_instances_with_the_same_options_share_a_child():
    assert child(create()) == child(create(level=0)) != child(create(level=1))
    assert child(create()).ppid() == os.getpid()


def test_the_child_has_no_secret_in_its_arguments_and_listens_only_here():
    process = child(create())
    assert process.cmdline()[1:] == ["-P", "-m", "dinfer_workers.environment"]
    assert "DINFER_TOKEN" not in process.environ()
    (listener,) = (item for item in process.net_connections() if item.status == psutil.CONN_LISTEN)
    assert listener.laddr.ip.endswith("127.0.0.1")


def test_large_tensors_from_many_threads():
    with dinfer.load(network(), backends="apart") as model, ThreadPoolExecutor(4) as pool:
        requests = [floats(300_000, seed=seed) for seed in range(8)]
        results = list(pool.map(lambda x: model.run({"x": x})["y"], requests))
    np.testing.assert_array_equal(results, requests)


def test_state_stays_in_the_child_until_it_is_dropped():
    summing, one, other, client = workload(), {}, {}, create().child().client
    sums = [summing.run({"x": np.float32([2])}, state=state)["y"].item() for state in (one, other, one, None)]
    assert (sums, client.describe().live_sequences) == ([2, 2, 4, 2], 2)
    del one
    wait_until(lambda: client.describe().live_sequences == 1)


def test_a_workload_that_is_dropped_is_unloaded():
    kept, client = workload(), create().child().client
    assert client.describe().partitions
    del kept
    gc.collect()
    wait_until(lambda: not client.describe().partitions)


def test_errors_keep_their_kind_and_text():
    with pytest.raises(InputError, match=r"^It is NaN\.$"):
        workload().run({"x": np.float32([np.nan])})
    with pytest.raises(UsageError, match=r"^The level is negative\.$"):
        create(level=-1)
    with dinfer.load(network("hard"), backends="apart,reference", keep_slivers=True) as model:
        assert model.plan.refusals["hard"] == {"apart": "it failed to compile: it is hard"}


def test_counters_come_with_their_descriptions():
    assert create().counters() == {dinfer.backend.Counter("apart", "heat", unit="K", cores=2): [1, 2]}


def test_a_standalone_worker_hosts_such_a_backend():
    worker = Worker(BackendChoice("apart", "apart"), "127.0.0.1", 0, "token", WorkerSettings())
    with closing(worker), closing(WorkerClient(worker.address, "token", standalone=True)) as client:
        assert [counter.name for counter in client.describe().counters] == ["heat"]
        assert client.device() == create().device()


def test_a_crash_fails_the_run_and_its_sequences_and_no_later_one():
    summing, state, first = workload(), {}, child(create())
    summing.run({"x": np.float32([1])}, state=state)
    with pytest.raises(dinfer.backend.TransientError, match="ended during the run"):
        summing.run({"x": np.float32([np.inf])})
    assert summing.run({"x": np.float32([3])})["y"].tolist() == [3]
    assert not is_alive(first)
    with pytest.raises(dinfer.Error, match="state was lost"):
        summing.run({"x": np.float32([1])}, state=state)


def test_where_the_environment_is_looked_for(monkeypatch, tmp_path):
    apart = registry.load_class("apart")
    monkeypatch.delenv("DINFER_PYTHON_FAR_AWAY")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(BackendError, match=r"'far-away', is missing.*make install.*DINFER_PYTHON_FAR_AWAY"):
        create()
    (python := tmp_path / "environments/far-away/bin/python").parent.mkdir(parents=True)
    python.touch()
    assert interpreter_for(apart) == str(python)
    monkeypatch.setattr(apart, "requires", ("numpy", "absent.inner"), raising=False)
    assert interpreter_for(apart) == str(python)
    monkeypatch.setattr(apart, "requires", ("numpy",))
    assert interpreter_for(apart) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "expected the path of a Python interpreter"),
        ("not a program", "cannot be started: Exec format error"),
        ("#!/bin/sh\necho hello", "ended as it started. Is dinfer installed there?"),
        (f"#!/bin/sh\nPYTHONPATH= exec '{sys.executable}' \"$@\"", "'apart' is not installed there"),
    ],
    ids=["absent", "no program", "no dinfer", "no backend"],
)
def test_an_environment_that_will_not_do(monkeypatch, tmp_path, content, message):
    monkeypatch.setenv("DINFER_PYTHON_FAR_AWAY", str(python := tmp_path / "python"))
    if content:
        python.write_text(content)
        python.chmod(0o700)
    with pytest.raises(BackendError, match=message):
        create()
