import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dinfer.tools.loadtest import report_files
from tests.support.command import command
from tests.tools.loadtest.runs import loadtest, made_up_report, made_up_step

VERSION_1 = Path(__file__).with_name("report-version-1.json")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(**reports):
    for name, report in reports.items():
        Path(f"{name}.json").write_text(report)


def merged(flags=""):
    return command(f"loadtest --merge . --json {flags}")


def test_real_shards_add_up(server):
    shards = [loadtest(server, f"--out new/folder/{name}.json").json for name in "ab"]
    assert sorted(path.name for path in Path("new/folder").iterdir()) == ["a.json", "b.json"]
    assert json.loads(Path("new/folder/a.json").read_text()) == shards[0]
    whole = command("loadtest --merge new/folder --shards 2 --json").json
    assert whole["requests"] == len(server.requests)
    assert whole["latency_ms"]["max"] == max(shard["latency_ms"]["max"] for shard in shards)


def test_merged_percentiles_are_those_of_all_the_requests():
    rng = np.random.default_rng(0)
    quick, slow = rng.lognormal(1, 0.5, 9000), rng.lognormal(5, 0.5, 1000)
    save(a=made_up_report(made_up_step(quick)), b=made_up_report(made_up_step(slow)))
    latency_ms = merged().json["latency_ms"]
    assert latency_ms == json.loads(made_up_report(made_up_step([*quick, *slow])))["latency_ms"]
    assert latency_ms["mean"] == pytest.approx(np.mean([*quick, *slow]), abs=1e-3)
    for percentile in (50, 95, 99, 99.9):
        exact = np.sort([*quick, *slow])[round(percentile * 100) - 1]
        assert latency_ms[f"p{percentile}"] == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(("later", "throughput", "overlap"), [(0, 60, 1), (5, 40, 0.333), (100, 30, 0)])
def test_throughput_is_over_the_time_when_any_shard_ran(later, throughput, overlap):
    save(a=made_up_report(made_up_step([1] * 300)), b=made_up_report(made_up_step([1] * 300, start=later)))
    result = merged()
    (step,) = result.json["steps"]
    assert (step["throughput"], step["overlap"], step["concurrency"]) == (throughput, overlap, 8)
    assert ("ran together for only" in result.err) == (overlap < 1)


def test_no_shard_counts_twice():
    first = made_up_report(made_up_step([1] * 10))
    save(a=first, copy=json.dumps(json.loads(first), indent=2, sort_keys=True), other='{"format": "other"}')
    save(b=made_up_report(made_up_step([2] * 5)))
    once = merged("--out whole.json").json
    assert once["requests"] == 15
    assert merged("--merge copy.json --merge whole.json --shards 2").json == once


def test_reports_are_found_in_a_log(monkeypatch):
    first, second = (made_up_report(made_up_step([1] * count)) for count in (3, 4))
    log = f'starting {{\n{first}\n{{"level": "info"}}\n[pod/load-1/main] 2026-01-01T00:00:00Z {second}\r\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\n" + log.encode())))
    assert command("loadtest --merge - --shards 2 --json").json["requests"] == 7


def test_it_waits_for_shards_to_appear(monkeypatch):
    report = made_up_report(made_up_step([1]))
    arrivals = iter([{"a": made_up_report(made_up_step([1]))}, {"b": report[:200]}, {"b": report}])
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: save(**next(arrivals)))
    monkeypatch.setattr(report_files, "time", clock)
    assert merged("--shards 2 --wait 60").json["requests"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--shards 3 --wait 0.01", "Expected 3 shards in ., but found 2 after 0.01 s."),
        ("--shards 1 --wait 600", "but found 2. Are some left from an earlier run?"),
        ("--merge missing.json", "Cannot read missing.json"),
        ("--merge other.json", "other.json holds no report"),
    ],
)
def test_the_wrong_reports_are_refused(flags, words):
    save(a=made_up_report(made_up_step([1])), b=made_up_report(made_up_step([1])), other="{}")
    result = merged(flags)
    assert (result.status, result.out) == (1, "")
    assert words in result.err


def test_an_empty_folder_is_an_error():
    assert "There is no report in ." in merged().err


@pytest.mark.parametrize("unlike", [{"model": "n"}, {"levels": (5,)}, {"mode": "poisson"}, {"inputs": ()}])
def test_unlike_runs_are_refused(unlike):
    save(a=made_up_report(made_up_step([1])), b=made_up_report(made_up_step([1]), **unlike))
    result = merged()
    assert result.status == 1
    assert f"Cannot merge unlike runs: a.json has {next(iter(unlike))} " in result.err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ('"mode": "', '"mode": "half-', "is unknown"),
        ('"held_back": 0', '"held_back": -1', "damaged"),
        ('"histogram": "HIST', '"histogram": "MIST', "a histogram cannot be decoded"),
        ('"windows"', '"doors"', "it lacks 'windows'"),
        ("}]}]}", "", "cut short"),
    ],
)
def test_a_damaged_report_is_refused(old, new, words):
    save(a=made_up_report(made_up_step([1])).replace(old, new))
    result = merged()
    assert result.status == 1
    assert words in result.err


def test_a_sweep_gives_its_best_speed_and_all_its_errors_and_each_step_is_judged():
    overloaded = made_up_step([90] * 99, errors=[("UNAVAILABLE", "")])
    save(a=made_up_report(made_up_step([1] * 50), made_up_step([2] * 200), overloaded, levels=(1, 2, 4)))
    report = merged("--max-p99-ms 91 --max-error-rate 0.01").json
    assert (report["throughput"], report["latency_ms"]["p99"], report["errors"]) == (20, 2, 1)
    result = merged("--max-p99-ms 89 --max-error-rate 0.009")
    assert result.status == 1
    assert "p99 latency at concurrency 4" in result.err
    assert "error rate at concurrency 4" in result.err


def test_an_interrupted_shard_fails_the_whole():
    step = made_up_step([1])
    save(a=made_up_report(step, step, levels=(1, 2)), b=made_up_report(interrupted=True, levels=(1, 2)))
    result = merged("--html page.html")
    assert (result.status, json.loads(result.out)["requests"]) == (1, 2)
    assert "interrupted" in result.err


@pytest.mark.parametrize(
    ("cpu_share", "lag_ms", "warns"), [(0.3, 0.5, False), (0.9, 0.5, True), (0.3, 5, False), (0.3, 20, True)]
)
def test_one_strained_shard_is_warned_of(cpu_share, lag_ms, warns):
    step = made_up_step([100])
    save(a=made_up_report(step), b=made_up_report(replace(step, cpu_share=cpu_share, lag_ms=lag_ms)))
    assert ("bottleneck" in merged().err) == warns


def test_a_report_of_version_1_is_still_read():
    saved, again = json.loads(VERSION_1.read_text()), command(f"loadtest --merge {VERSION_1} --json").json
    for name in ("throughput", "latency_ms", "requests", "errors", "errors_by_status", "steps"):
        assert again[name] == saved[name]
