"""Runs against the mock server. Times are only ever bounded from the side that a slow machine cannot miss."""

import contextlib
import threading
import time

import grpc
import numpy as np
import pytest
import trustme

from dinfer.cli.views import loadtest as loadtest_views
from dinfer.tools.loadtest import generator
from tests.support.certificates import issue
from tests.support.command import command
from tests.tools.loadtest.mock_server import mock_server
from tests.tools.loadtest.runs import loadtest


def test_a_closed_loop_counts_what_the_server_saw(server):
    together = threading.Barrier(4)

    def first_four_meet(number, _context):
        if number <= 4:
            together.wait(10)
        server.closing.wait(0.01)

    server.before_answering = first_four_meet
    report = loadtest(server, "--concurrency 4 --connections 3 --duration 0.3").json
    assert (report["requests"], report["errors"]) == (len(server.requests), 0)
    assert report["requests"] - 4 <= round(report["throughput"] * 0.3) <= min(report["requests"], 4 * 30)
    assert 10 <= report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    assert len(server.peers) == 3


def test_the_warm_up_is_not_counted(server):
    server.before_answering = lambda number, context: (
        number == 1 and context.abort(grpc.StatusCode.INTERNAL, "")
    )
    report = loadtest(server, "--warmup 0.5").json
    assert report["errors"] == 0
    assert 0 < report["requests"] < len(server.requests)


def test_a_sweep_has_a_row_for_each_step_and_shows_progress(server, monkeypatch):
    monkeypatch.setattr(loadtest_views, "_LOG_SECONDS", 0.01)
    result = command(f"loadtest m -u {server.url} --concurrency 1:3:2 --duration 0.15 --warmup 0")
    rows = [line.split() for line in result.out.splitlines() if line[:1].isdigit()]
    assert [row[0] for row in rows] == ["1", "3"]
    assert sum(int(row[1].replace(",", "")) for row in rows) == len(server.requests)
    assert "p99.9 ms" in result.out
    assert "concurrency 3, " in result.err


def test_processes_divide_an_open_loop_among_them(server):
    report = loadtest(server, "--rate 100 --duration 0.3 --processes 2").json
    assert report["requests"] == len(server.requests) == 30
    assert len(server.peers) == 2


def test_poisson_arrivals_keep_the_rate_with_uneven_gaps(server, monkeypatch):
    due, sleep_until = [], generator._sleep_until
    monkeypatch.setattr(generator, "_sleep_until", lambda when: due.append(when) or sleep_until(when))
    monkeypatch.setattr(generator, "random", generator.random.Random(0))
    loadtest(server, "--rate 1000 --poisson --duration 0.3")
    gaps = np.diff(due)
    assert gaps.mean() == pytest.approx(0.001, rel=0.15)
    assert gaps.std() == pytest.approx(0.001, rel=0.15)


def test_a_stall_shows_in_an_open_loops_p99(server):
    """With one request outstanding, only that one of 300 is slow from the time that it was really sent."""
    server.before_answering = lambda number, _: number == 10 and server.closing.wait(1)
    result = loadtest(server, "--rate 250 --duration 1.2 --max-outstanding 1 --max-p99-ms 900")
    assert result.report["latency_ms"]["p99"] >= 950
    assert result.status == 1
    assert "over the limit of 900 ms" in result.err
    assert "--max-outstanding held back" in result.err


def test_an_open_loop_is_bounded_when_nothing_answers(server, monkeypatch):
    monkeypatch.setattr(generator, "_CATCH_UP_SECONDS", 0)
    server.before_answering = server.never_answer
    result = loadtest(server, "--rate 1000000 --duration 0.3 --max-outstanding 5 --timeout 0.4")
    assert result.report["errors_by_status"] == {"NOT_SENT": 299_995, "DEADLINE_EXCEEDED": 5}
    assert result.report["latency_ms"]["min"] >= 390
    assert len(server.requests) <= 5
    assert result.status == 1


def test_a_closed_loop_ends_when_nothing_answers(server):
    server.before_answering = server.never_answer
    result = loadtest(server, "--concurrency 2 --warmup 0.1 --duration 0.1 --timeout 0.3")
    assert (result.status, result.report["throughput"], result.report["errors"]) == (1, 0, 2)
    assert "No request succeeded. DEADLINE_EXCEEDED" in result.err


def test_errors_are_counted_by_status_and_fail_only_over_the_limit(server):
    def refuse_every_other(number, context):
        if number % 2:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")

    server.before_answering = refuse_every_other
    report = loadtest(server, "--rate 100 --duration 0.2 --max-error-rate 0.5").json
    assert (report["error_rate"], report["errors_by_status"]) == (0.5, {"RESOURCE_EXHAUSTED": 10})
    result = loadtest(server, "--rate 100 --duration 0.2 --max-error-rate 0.49")
    assert result.status == 1
    assert "The error rate is 0.5 (10 of 20), over the limit of 0.49." in result.err


def test_a_server_that_goes_away_is_reported(server):
    server.before_answering = lambda number, _: number == 2 and server.stop()
    assert loadtest(server, "--duration 0.4").report["errors_by_status"]["UNAVAILABLE"] > 0


def test_a_generator_that_cannot_keep_up_says_so(server, monkeypatch):
    class SlowToRecord(generator.Recorder):
        def answered(self, due, now):
            while time.monotonic() < now + 0.05:
                pass
            super().answered(due, now)

    monkeypatch.setattr(generator, "Recorder", SlowToRecord)
    result = loadtest(server, "--concurrency 2 --duration 0.4")
    assert "The load generator" in result.report["warnings"][0]
    assert "bottleneck" in result.err


def test_a_rate_that_the_generator_cannot_send_is_warned_of(server, monkeypatch):
    monkeypatch.setattr(generator, "_CATCH_UP_SECONDS", 0)
    result = loadtest(server, "--rate 1000000 --max-outstanding 100000")
    assert result.report["errors_by_status"]["NOT_SENT"] > 100_000
    assert result.report["shards"][0]["steps"][0]["lag_ms"] > 20
    assert "bottleneck" in result.err


def test_every_address_of_a_name_gets_requests(server):
    with contextlib.ExitStack() as servers:
        try:
            second = servers.enter_context(mock_server("[::1]", server.port))
        except RuntimeError:
            pytest.skip("localhost has only one address here")
        assert loadtest(server, f"-u localhost:{server.port} --rate 100 --duration 0.4").json["errors"] == 0
        assert min(len(server.requests), len(second.requests)) >= 10


def test_the_token_and_mutual_tls_are_used(tmp_path):
    tls = issue(tmp_path / "tls", trustme.CA())
    pair = tls.key.read_bytes(), tls.cert.read_bytes()
    (tmp_path / "token").write_text("sesame")
    with mock_server(credentials=grpc.ssl_server_credentials([pair], tls.ca.read_bytes(), True)) as server:
        flags = f"--tls-ca {tls.ca} --tls-cert {tls.cert} --tls-key {tls.key} --token-file {tmp_path}/token"
        result = loadtest(server, flags)
    assert result.json["errors"] == 0
    assert server.tokens == {"Bearer sesame"}
    assert "sesame" not in result.out


def test_inputs_come_from_metadata(server):
    assert loadtest(server, "--shape x=2,5 -o z --version 3").status == 0
    request = server.requests[0]
    assert (request.model_version, [output.name for output in request.outputs]) == ("3", ["z"])
    assert (list(request.inputs[0].shape), request.raw_input_contents[0]) == ([2, 5], bytes(40))


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, x in {"a": np.float32([[1, 2], [3, 4]]), "b": np.float32([[5, 6, 7]])}.items():
        np.save(f"{name}.npy", x)
        np.savez(f"{name}-out.npz", y=2 * x, z=-x)
    (tmp_path / "y.txt").write_text("2 4 6 8.01")


@pytest.mark.parametrize("raw_answers", [True, False])
def test_each_set_of_inputs_is_checked_by_its_own_answer(server, tensors, raw_answers):
    server.raw_answers = raw_answers
    assert loadtest(server, "--rate 100 -d a.npy,b.npy --expect a-out.npz --expect b-out.npz").json["passed"]
    assert {tuple(request.inputs[0].shape) for request in server.requests} == {(2, 2), (1, 3)}


def test_one_wrong_answer_among_right_ones_fails_the_run(server, tensors):
    def spoil_the_fifth(number, _context):
        if number == 5:
            server.requests[4].raw_input_contents[0] = bytes(16)

    server.before_answering = spoil_the_fifth
    result = loadtest(server, "--rate 50 --duration 0.2 -d a.npy --expect a-out.npz --max-error-rate 1")
    assert (result.status, result.report["errors_by_status"]) == (1, {"WRONG_ANSWER": 1})
    assert "1 of 10 answers were wrong. The output 'y' is not as expected: it is off by 8" in result.err


@pytest.mark.parametrize(("tolerance", "status"), [("", 1), ("--tolerance 0.01", 0)])
def test_floats_are_judged_by_the_tolerance(server, tensors, tolerance, status):
    assert loadtest(server, f"-d a.npy -o y --expect y.txt {tolerance}").status == status


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("-d a.npy --expect y.txt", 2, "--expect needs a file for each output ('y', 'z')"),
        ("--shape w=1,2", 2, "the inputs are 'x'"),
        ("--shape x=3", 2, "--shape gives [3] for 'x'"),
        ("--out a.npy/report.json", 1, "Cannot make the folder a.npy"),
        ("--html .", 1, "it is a folder"),
    ],
)
def test_a_mistake_is_found_before_any_load(server, tensors, flags, status, words):
    result = loadtest(server, flags)
    assert (result.status, server.requests) == (status, [])
    assert words in result.err
