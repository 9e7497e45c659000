"""Deployments on a Ray that outlives them: their names, their coordinators' crashes, and `dinfer stop`."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

import dinfer
from dinfer import timers
from dinfer.backend.registry import BackendChoice
from dinfer.errors import UnavailableError, UsageError
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer_workers.worker import Worker
from tests.runtime.test_state import accumulator
from tests.support.command import command
from tests.support.decoders import export
from tests.support.load import steady_load
from tests.support.models import floats, onnx_file, tflite_file
from tests.support.processes import is_alive, run, running, wait_until
from tests.support.texts import Judge, official_client
from tests.support.triton import add_model

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, a) }"


@pytest.fixture(autouse=True)
def deployments(ray_address):
    from dinfer.serving.coordinator.ray import directory, removal

    yield directory.deployments
    left = directory.deployments()
    for name in left:
        removal.remove(name)
    assert not left


def asking(client, factors=(-2,)):
    def ask(number):
        x = floats(4, seed=number)
        y = client.infer("model", {"x": x}, timeout=60)["y"]
        assert any(np.array_equal(y, factor * x) for factor in factors)

    return ask


def processes(client):
    status = client.status()
    return {psutil.Process(each["pid"]) for each in (status["gateway"], *status["workers"])}


def test_traffic_outlives_the_coordinator_and_the_next_one_adopts_the_workers(tmp_path, ray_address):
    add_model(tmp_path / "models", "model", CHAIN)
    tflite_file(tmp_path, accumulator(False)).rename(tmp_path / "models" / "sum.tflite")
    line = "serve", tmp_path / "models", "--ray", ray_address, "--grpc-port", 0, "--allow-model-control"
    one = {"x": np.float32([1])}
    with running(*line) as first, dinfer.Client(first.address) as client:
        family = processes(client)
        assert client.infer("sum", one, sequence="s")["y"].item() == 49
        with steady_load(asking(client, (-2, 2)), threads=2) as load:
            first.kill()
            first.wait()
            load.goes_on()
            with pytest.raises(
                UnavailableError, match=r"'models' has lost its coordinator, but .* other ports"
            ):
                dinfer.serve(tmp_path / "models", deployment="models", max_queue=7)
            add_model(tmp_path / "models", "model", CHAIN.replace("Neg", "Identity"), version=2)
            add_model(tmp_path / "models", "model", CHAIN.replace("Add(a, a)", "Sqrt(a)"), version=3)
            # What serves is not tried again, since its checks may be for a version that is yet to come.
            (tmp_path / "models" / "sum.dinfer.yaml").write_text("checks: [{inputs: one, outputs: one}]")
            (tmp_path / "models" / "one").write_text("1")
            with running(*line, stderr=subprocess.PIPE) as second:
                (problem,) = (each["problem"] for each in client.status()["models"] if each["problem"])
                assert "nothing but NaN on made-up inputs, which version 1 answers" in problem
                assert (second.address, processes(client)) == (first.address, family)
                asking(client, (2,))(0)
                assert client.infer("sum", one, sequence="s")["y"].item() == 64

                def held():
                    found = (each for w in client.status()["workers"] for each in w["partitions"])
                    return sorted((each["model"], each["version"]) for each in found)

                wait_until(lambda: held() == [("model", "2"), ("sum", "1")])
                (worker,) = (w for w in client.status()["workers"] if w["backend"] == "onnxruntime")
                psutil.Process(worker["pid"]).kill()
                wait_until(lambda: client.status()["replacements"] == 1, 60)
                family = processes(client)
                load.end()
                assert command("stop models").out == "Stopped models\n"
                assert second.wait(30) == 0
                assert "Adopting 2 workers and 1 gateway" in second.stderr.read()
    wait_until(lambda: not any(map(is_alive, family)))


def test_a_language_model_is_adopted_unless_its_template_has_changed(tmp_path, ray_address):
    folder = export(tmp_path / "tiny-0.5", "merged", blocks=2)
    judge, template = Judge(folder), folder / "chat_template.jinja"

    def write(word):
        template.write_text(word + " {{ messages[0].content }}")

    def answers_with(word):
        asked = {"model": "tiny-0.5", "messages": [{"role": "user", "content": "Hello"}]}
        answer = client.chat.completions.create(**asked, max_tokens=12, temperature=0)
        return answer.choices[0].message.content == judge.text(f"{word} Hello", 12)

    write("first")
    line = "serve", folder, "--generate", "--stages", 2, "--watch", "--ray", ray_address, "--grpc-port", 0
    with (
        running(*line) as first,
        dinfer.Client(first.address) as watcher,
        official_client(first.ready["http_address"]) as client,
    ):
        family = processes(watcher)
        first.kill()
        first.wait()
        assert answers_with("first")
        with running(*line) as second:
            assert answers_with("first")
            assert processes(watcher) == family
            write("second")
            wait_until(lambda: answers_with("second"), 60)
            second.kill()
        write("third")
        with running(*line):
            assert answers_with("third")


def test_a_detached_coordinator_is_restarted_and_deployments_do_not_meet(tmp_path, ray_address, deployments):
    model = onnx_file(tmp_path, CHAIN)
    started = run(
        "serve", model.name, "--ray", ray_address, "--grpc-port", 0, "--detach", "--json", cwd=tmp_path
    )
    assert (started.returncode, "Planning model" in started.stderr) == (0, True), started.stderr
    ready = json.loads(started.stdout)
    assert (ready["deployment"], ready["gateways"]) == ("model", [ready["address"]])
    with (
        running("serve", model, "--ray", ray_address, "--grpc-port", 0) as second,
        dinfer.Client(ready["address"]) as client,
        dinfer.Client(second.address) as other,
    ):
        assert not processes(client) & processes(other)
        assert "'model', 'model-2'; name the one" in command("stop").err
        assert "it has 'model', 'model-2'" in command("stop absent").err
        assert "is running already" in command(f"serve {model} --detach --deployment model").err

        import ray

        loaded_at = client.status()["models"][0]["loaded_at"]
        coordinator = ray.get_actor("coordinator", "dinfer/1/model")
        psutil.Process(ray.get(coordinator.__ray_call__.remote(lambda _: psutil.Process().pid))).kill()
        psutil.Process(client.status()["workers"][0]["pid"]).kill()
        asking(client)(0)  # it waits for the next coordinator to replace that worker
        wait_until(lambda: command(f"status --check -u {ready['address']}").status == 0)
        events = [event["text"] for event in client.status()["events"]]
        assert events[:2] == ["Loaded version 1 of model.", "A new coordinator has taken over."]
        assert client.status()["models"][0]["loaded_at"] == loaded_at

        psutil.Process(lost := other.status()["gateway"]["pid"]).kill()
        wait_until(lambda: command(f"status -u {second.address}").status == 0, 60)
        assert wait_until(lambda: other.status()["models"])[0]["ready"]
        assert other.status()["gateway"]["pid"] != lost
        assert other.status()["events"][0]["text"] == "Loaded version 1 of model."

        family = processes(client)
        assert command("stop model").status == 0
        wait_until(lambda: not any(map(is_alive, family)))
        asking(other)(0)
        assert deployments() == ["model-2"]


def test_a_deployment_of_another_dinfer_is_not_adopted_but_can_be_stopped(tmp_path, deployments):
    import ray

    @ray.remote(num_cpus=0)
    class Gateway:
        def stop(self):
            (tmp_path / "drained").touch()

    ray.get(
        Gateway.options(name="gateway 1", namespace="dinfer/1/old", lifetime="detached")
        .remote()
        .__ray_ready__.remote()
    )
    with pytest.raises(UnavailableError, match="still running with another version of dinfer"):
        dinfer.serve(onnx_file(tmp_path, CHAIN), deployment="old")
    assert command("stop").out == "Stopped old\n"
    assert (tmp_path / "drained").exists()
    wait_until(lambda: not deployments())


def test_a_detached_start_that_fails_says_why_and_leaves_nothing(tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    result = command(f"serve {tmp_path}/broken.onnx --detach --grpc-port 0")
    assert (result.status, "broken.onnx" in result.err) == (1, True)
    assert command("stop").err == "dinfer: This Ray has no deployment.\n"


def test_a_start_that_waits_for_a_device_is_ended_by_stop(tmp_path, deployments, monkeypatch, caplog):
    from dinfer.serving.coordinator.ray import actors

    monkeypatch.setattr(actors, "cluster", lambda real=actors.cluster: replace(real(), may_grow=True))
    with ThreadPoolExecutor(2) as pool:
        start = pool.submit(
            dinfer.serve,
            onnx_file(tmp_path, CHAIN),
            backends="mock",
            resources={"mock.npu": 1},
            deployment="model",
        )
        wait_until(lambda: start.done() or "Waiting for Ray to add" in caplog.text, 60)
        stop = pool.submit(command, "stop")
        with pytest.raises(UnavailableError, match="'model' has been stopped"):
            start.result(20)  # `stop` would use force after 40 s
        assert stop.result().status == 0
    assert not deployments()


def test_ctrl_c_during_a_detached_start_leaves_nothing(tmp_path, deployments, monkeypatch):
    def interrupt(record):
        if record.getMessage().startswith("Planning"):
            raise KeyboardInterrupt

    monkeypatch.setattr("dinfer.serving.coordinator.ray.gateways.log_again", interrupt)
    result = command(f"serve {onnx_file(tmp_path, CHAIN)} --detach --grpc-port 0")
    assert (result.status, result.out) == (0, "")
    wait_until(lambda: not deployments(), 5)


def test_stop_frees_a_standalone_worker_when_the_coordinator_is_gone(tmp_path, ray_address):
    model = onnx_file(tmp_path, "(float[4] x) => (float[4] y) { y = Add(x, x) }")
    line = "serve", model, "--ray", ray_address, "--grpc-port", 0, "-c", "mock"
    with (
        closing(Worker(BackendChoice("mock", "mock"), "127.0.0.1", 0, "t", WorkerSettings())) as worker,
        closing(WorkerClient(worker.address, "t", standalone=True)) as client,
        running(*line, "--remote", worker.address, env={"DINFER_CONTROL_TOKEN": "t"}) as server,
    ):
        server.kill()
        server.wait()
        assert client.describe().partitions
        assert command("stop").status == 0
        assert not client.describe().partitions


def test_the_only_gateway_is_replaced_on_its_ports_if_it_dies_or_freezes(tmp_path, caplog, shorten):
    shorten(timers.GATEWAY_PROBE, 1)
    with (
        dinfer.serve(onnx_file(tmp_path, CHAIN), replicas=1) as server,
        dinfer.Client(server.address) as client,
    ):
        assert server.deployment is None
        for count, ending in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
            lost = psutil.Process(client.status(timeout=float("inf"))["gateway"]["pid"])
            lost.send_signal(ending)
            wait_until(lambda: caplog.text.count(f"gateway at {server.address} has taken over") == count, 60)  # noqa: B023
            wait_until(lambda: command(f"status -u {server.address}").status == 0)
            wait_until(lambda: not is_alive(lost))  # noqa: B023
        with dinfer.Client(server.address) as client:
            asking(client)(0)
            assert (server.gateways, client.status()["replacements"]) == ([server.address], 0)


def test_a_server_with_no_name_ends_if_it_cannot_have_a_gateway(tmp_path, monkeypatch, shorten):
    shorten(timers.NO_GATEWAY, 1)
    with (
        dinfer.serve(onnx_file(tmp_path, CHAIN), replicas=1) as server,
        dinfer.Client(server.address) as client,
    ):
        monkeypatch.setattr("dinfer.serving.coordinator.ray.gateways.RayGateways.nodes", lambda _: [])
        psutil.Process(client.status()["gateway"]["pid"]).kill()
        with pytest.raises(UnavailableError, match="has died"):
            server.wait()


def test_what_cannot_be_had_is_refused(tmp_path):
    model = onnx_file(tmp_path, CHAIN)
    with pytest.raises(UnavailableError, match="2 gateways, each on its own node, but this Ray has 1"):
        dinfer.serve(model, gateways=2)
    with pytest.raises(
        UnavailableError, match="1 gateway, each on its own node with 1 'edge', but this Ray has 0"
    ):
        dinfer.serve(model, resources={"gateway.edge": 1})
    with pytest.raises(UsageError, match="letters, digits"):
        dinfer.serve(model, deployment="a b")
    for flags in ("--detach", "--gateways=2", "--deployment=x"):
        result = run("serve", model, flags)
        assert (result.returncode, "--ray ADDRESS" in result.stderr) == (2, True)
