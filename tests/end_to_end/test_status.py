"""What `dinfer status` and the page tell whoever is on call."""

import hashlib
import json
import re
import shutil
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton

import dinfer
from dinfer import timers
from tests.support.browser import browser, page  # noqa: F401
from tests.support.command import command
from tests.support.models import onnx_model
from tests.support.pipelines import add_ensemble, add_python_model, ensemble, step
from tests.support.processes import DINFER, run, running, wait_until
from tests.support.repositories import put, rows, scaler

SECRET = 987654321
TENSORS = (
    """input { name: "x" data_type: TYPE_INT64 dims: 1 } output { name: "y" data_type: TYPE_INT64 dims: 1 }"""
)
LOOKUP = "(int64[n] x) => (float[n] y) { y = Gather(table, x) }"


@pytest.fixture(scope="module")
def server(shared):
    add_python_model(shared.folder, "coded", TENSORS, "y = x if x[0] < 9 else {}[f'word{x[0]}']")
    add_ensemble(shared.folder, "piped", ensemble(TENSORS, step("coded", "x", "y")))
    lookup = onnx_model(LOOKUP, table=np.float32([1, 2])).SerializeToString()
    put(shared.folder, {"lookup.onnx": lookup, "m/1/model.onnx": scaler(1), "m/dinfer.yaml": "stages: 3"})
    return shared.load()


@pytest.fixture(scope="module")
def client(server):
    with dinfer.Client(server.address) as opened:
        yield opened


def model(client, name, among="models"):
    return next(each for each in client.status()[among] if each["name"] == name)


def fail(client, name, x, times=1):
    for _ in range(times):
        with pytest.raises(dinfer.Error, match=str(SECRET)):
            client.infer(name, {"x": np.int64([x])})


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=30) as reply:
        return reply.read().decode()


def test_versions_have_their_hash_their_events_and_their_counts_after_they_go(shared, server, client):
    def load(flags=""):
        assert command(f"load m -u {server.address} {flags}").status == 0
        return client.status()["events"][-1]["text"]

    client.infer("m", rows())
    first = model(client, "m")
    assert first["sha256"] == hashlib.sha256(scaler(1)).hexdigest()
    assert (
        0 < first["load_seconds"] < 120 > time.time() - datetime.fromisoformat(first["loaded_at"]).timestamp()
    )
    printed = command(f"status -u {server.address}").out
    assert first["sha256"][:12] in printed
    assert "m: Made 1 of the 3 stages asked for: the model has no more layers" in printed

    put(shared.folder, {"m/2/model.onnx": scaler(2)})
    assert load() == "Loaded version 2 of m in place of 1."
    assert [model(client, "m", "removed")[key] for key in ("version", "succeeded")] == ["1", 1]
    assert 'dinfer_requests_total{model="m",status="OK",version="1"} 1.0' in get(
        server.http_address, "/metrics"
    )
    assert load("--version 1") == "Rolled m back from version 2 to 1."
    assert (model(client, "m")["succeeded"], model(client, "m", "removed")["version"]) == (1, "2")
    assert command(f"status --check -u {server.address}").status == 0
    client.unload("m")
    client.load("m")
    assert model(client, "m")["succeeded"] == 0


def test_a_model_is_failing_by_its_own_faults_or_if_it_answers_nothing_and_no_value_is_shown(
    shared, server, client
):
    fail(client, "lookup", SECRET, times=9)
    assert model(client, "lookup")["state"] == "ready"
    fail(client, "lookup", SECRET)
    assert [model(client, "lookup")[key] for key in ("state", "error_rate")] == ["failing", 1]
    client.infer("lookup", {"x": np.int64([0])})
    assert [model(client, "lookup")[key] for key in ("state", "error_rate")] == ["ready", 0]

    for _ in range(3):
        client.infer("piped", {"x": np.int64([1])})
    fail(client, "piped", SECRET)
    with pytest.raises(dinfer.Error):
        client.infer("coded", {"wrong": np.int64([1])})
    coded = model(client, "coded")
    assert (coded["state"], coded["ready"], coded["error_rate"]) == ("failing", True, 0.25)
    assert coded["sha256"] == hashlib.sha256((shared.folder / "coded/1/model.py").read_bytes()).hexdigest()
    assert coded["last_error"]["text"] == "The Python model 'coded' failed in execute: KeyError."
    checked = command(f"status --check --json -u {server.address}")
    assert checked.status == 1
    assert [each["subject"] for each in json.loads(checked.out)["problems"]] == ["coded 1", "piped 1"]
    assert "coded 1: 1 of 4 requests failed" in command(f"status --check -u {server.address}").out
    metrics = get(server.http_address, "/metrics")
    assert 'dinfer_model_failing{model="coded",version="1"} 1.0' in metrics
    assert str(SECRET) not in checked.out + metrics + get(server.http_address, "/status.json")


def test_a_check_fails_if_there_is_no_server():
    checked = command("status --check --json -u 127.0.0.1:1")
    assert (checked.status, json.loads(checked.out)["problems"][0]["subject"]) == (1, "server")


@pytest.mark.skipif(run("--mount", "true", command="unshare").returncode != 0, reason="it needs root")
def test_on_a_full_disk_a_strict_server_says_why_it_is_not_ready_and_recovers(tmp_path, shorten, page):  # noqa: F811
    from playwright.sync_api import expect

    shorten(timers.FAILING, 3)
    shorten(timers.WATCH, 0.1)
    folder = put(tmp_path, {"m/1/model.onnx": scaler(1), "<b>bad/1/model.onnx": b"<html>"})
    # Ray's folder needs a short path.
    mount = "--mount", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs /mnt && exec "$@"', "sh", DINFER
    flags = "--watch", "--strict-readiness", "--replicas", 1, "--grpc-port", 0
    with (
        running(*mount, "serve", folder, *flags, command="unshare", env={"TMPDIR": "/mnt"}) as server,
        dinfer.Client(server.address) as client,
        triton.InferenceServerClient(server.address) as probe,
    ):
        page.goto(f"http://{server.ready['http_address']}/")
        assert not probe.is_server_ready()
        shutil.rmtree(folder / "<b>bad")
        wait_until(probe.is_server_ready)

        for _ in range(10):
            with pytest.raises(dinfer.Error):
                client.infer("m", {"<img src=x>": np.float32([1])})
        assert model(client, "m")["state"] == "failing"
        expect(page.locator("#models")).to_contain_text("no input '<img src=x>'", timeout=30_000)
        (worker,) = client.status()["workers"]
        process = psutil.Process(worker["pid"])
        wait_until(
            lambda: (
                client.status()["workers"][0]["memory_bytes"] == pytest.approx(process.memory_info().rss, 0.1)
            )
        )
        (used,) = re.findall(
            r"\ndinfer_worker_cpu_seconds_total\S+ (.*)", get(server.ready["http_address"], "/metrics")
        )
        assert 0 < float(used) <= sum(process.cpu_times()[:4])

        filler = Path(f"/proc/{server.pid}/root/mnt/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(32 << 20))
        process.kill()
        expect(page.locator("#problems")).to_contain_text("at once. The disk of /mnt on", timeout=60_000)
        assert not probe.is_server_ready()
        filler.unlink()
        expect(page.locator("#health")).to_have_text("healthy", timeout=60_000)
        events = ["has taken over", "Cannot replace", "Lost the worker", "Cannot load version 1 of <b>bad"]
        expect(page.locator("#events tr")).to_contain_text(events)
        assert probe.is_server_ready()
