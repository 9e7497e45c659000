"""Profiles, counters and the timeline of a real `dinfer worker`, whose clock is wrong."""

import contextlib
import subprocess
import time
from collections import Counter

import numpy as np
import pytest

from dinfer.backend import BackendError
from dinfer.backend.registry import installed
from dinfer.compiler.planner.settings import Constraints
from dinfer.errors import LimitError, TokenError
from dinfer.ir.dialects.files import read_model
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.telemetry_client import TelemetryClient
from dinfer.runtime.wire.tokens import user_token
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.serving.runner import open_runner
from dinfer_workers.captures import MAX_CAPTURES
from tests.runtime.telemetry.traces import check_trace, end
from tests.runtime.test_state import accumulator
from tests.support.models import onnx_file, tflite_file
from tests.support.processes import running, wait_until

AHEAD_NS = 3600 * 10**9
# Python and the core both read the clock through the C library.
WRONG_CLOCK = f"""#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {{
    int status = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += {AHEAD_NS // 10**9};
    return status;
}}"""
CHAIN = "(float[N] x) => (float[N] y) { a = Sin(x) b = Add(a, a) y = Cos(b) }"
X = {"x": np.zeros(4, np.float32)}
LOADED, UNLOADED, BACKENDS, INFERENCES, ALLOCATIONS, COPIES, BUSY = range(7)


def in_order(backends):
    return LoadSettings(backends=backends, constraints=Constraints(keep_slivers=True))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "clock.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=WRONG_CLOCK, text=True, check=True
    )
    flags = ["-c", "npu=mock", "-O", "npu.ops=Add", "-O", "npu.layer_ms=2", "--allow-fault-injection"]
    with running("worker", *flags, "--listen", "127.0.0.1:0", env={"LD_PRELOAD": str(library)}) as worker:
        yield worker.address


@pytest.fixture(scope="module")
def runner(address):
    with open_runner([address]) as runner:
        yield runner


@pytest.fixture
def model(runner, tmp_path):
    graph = read_model(onnx_file(tmp_path, CHAIN))
    with runner.load(graph, "chain", in_order("npu,reference")) as model:
        yield model


@pytest.fixture
def client(address):
    with contextlib.closing(TelemetryClient(address, user_token())) as client:
        yield client


@pytest.fixture
def describe(address):
    with contextlib.closing(WorkerClient(address, user_token(), standalone=True)) as worker:
        yield worker.describe


def test_a_profile_puts_every_worker_on_one_clock(model):
    with model.profile(layers=True, counter_period=0.01) as profile:
        model.run(X)
        model.run({"x": np.zeros(100_000, np.float32)})
    summary, (slices, arrows) = profile.to_json(), check_trace(profile.to_chrome_trace())
    offsets = {worker["name"].rpartition(" ")[2]: worker["clock_offset_ns"] for worker in summary["workers"]}
    assert offsets == {"caller": 0, "reference": 0, "npu": pytest.approx(AHEAD_NS, abs=1e9)}
    assert [[layer["name"] for layer in p["layers"]] for p in summary["partitions"]] == [["a"], ["b"], ["y"]]
    assert {(c["way"], c["total_bytes"]) for c in summary["memcopies"] if c["tensor"] == "b"} == {
        ("inline", 16), ("shared_memory", 400_000),
    }  # fmt: skip
    requests, error = [each for each in slices if each["cat"] == "request"], 1e6
    assert all(requests[0]["ts"] - error < each["ts"] < end(requests[1]) + error for each in slices)
    assert len({each["pid"] for each in slices}) == 3
    assert len(arrows) >= 4  # the rest depend on the offset's error
    copies = next(counter for counter in summary["counters"] if counter["name"] == "copies")["samples"]
    assert copies[-1]["values"][0] - copies[0]["values"][0] == 4
    assert copies[0]["ms"] * 1000 < requests[0]["ts"] + error


def test_the_worker_reports_each_partitions_totals(model, describe):
    model.run(X)
    model.run(X)
    (partition,) = describe().partitions
    assert (partition.runs, partition.failures, partition.boundary_bytes) == (2, 0, 32)
    assert partition.compute_ns >= 4e6
    assert partition.queue_ns > 0


def test_a_sequence_on_a_worker_ends_and_its_id_starts_fresh(runner, tmp_path, describe):
    graph = read_model(tflite_file(tmp_path, accumulator(False)))
    with runner.load(graph, "sum", in_order("npu,litert")) as model:
        for _ in range(2):
            assert [model.run({"x": [1]}, sequence=7)["y"].item() for _ in range(2)] == [49, 64]
            assert describe().live_sequences == 1
            model.end_sequence(7)
            wait_until(lambda: describe().live_sequences == 0)


def test_the_directory_has_the_runtimes_counters_and_then_the_backends(client):
    assert [(each.category, each.name, each.unit, each.cores) for each in client.counters()] == [
        ("Runtime", "networks loaded", "", 1),
        ("Runtime", "networks unloaded", "", 1),
        ("Runtime", "backends registered", "", 1),
        ("Runtime", "inferences run", "", 1),
        ("MockCounters", "allocations", "", 1),
        ("MockCounters", "copies", "", 1),
        ("MockCounters", "busy", "microseconds", 4),
    ]


def test_the_runtime_counts_networks_and_inferences(runner, client, tmp_path):
    two_parts = "(float[N] x) => (float[N] y) { a = Add(x, x) b = Sin(a) y = Add(b, b) }"
    graph, capture = read_model(onnx_file(tmp_path, two_parts)), client.capture()
    capture.select([LOADED, UNLOADED, BACKENDS, INFERENCES], 60)
    with runner.load(graph, "two", in_order("npu,reference")) as model:
        for _ in range(3):
            model.run(X)
    capture.close()
    first, last = (np.ravel(list(sample.values.values())) for sample in capture.buffer.take().samples)
    assert (list(last - first), last[BACKENDS]) == ([1, 1, 0, 3], len(installed()))


@pytest.mark.parametrize("off", [([COPIES], 0), ([], 0.01)], ids=["period 0", "no ids"])
def test_counters_and_the_timeline_are_switched_separately(model, client, off):
    capture, samples = client.capture(), []
    capture.select([COPIES, BUSY], 0.01)
    model.run(X)
    with pytest.raises(BackendError, match="npu refused these counters: it reads `busy` at most every 5 ms"):
        capture.select([BUSY], 0.001)
    assert not capture.buffer.take().spans
    wait_until(lambda: samples.extend(capture.buffer.take().samples) or len(samples) >= 3)
    assert all(list(map(len, sample.values.values())) == [1, 4] for sample in samples)
    assert samples[0].time_ns < samples[1].time_ns < samples[2].time_ns
    assert samples[0].time_ns == pytest.approx(time.time_ns() + AHEAD_NS, abs=100e9)

    capture.switch_timeline(True)
    capture.select(*off)
    capture.buffer.take()
    model.run(X)
    capture.switch_timeline(True, layers=True)
    model.run(X)
    capture.switch_timeline(False)
    model.run(X)
    capture.close()
    batch = capture.buffer.take()
    assert Counter(span.kind for span in batch.spans) == {"queue": 2, "run": 2, "layer": 1, "profiler": 2}
    assert (batch.samples, batch.dropped) == ([], 0)


def test_a_client_that_goes_away_switches_its_capture_off(client, address, describe):
    other = TelemetryClient(address, user_token())
    other.capture().select([COPIES], 0.001)
    with contextlib.closing(client.capture()) as capture:
        with pytest.raises(BackendError, match="at most every 5 ms"):  # the backend has one period for all
            capture.select([BUSY], 1)
        assert describe().captures == 2
        other.close()
        wait_until(lambda: describe().captures == 1)
        capture.select([BUSY], 1)


def test_captures_are_limited_and_need_the_token(client, address):
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_CAPTURES):
            stack.enter_context(contextlib.closing(client.capture())).switch_timeline(True)
        with pytest.raises(LimitError, match="at most 16 captures"):
            stack.enter_context(contextlib.closing(client.capture())).switch_timeline(True)
        stranger = stack.enter_context(contextlib.closing(TelemetryClient(address, "wrong")))
        with pytest.raises(TokenError):
            stack.enter_context(contextlib.closing(stranger.capture())).switch_timeline(True)
