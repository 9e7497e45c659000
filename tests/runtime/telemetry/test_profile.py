"""`Model.profile` in this process, and its three views."""

import contextlib
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dinfer
from dinfer.backend import BackendError, UsageError
from dinfer.cli.views.profile import print_profile
from dinfer.runtime.telemetry.profile import Profile, Recorder
from dinfer.runtime.telemetry.spans import Span
from dinfer.testing import inject
from dinfer_workers.backends.reference.backend import ReferenceWorkload
from tests.runtime.telemetry.traces import check_trace
from tests.runtime.test_state import accumulator
from tests.support.models import onnx_file, tflite_file

CHAIN = "(float[N] x) => (float[N] y) { a = Sin(x) b = Add(a, x) c = Cos(b) y = Neg(c) }"
X = {"x": np.zeros(100, np.float32)}


@pytest.fixture
def model(tmp_path):
    with dinfer.load(
        onnx_file(tmp_path, CHAIN), backends="mock,reference", keep_slivers=True, options={"mock.layer_ms": 2}
    ) as m:
        yield m


def layers_of(summary):
    return [[layer["name"] for layer in partition["layers"]] for partition in summary["partitions"]]


def test_it_gathers_the_runs_made_meanwhile_and_no_others(model):
    model.run(X)
    with model.profile(layers=True) as profile:
        for _ in range(3):
            assert model.run(X)["y"].tolist() == [-1] * 100
    model.run(X)
    summary = json.loads(json.dumps(profile.to_json(), allow_nan=False))
    assert (summary["format"], summary["version"], summary["requests"]["count"]) == ("dinfer-profile", 1, 3)
    assert [(p["backend"], p["run"]["count"], p["queue"]["count"]) for p in summary["partitions"]] == [
        ("reference", 3, 3), ("mock", 3, 3), ("reference", 3, 3),
    ]  # fmt: skip
    assert layers_of(summary) == [["a"], ["b"], ["c", "y"]]
    assert 6 <= summary["partitions"][1]["run"]["total_ms"] < summary["requests"]["total_ms"]
    assert {
        (c["tensor"], c["source"], c["destination"], c["way"], c["total_bytes"]) for c in summary["memcopies"]
    } == {
        (tensor, source, destination, "local", 1200)
        for tensor, source, destination in [
            ("x", None, 0),
            ("x", None, 1),
            ("a", 0, 1),
            ("b", 1, 2),
            ("y", 2, None),
        ]
    }


def test_the_trace_of_concurrent_runs_nests_and_has_an_arrow_for_each_memcopy(model):
    with model.profile(layers=True, counter_period=0.005) as profile, ThreadPoolExecutor(4) as pool:
        list(pool.map(model.run, [X] * 12))
    trace = profile.to_chrome_trace()
    slices, arrows = check_trace(trace)
    kinds = Counter(each["cat"] for each in slices)
    assert [kinds[kind] for kind in ("request", "run", "queue", "layer", "memcopy")] == [12, 36, 36, 48, 60]
    assert all(source["args"]["request"] == copy["args"]["request"] for source, copy in arrows)
    assert Counter((source["name"], copy["name"]) for source, copy in arrows) == {
        ("model", "x"): 24, ("partition 0", "a"): 12, ("partition 1", "b"): 12, ("partition 2", "y"): 12,
    }  # fmt: skip
    names = [
        e["args"]["name"].partition(" (")[0] for e in trace["traceEvents"] if e["name"] == "process_name"
    ]
    assert names == ["caller", "stage 0: reference", "stage 1: mock"]
    busy = [e["args"] for e in trace["traceEvents"] if e["name"] == "MockCounters: busy (microseconds)"]
    assert list(busy[-1]) == ["core 0", "core 1", "core 2", "core 3"]
    assert sum(busy[0].values()) == 0 < 12 * 2000 <= sum(busy[-1].values())


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["run", "layer", "queue", "memcopy", "request"]),
            *[st.integers(0, 2)] * 2,
            *[st.integers(0, 900)] * 2,
        ),
        max_size=30,
    )
)
def test_any_times_give_a_valid_trace(drawn):
    """As from engines and clocks that disagree."""
    recorder = Recorder("m", ["b"], True, 300)
    recorder.add_request(
        [
            Span(
                kind,
                "n",
                str(host),
                None if kind == "request" else 0,
                request,
                start,
                start + length,
                source="0",
                source_partition=0,
                sent_ns=length,
            )
            for kind, host, request, start, length in drawn
        ]
    )
    slices, _ = check_trace(Profile(recorder).to_chrome_trace())
    assert sum(each["cat"] != "layer" for each in slices) == sum(kind != "layer" for kind, *_ in drawn)


def test_a_sequence_goes_on_into_a_profile_and_out_of_it(tmp_path):
    for backend, layers in [("litert", []), ("reference", ["new", "y"])]:
        with dinfer.load(tflite_file(tmp_path, accumulator(False)), backends=backend) as model:
            answers = [model.run({"x": [1]}, sequence="a")["y"].item()]
            with model.profile(layers=True) as profile:
                answers.append(model.run({"x": [1]}, sequence="a")["y"].item())
            assert [*answers, model.run({"x": [1]}, sequence="a")["y"].item()] == [49, 64, 81]
        assert layers_of(profile.to_json()) == [layers]


@pytest.mark.parametrize("at_entry", [True, False])
def test_a_broken_hook_costs_only_the_layer_times(model, monkeypatch, caplog, at_entry):
    @contextlib.contextmanager
    def timed(self, _inputs, _record):
        if not at_entry:
            yield self
        raise OSError("no room")

    monkeypatch.setattr(ReferenceWorkload, "timed", timed)
    with model.profile(layers=True) as profile:
        assert model.run(X)["y"].tolist() == [-1] * 100
    assert (model.degraded, layers_of(profile.to_json())) == ({}, [[], [], []])
    assert "Layers cannot be timed: no room" in caplog.text


def test_a_partition_on_its_fallback_still_has_layer_times(tmp_path):
    with (
        inject("mock") as faults,
        dinfer.load(onnx_file(tmp_path, CHAIN), backends="mock,reference", keep_slivers=True) as model,
    ):
        faults.add("execute", error=BackendError("gone"))
        with model.profile(layers=True) as profile:
            model.run(X)
        assert list(model.degraded) == [1]
    assert layers_of(profile.to_json()) == [["a"], ["b"], ["c", "y"]]


def test_refusals_leave_nothing_running(model):
    for period in (-1, 1e-5, float("nan"), float("inf"), "1"):
        with pytest.raises(UsageError, match="from 1 ms to a day"), model.profile(counter_period=period):
            pass
    refusal = "mock refused these counters: it reads `busy` at most every 5 ms"
    with pytest.raises(BackendError, match=refusal), model.profile(counter_period=0.001):
        pass
    with (
        model.profile(counter_period=1),
        pytest.raises(UsageError, match="profiled already"),
        model.profile(),
    ):
        pass
    assert "dinfer-counters" not in [thread.name for thread in threading.enumerate()]


def test_past_its_limit_it_counts_whole_requests(model, monkeypatch, capsys):
    monkeypatch.setattr("dinfer.runtime.telemetry.profile.MAX_SPANS", 30)
    with model.profile() as profile:
        for _ in range(5):
            model.run(X)
    print_profile(summary := profile.to_json())
    assert [summary["requests"]["count"], summary["partitions"][2]["run"]["count"]] == [2, 2]
    assert "Left out: 3 requests" in capsys.readouterr().out


def test_the_table(model, capsys):
    with model.profile(layers=True, counter_period=1) as profile:
        print_profile(profile.to_json())
        assert capsys.readouterr().out == "No request ran during the profile.\n"
        model.run(X)
    summary = profile.to_json()
    summary["partitions"][1]["layers"][0] |= {"name": "[red]\x1b[2J"}
    summary["partitions"][1]["layers"][0]["time"]["total_ms"] = 1e6
    print_profile(summary, most_layers=1)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for start, end in [
        (f"1 mock 1 {summary['partitions'][1]['run']['mean_ms']:.3f}", ""),
        ("0 -> 1 local 400 B", " a"),
        ("1 Add", " [red]\\x1b[2J"),
        ("These are the slowest 1 of 4 layers.", ""),
        ("stage 0: reference Runtime: inferences run", " 0 1"),
    ]:
        assert any(row.startswith(start) and row.endswith(end) for row in rows), (start, rows)
