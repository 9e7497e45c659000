"""Python models and ensembles in a folder that changes, and Triton's model control."""

import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from playwright.sync_api import expect

import dinfer
from dinfer import timers
from dinfer.machine import available_cores
from tests.end_to_end.test_repository import index, kill_worker, serving, until_index, workers
from tests.support.browser import browser, page  # noqa: F401
from tests.support.command import command
from tests.support.load import steady_load
from tests.support.models import onnx_model
from tests.support.pipelines import ensemble, step
from tests.support.processes import running, wait_until
from tests.support.repositories import put
from tests.support.triton import listed, refusal

ROWS = "max_batch_size: 4" + listed("input", "x", [2]) + listed("output", "y", [2])
SCRIPT = """
import triton_python_backend_utils as pb_utils
from a.b.c.d.settings import FACTOR

class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * FACTOR)]) for x in arrays]
"""
COUNTDOWN = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def execute(self, requests):
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            sender = request.get_response_sender()
            for factor in (3, 2, 1):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x * factor)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
ONES = {"x": np.ones((1, 2), np.float32)}


def script(name, factor, version=1, config=ROWS):
    return {
        f"{name}/{version}/a/b/c/d/settings.py": f"FACTOR = {factor}",
        f"{name}/{version}/model.py": SCRIPT,
        f"{name}/config.pbtxt": config,
    }


def network(name, factor, version=1, width=2):
    text = f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = Mul(x, w) }}"
    return {f"{name}/{version}/model.onnx": onnx_model(text, w=np.float32(factor)).SerializeToString()}


def chain(name, first, second, version=-1):
    steps = step(first, "x", "y=t"), step(second, "x=t", "y", version)
    return {f"{name}/config.pbtxt": ensemble(ROWS, *steps)}


def factor_of(served, name):
    return served.client.infer(name, ONES, timeout=60)["y"].item(0)


def pids(served, name):
    return {w["pid"] for w in workers(served) if any(each["model"] == name for each in w["partitions"])}


def loaded(served):
    return {name for (name, _), state in index(served).items() if state == "READY"}


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("pipelines"), watch=True, replicas=1, max_batch=2) as served:
        yield served


@pytest.fixture
def watched(server):
    yield server
    for path in server.folder.iterdir():
        shutil.rmtree(path)
    wait_until(lambda: not index(server) and not any(w["backend"] == "python" for w in workers(server)))


def test_a_change_to_any_file_is_a_new_load_in_new_processes(watched):
    put(watched.folder, script("m", 2, config=ROWS + "instance_group { count: 2 kind: KIND_GPU }"))
    until_index(watched, "m", "1")
    first, seen = pids(watched, "m"), set()
    assert len(first) == 2
    with steady_load(lambda _: seen.add(factor_of(watched, "m"))):
        put(watched.folder, {"m/1/a/b/c/d/settings.py": "FACTOR = 3"})
        wait_until(lambda: 3 in seen)
        wait_until(lambda: not any(map(psutil.pid_exists, first)))
        second = pids(watched, "m")
        put(
            watched.folder,
            script("m", "absent", version=2, config=(watched.folder / "m/config.pbtxt").read_text()),
        )
        assert "absent" in until_index(watched, "m", "1", failed="2")["2"]
        kill_worker(watched, "m")
    assert (seen, len(second), first & second) == ({2, 3}, 2, set())
    wait_until(lambda: {w["pid"] for w in workers(watched) if w["backend"] == "python"} == pids(watched, "m"))


def test_a_range_of_instances_follows_the_load(watched):
    slow = {"m/1/model.py": SCRIPT.replace("arrays = ", "__import__('time').sleep(0.05); arrays = ")}
    put(watched.folder, {"m/dinfer.yaml": "replicas: [1, 2]"} | script("m", 2) | slow)
    until_index(watched, "m", "1")
    assert len(pids(watched, "m")) == 1
    with steady_load(lambda _: factor_of(watched, "m"), threads=8, flat_out=True):
        wait_until(lambda: len(pids(watched, "m")) == 2, 90)


def test_a_pinned_version_stays_when_a_newer_one_appears(watched):
    put(watched.folder, network("m", 1) | network("m", 2, version=2))
    until_index(watched, "m", "2")
    watched.client.load("m", version=1)
    put(watched.folder, network("m", 3, version=3))
    put(watched.folder, network("then", 1))  # which is not loaded before the change to m has been seen
    until_index(watched, "then", "1")
    assert factor_of(watched, "m") == 1
    watched.client.load("m", version="default")
    assert factor_of(watched, "m") == 3


def test_instances_that_cannot_be_had_change_nothing(watched, tmp_path):
    import ray

    only_once = f"    def initialize(self, _):\n        open({str(tmp_path / 'taken')!r}, 'x').close()\n"
    own = f"resources: {{python.CPU: {ray.cluster_resources()['CPU'] / 2}}}"
    put(watched.folder, {"m/dinfer.yaml": own} | script("m", 2) | {"m/1/model.py": SCRIPT + only_once})
    until_index(watched, "m", "1")
    before = pids(watched, "m")
    with steady_load(lambda _: np.testing.assert_equal(factor_of(watched, "m"), 2), threads=1):
        for replicas, reason in ((3, "no room for 1 more"), (2, "FileExistsError")):
            with pytest.raises(dinfer.Error, match=reason):
                watched.client.load("m", replicas=replicas)
    (model,) = watched.client.status()["models"]
    assert (pids(watched, "m"), model["notes"]) == (before, [])


def test_a_rollback_does_not_wait_behind_replicas_that_wait_for_a_node(watched, monkeypatch, shorten):
    from dinfer.serving.coordinator.ray import actors

    def notes():
        return " ".join(watched.client.status()["models"][0]["notes"])

    monkeypatch.setattr(actors, "cluster", lambda real=actors.cluster: replace(real(), may_grow=True))
    # Not the CPUs, which its idle worker would keep from this file's other server.
    own = json.dumps({"resources": {"onnxruntime.node:__internal_head__": 1}})
    put(watched.folder, {"m/dinfer.yaml": own} | network("m", 1) | network("m", 2, version=2))
    until_index(watched, "m", "2")
    with ThreadPoolExecutor() as pool:
        scaling = pool.submit(watched.client.load, "m", replicas=2, timeout=60)
        wait_until(lambda: "--replicas 2" in notes())
        watched.client.load("m", version=1, timeout=30)
        assert (factor_of(watched, "m"), scaling.done()) == (1, False)
        shorten(timers.NEW_NODE, 0.5)
        with pytest.raises(dinfer.Error, match=r"not start"):
            watched.client.load("m", replicas=3)
        assert "scaled again" in str(scaling.exception())
    assert ("--version 1" in notes(), "--replicas" in notes()) == (True, False)


def test_replicas_that_are_added_share_the_cores_and_must_fit_in_memory(watched, monkeypatch):
    from dinfer.serving.coordinator.ray import actors

    put(watched.folder, network("m", 2))
    until_index(watched, "m", "1")
    watched.client.load("m", replicas=(1, 2))
    (plan,) = watched.server._deployment._loop.wait(lambda desired, _: list(desired.plans.values()))
    assert plan.stages[0].threads == max(available_cores() // 2, 1)

    def small_but_growing(real=actors.cluster):
        nodes = {key: replace(node, total={**node.total, "memory": 1}) for key, node in real().nodes.items()}
        return replace(real(), nodes=nodes, may_grow=True)

    monkeypatch.setattr(actors, "cluster", small_but_growing)
    with pytest.raises(dinfer.Error, match="no room for 2 workers"):  # which would bring no node
        watched.client.load("m", replicas=2)


def test_ensembles_follow_their_steps_and_come_back_by_themselves(watched):
    put(watched.folder, chain("a_outer", "inner", "net", version=1) | chain("inner", "net", "net"))
    assert "step 1 ('net')" in until_index(watched, "a_outer", failed="1")["1"]
    put(watched.folder, network("net", 2) | {"net/config.pbtxt": "version_policy { all {} }"})
    until_index(watched, "a_outer", "1")
    assert factor_of(watched, "a_outer") == 8

    with steady_load(lambda _: factor_of(watched, "a_outer")):
        put(watched.folder, network("net", 3, version=2))
        wait_until(lambda: factor_of(watched, "a_outer") == 18)
        put(watched.folder, chain("inner", "net", "a_outer"))
        wait_until(
            lambda: any("form a cycle" in each["problem"] for each in watched.client.status()["models"])
        )
        assert factor_of(watched, "a_outer") == 18
    put(watched.folder, chain("inner", "net", "net") | network("net", 5, version=3, width=7))
    assert "FP32 [?, 7]" in until_index(watched, "a_outer", failed="1")["1"]
    with pytest.raises(dinfer.Error, match="step 1"):
        factor_of(watched, "inner")
    shutil.rmtree(watched.folder / "net/3")
    until_index(watched, "a_outer", "1")
    shutil.rmtree(watched.folder / "net/1")
    assert "its version 1 is not loaded" in until_index(watched, "a_outer", failed="1")["1"]
    assert factor_of(watched, "inner") == 9


@pytest.fixture(scope="module")
def explicit(ray_address, tmp_path_factory):
    files = (
        script("double", 2) | network("net", 3) | network("spare", 5) | {"countdown/1/model.py": COUNTDOWN}
    )
    files |= (
        chain("pipeline", "double", "net")
        | chain("other", "spare", "net")
        | chain("nested", "other", "spare")
    )
    files |= chain("streaming", "countdown", "net") | chain("hen", "net", "egg") | chain("egg", "net", "hen")
    with serving(put(tmp_path_factory.mktemp("explicit"), files), load_model=["pipeline"]) as served:
        yield served


@pytest.fixture
def triton(explicit, api):
    address = explicit.address if api is tritonclient.grpc else explicit.server.http_address
    with api.InferenceServerClient(address) as client:
        yield client


def test_only_what_is_asked_for_is_loaded_with_its_steps(explicit, triton):
    at_start = {"pipeline", "double", "net"}
    assert (loaded(explicit), explicit.server.plans.keys()) == (at_start, at_start)
    assert (factor_of(explicit, "pipeline"), len(pids(explicit, "double"))) == (6, 1)
    triton.load_model("nested")
    assert (factor_of(explicit, "nested"), loaded(explicit) - at_start) == (75, {"nested", "other", "spare"})
    triton.unload_model("spare")
    assert "step 1 ('spare')" in index(explicit, "other")["1"]
    triton.load_model("nested")
    triton.load_model("spare")
    triton.unload_model("nested", unload_dependents=True)
    assert loaded(explicit) - at_start == {"spare"}
    assert "form a cycle" in refusal(triton.load_model, "hen")[1]
    for name in ("spare", "hen"):
        triton.unload_model(name, unload_dependents=True)


@pytest.mark.parametrize("name", ["net", "pipeline"])
def test_a_load_s_config_lasts_until_an_unload(explicit, triton, name):
    def config():
        return explicit.triton.get_model_config(name, as_json=True)["config"]

    own = config()
    changed = own | {"parameters": {"mode": {"string_value": "fast"}}}
    triton.load_model(name, config=json.dumps(changed))
    assert config()["parameters"] == changed["parameters"]
    wrong = changed | {"input": [{"name": "z", "data_type": "TYPE_FP32", "dims": [2]}]}
    assert re.search("'[xz]'", refusal(triton.load_model, name, config=json.dumps(wrong))[1])
    assert "own files" in refusal(triton.load_model, name, config="{}", files={"file:1/model.py": b"1"})[1]
    triton.load_model(name)
    assert (config()["parameters"], factor_of(explicit, "pipeline")) == (changed["parameters"], 6)
    triton.unload_model(name)
    triton.load_model(name)
    assert config() == own


def test_what_clients_are_told_of_a_completed_config(explicit, tmp_path):
    explicit.triton.load_model("streaming")
    own, whole = (explicit.triton.get_model_config(name).config for name in ("countdown", "streaming"))
    assert (own.backend, own.max_batch_size, own.dynamic_batching.preferred_batch_size) == ("python", 4, [4])
    assert [each.model_name for each in whole.ensemble_scheduling.step] == ["countdown", "net"]
    assert own.model_transaction_policy.decoupled is whole.model_transaction_policy.decoupled is True
    platforms = [explicit.client.metadata(name)["platform"] for name in ("countdown", "streaming")]
    assert platforms == ["python", "ensemble"]

    assert [each["y"].item(0) for each in explicit.client.stream("streaming", ONES)] == [9, 6, 3]
    np.save(tmp_path / "x.npy", ONES["x"])
    printed = command(f"infer streaming -u {explicit.address} -d {tmp_path}/x.npy --json").out
    assert [json.loads(line)["outputs"][0]["data"][0] for line in printed.splitlines()] == [9, 6, 3]
    explicit.triton.unload_model("streaming", unload_dependents=True)


def test_status_and_its_page_show_each_step_s_time(explicit, page):  # noqa: F811
    factor_of(explicit, "pipeline")
    (model,) = (each for each in explicit.client.status()["models"] if each["name"] == "pipeline")
    assert [(each["model"], each["inputs"], each["outputs"]) for each in model["steps"]] == [
        ("double", ["x"], ["t"]),
        ("net", ["t"], ["y"]),
    ]
    assert all(each["runs"] and 0 < each["mean_ms"] < 60_000 for each in model["steps"])
    printed = command(f"status -u {explicit.address}").out
    assert re.search(r"pipeline 1 +1 +double +x +t +\d+ +[\d.,]+ ms\n +2 +net +t +y", printed)
    page.goto(f"http://{explicit.server.http_address}/")
    expect(page.locator(".column .stage")).to_have_text([re.compile(r"double.* ms"), re.compile(r"net.* ms")])
    expect(page.locator(".stage", has_text="1/model.py")).to_contain_text("python on 1 worker")


def test_a_row_gets_a_batch_s_dimension_and_ensembles_nest_8_deep(explicit):
    row = listed("input", "x", [2]) + listed("output", "y", [2])
    names = ["net", *(f"level{depth}" for depth in range(1, 10))]
    for inner, outer in itertools.pairwise(names):
        put(explicit.folder, {f"{outer}/config.pbtxt": ensemble(row, step(inner, "x", "y"))})
    assert "more than 8 deep" in refusal(explicit.triton.load_model, "level9")[1]
    assert explicit.client.infer("level8", {"x": ONES["x"][0]})["y"].tolist() == [3, 3]
    explicit.triton.unload_model("level9", unload_dependents=True)


def test_a_model_that_holds_all_of_a_resource_can_be_loaded_right_after_its_unload(explicit):
    import ray

    own = f"resources: {{python.CPU: {ray.cluster_resources()['CPU']}}}"
    put(explicit.folder, script("greedy", 7) | {"greedy/dinfer.yaml": own})
    seen = set()
    for _ in range(2):
        explicit.triton.load_model("greedy")
        assert factor_of(explicit, "greedy") == 7
        seen |= pids(explicit, "greedy")
        explicit.triton.unload_model("greedy")
    assert len(seen) == 2


def test_the_next_coordinator_adopts_them_with_what_clients_have_loaded(tmp_path, ray_address):
    files = script("double", 2) | network("net", 3) | network("spare", 5) | network("retired", 1)
    folder = put(
        tmp_path / "adopted", files | chain("first", "double", "net") | chain("second", "net", "net")
    )
    line = (
        "serve",
        folder,
        "--ray",
        ray_address,
        "--grpc-port",
        0,
        "--allow-model-control",
        "--load-model",
        "first",
        "--load-model",
        "retired",
    )
    with (
        running(*line) as first,
        dinfer.Client(first.address) as client,
        tritonclient.grpc.InferenceServerClient(first.address) as triton,
    ):
        served = SimpleNamespace(client=client, triton=triton)
        triton.load_model("second")
        triton.load_model("net", config='{"max_batch_size": 7}')
        with steady_load(lambda _: np.testing.assert_equal(factor_of(served, "first"), 6), threads=2) as load:
            client.load("net", version=1)
            client.load("double", replicas=2)
            client.unload("retired")
            before = pids(served, "double"), loaded(served)
            assert (len(before[0]), before[1]) == (2, {"first", "second", "double", "net"})
            first.kill()
            first.wait()
            put(folder, network("net", 4, version=2))
            shutil.rmtree(folder / "net/1")  # it goes on as it is
            with running(*line):
                assert (pids(served, "double"), loaded(served)) == before
                client.load("double", replicas="default")
                wait_until(lambda: pids(served, "double") < before[0])
                load.end()
                assert (factor_of(served, "first"), factor_of(served, "second")) == (6, 9)
                assert triton.get_model_config("net").config.max_batch_size == 7
                with pytest.raises(dinfer.Error, match="its files no longer load"):
                    client.load("net", replicas=2)
                client.load("net", version="default")
                assert factor_of(served, "second") == 16


def test_scripts_run_on_a_standalone_worker_and_other_models_beside_it(tmp_path, ray_address):
    files = script("double", 2) | script("own", 2) | {"own/dinfer.yaml": "environment: speech"}
    put(tmp_path, files | network("net", 3) | chain("both", "double", "net"))
    with (
        running("worker", "-c", "python", "--listen", "127.0.0.1:0") as worker,
        serving(tmp_path, remote=worker.address) as served,
    ):
        assert (factor_of(served, "both"), pids(served, "double")) == (6, {worker.pid})
        assert "-O python.environment=NAME" in index(served, "own")["1"]
        assert "standalone workers" in command(f"load double --replicas 2 -u {served.address}").err


def test_a_model_to_start_with_must_be_there(tmp_path):
    with pytest.raises(dinfer.Error, match="no model 'typo' to load; there are 'net'"):
        dinfer.serve(put(tmp_path, network("net", 1)), load_model=["net", "typo"])
