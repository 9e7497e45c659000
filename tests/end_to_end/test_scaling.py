"""Resources, memory, and replicas that come and go. Ray's CPUs stand in for a scarce device."""

import itertools
import logging

import numpy as np
import psutil
import pytest

import dinfer
from dinfer import timers
from dinfer.errors import UnavailableError, UsageError
from dinfer.machine import available_cores
from dinfer.serving.coordinator.placement.resources import Cluster
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.scaling import autoscaler
from dinfer.serving.coordinator.scaling.policy import Pace, ScalingPolicy
from tests.runtime.test_state import accumulator
from tests.support.command import command
from tests.support.load import steady_load
from tests.support.models import floats, onnx_file, tflite_file
from tests.support.processes import is_alive, running, wait_until
from tests.support.triton import add_model

pytestmark = pytest.mark.usefixtures("ray_address")

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, a) }"
PRODUCTS = "(float[1, 512] x) => (float[1, 512] y) { a = MatMul(x, v) y = MatMul(a, w) }"
MIB = 1 << 20
SLOW_ADD = {"backends": "mock,onnxruntime", "options": {"mock.layer_ms": 50}, "keep_slivers": True}
ONLY_MOCK = {"backends": "mock", "options": {"mock.ops": "all", "mock.layer_ms": 25}}


@pytest.fixture(autouse=True)
def quick_pace(monkeypatch):
    monkeypatch.setattr(autoscaler, "PACE", Pace(sample=0.1, up=0.5, withdraw=1.5, down=1, step=0.2))


@pytest.fixture
def chain(tmp_path):
    return onnx_file(tmp_path, CHAIN)


def asking(client):
    def ask(number):
        x = floats(4, seed=number)
        np.testing.assert_array_equal(client.infer("model", {"x": x}, timeout=60)["y"], -2 * x)

    return ask


def stages(client):
    return [stage["workers"] for stage in client.status()["models"][0]["stages"]]


def replicas(client):
    return list(map(len, stages(client)))


def workers(client, backend):
    return [w for w in client.status()["workers"] if w["backend"] == backend and w["reachable"]]


def demand_reported_to_the_autoscaler():
    from ray._private.worker import global_worker
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    pending = get_cluster_resource_state(global_worker.gcs_client).pending_resource_requests
    bundles = (dict(each.request.resources_bundle) for each in pending for _ in range(each.count))
    return [bundle for bundle in bundles if any(bundle.values())]


def test_the_slow_stage_alone_scales_and_no_request_fails(chain):
    with dinfer.serve(chain, replicas=(1, 2), **SLOW_ADD) as server, dinfer.Client(server.address) as client:
        (first,) = workers(client, "mock")
        with steady_load(asking(client), threads=6, flat_out=True) as load:
            wait_until(lambda: replicas(client) == [1, 2], 90)
            assert "onnxruntime (1), mock (2)" in command(f"status -u {server.address}").out
            load.goes_on()
            assert client.status()["gateway"]["retries"] == 0  # so it was loaded and linked in time
            (added,) = (worker for worker in workers(client, "mock") if worker["pid"] != first["pid"])
            wait_until(lambda: all(worker["queued"] for worker in workers(client, "mock")))
            psutil.Process(added["pid"]).kill()
            wait_until(lambda: client.status()["replacements"] and len(workers(client, "mock")) == 2, 90)
        processes = [psutil.Process(worker["pid"]) for worker in workers(client, "mock")]
        retries = client.status()["gateway"]["retries"]
        with steady_load(asking(client), threads=1, flat_out=True):
            wait_until(lambda: sum(map(is_alive, processes)) == 1, 60)
        assert (replicas(client), client.status()["gateway"]["retries"]) == ([1, 1], retries)


def test_a_replica_stays_until_its_sequences_end(tmp_path):
    """The slow stage has no state of its own, but it is on each sequence's route."""
    model, one = tflite_file(tmp_path, accumulator(False)), {"x": np.float32([1])}
    options = {"mock.ops": "SQUARE", "mock.layer_ms": 50}
    with (
        dinfer.serve(
            model, replicas=(1, 2), **SLOW_ADD | {"backends": "mock,litert", "options": options}
        ) as server,
        dinfer.Client(server.address) as client,
    ):
        with steady_load(lambda _: client.infer("model", one, timeout=60), threads=6, flat_out=True):
            wait_until(lambda: replicas(client) == [1, 2] and len(workers(client, "mock")) == 2, 90)
            assert [client.infer("model", one, sequence=name)["y"].item() for name in "ab"] == [49, 49]
        wait_until(lambda: replicas(client) == [1, 1])
        for total, name in itertools.product(range(8, 18), "ab"):
            assert client.infer("model", one, sequence=name)["y"].item() == total**2
        assert len(workers(client, "mock")) == 2
        for name in "ab":
            client.infer("model", one, sequence=name, sequence_end=True)
        wait_until(lambda: len(workers(client, "mock")) == 1)


def test_unmet_demand_reaches_ray_and_holds_up_no_repair(chain):
    everything = {"CPU": available_cores()}
    with (
        dinfer.serve(
            chain, replicas=(1, 2), resources={"mock.CPU": everything["CPU"]}, **ONLY_MOCK
        ) as server,
        dinfer.Client(server.address) as client,
    ):
        with steady_load(asking(client), flat_out=True):
            wait_until(lambda: demand_reported_to_the_autoscaler() == [everything])
            psutil.Process(workers(client, "mock")[0]["pid"]).kill()
            wait_until(lambda: client.status()["replacements"], 90)
            assert replicas(client) == [1]
        with steady_load(asking(client), flat_out=True):
            wait_until(lambda: demand_reported_to_the_autoscaler() == [everything])
        wait_until(lambda: not demand_reported_to_the_autoscaler())
        with steady_load(asking(client), flat_out=True):
            wait_until(demand_reported_to_the_autoscaler)
    wait_until(lambda: not demand_reported_to_the_autoscaler())


def test_replicas_on_the_cpu_stop_at_the_cores_of_one_machine(chain, monkeypatch):
    answers, observe = [], ScalingPolicy.observe

    def overloaded(policy, now, sample, room):
        answers.append(observe(policy, now, sample._replace(utilisation=1, requests=9), room))
        return answers[-1]

    monkeypatch.setattr(autoscaler, "available_cores", lambda: 1)
    monkeypatch.setattr(ScalingPolicy, "observe", overloaded)
    with dinfer.serve(chain, replicas=(1, 64)) as server, dinfer.Client(server.address) as client:
        wait_until(lambda: len(answers) >= 10)
        assert (set(answers), replicas(client), server.plans["model"].stages[0].threads) == ({1}, [1], 1)


def test_default_replicas_keep_within_the_resources_and_named_ones_fail(chain, monkeypatch):
    monkeypatch.setattr("dinfer.serving.coordinator.models.versions.available_cores", lambda: 16)
    settings = ONLY_MOCK | {"resources": {"mock.CPU": available_cores()}}
    with dinfer.serve(chain, **settings) as server, dinfer.Client(server.address) as client:
        plan = server.plans["model"]
        assert (replicas(client), plan.stages[0].replicas) == ([1], 1)
        assert "1 of the 16 replicas" in plan.notes[-1]
    with pytest.raises(UnavailableError, match=r"'mock' needs \d+ 'CPU', and there is no room for 2 more"):
        dinfer.serve(chain, replicas=3, **settings)


def test_a_backend_whose_resource_no_node_has_is_absent(chain, caplog):
    if any("GPU" in node.total for node in actors.cluster().nodes.values()):
        pytest.skip("this machine has a GPU")
    with dinfer.serve(chain, backends="cuda,onnxruntime", replicas=1) as server:
        assert [stage.backend for stage in server.plans["model"].stages] == ["onnxruntime"]
    assert "'cuda' needs 1 'GPU', but no node of this Ray has any 'GPU'" in caplog.text


def test_where_a_node_may_come_it_is_waited_for(chain, monkeypatch, shorten, caplog):
    nodes = actors.cluster().nodes
    monkeypatch.setattr(actors, "cluster", lambda: Cluster(nodes, may_grow=True))
    shorten(timers.NEW_NODE, 0.5)
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(dinfer.Error, match=r"did not start .* with 1 'npu'"),
    ):
        dinfer.serve(chain, resources={"mock.npu": 1}, fallback=False, **ONLY_MOCK)
    assert "Waiting for Ray to add a node" in caplog.text
    wait_until(lambda: not demand_reported_to_the_autoscaler())


def test_a_wrong_resource_is_a_usage_error_for_a_file_and_for_a_folder(chain):
    for source in (chain, chain.parent):
        with pytest.raises(UsageError, match=r"'mokc\.npu' must be BACKEND"):
            dinfer.serve(source, resources={"mokc.npu": 1})


def test_models_share_a_worker_only_as_far_as_its_memory_goes(tmp_path):
    for name in "abc":
        add_model(tmp_path, name, PRODUCTS, v=floats(512, 512), w=floats(512, 512, seed=1))
    with (
        dinfer.serve(tmp_path, replicas=1, worker_memory=6 * MIB) as server,
        dinfer.Client(server.address) as client,
    ):
        held = [[each["model"] for each in worker["partitions"]] for worker in client.status()["workers"]]
        assert held == [["a", "b"], ["c"]]


def test_models_that_do_not_fit_one_standalone_worker_give_the_size_needed(tmp_path):
    for name in "ab":
        add_model(tmp_path, name, PRODUCTS, v=floats(512, 512), w=floats(512, 512, seed=1))
    with (
        running("worker", "-c", "npu=mock", "-O", "npu.ops=all", "--listen", "127.0.0.1:0") as board,
        dinfer.serve(tmp_path, remote=board.address, backends="npu", worker_memory=4 * MIB) as server,
        dinfer.Client(server.address) as client,
    ):
        needed = 2 * server.plans["a"].stages[0].memory_bytes
        (problem,) = (model["problem"] for model in client.status()["models"] if model["name"] == "b")
        assert f"{board.address} needs {needed:,} bytes" in problem
