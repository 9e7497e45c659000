"""A run always ends, and leaves no process behind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import grpc
import psutil
import pytest

from tests.support.command import command
from tests.support.processes import DINFER, is_alive, wait_until
from tests.tools.loadtest.runs import loadtest


@pytest.mark.parametrize(
    ("is_listening", "seconds", "words"), [(False, 60, "refused"), (True, 0.2, "no answer in 0.2 s")]
)
def test_an_unreachable_server_is_soon_an_error(is_listening, seconds, words):
    """A refusal is not waited out. benchmarks/loadtest.py times the whole command with its default wait."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if is_listening:
            port.listen()
        url, began = f"127.0.0.1:{port.getsockname()[1]}", time.monotonic()
        result = command(f"loadtest m -u {url} --connect-timeout {seconds}")
    assert time.monotonic() - began < 5
    assert result.status == 1
    assert result.err.startswith(f"dinfer: Cannot reach {url}")
    assert words in result.err


def test_a_model_that_is_not_there_is_an_error(server):
    result = command(f"loadtest absent -u {server.url}")
    assert (result.status, result.err) == (1, "dinfer: There is no such model.\n")


@contextlib.contextmanager
def stuck_run(server):
    """A long run of two processes, each of which waits for an answer after the first twenty."""
    server.before_answering = lambda number, context: number > 20 and server.never_answer(number, context)
    flags = "--concurrency 2 --processes 2 --warmup 0 --duration 60 --timeout 60 --json"
    line = [DINFER, "loadtest", "m", "-u", server.url, *flags.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, text=True, start_new_session=True, **pipes) as process:
        try:
            wait_until(lambda: len(server.requests) == 22)
            generators = psutil.Process(process.pid).children()
            assert len(generators) == 2
            yield process, generators
            wait_until(lambda: not any(map(is_alive, generators)), 20)
        finally:
            process.kill()


def test_ctrl_c_reports_what_was_measured(server):
    with stuck_run(server) as (process, _):
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        out, err = process.communicate(timeout=20)
    report = json.loads(out)
    assert (process.returncode, report["interrupted"], report["requests"]) == (1, True, 20)
    assert report["steps"][0]["seconds"] < 30
    assert err.endswith("dinfer: The run was interrupted before its end.\n")
    assert "Traceback" not in err


def test_generators_end_when_their_parent_is_killed(server):
    with stuck_run(server) as (process, _):
        process.kill()
        assert "Traceback" not in process.communicate(timeout=20)[1]


def test_a_generator_that_dies_fails_the_run(server):
    with stuck_run(server) as (process, generators):
        generators[0].kill()
        out, err = process.communicate(timeout=20)
    assert (process.returncode, out) == (1, "")
    assert "A generator ended early" in err


@pytest.mark.parametrize(
    ("status", "load"), [("INVALID_ARGUMENT", "--concurrency 1,2"), ("INTERNAL", "--rate 20 --processes 2")]
)
def test_a_model_that_fails_on_made_up_inputs_stops_the_run(server, tmp_path, status, load):
    server.before_answering = lambda _, context: context.abort(grpc.StatusCode[status], "Reshape has failed.")
    result = loadtest(server, f"{load} --duration 600")
    assert (result.status, result.report) == (2, None)
    assert "(x FP32 [1, 1]). Give it real inputs with -d" in result.err
    assert "The server said: Reshape has failed." in result.err

    (tmp_path / "x.json").write_text("[[1, 2]]")
    report = loadtest(server, f"--duration 0.5 -d {tmp_path / 'x.json'}").report
    assert report["errors_by_status"] == {status: report["requests"]}


def test_a_few_failures_before_the_first_answer_do_not_stop_the_run(server):
    def fail_early_or_answer_late(number, context):
        if number <= 4:
            context.abort(grpc.StatusCode.INTERNAL, "")
        server.closing.wait(0.3)

    server.before_answering = fail_early_or_answer_late
    assert loadtest(server, "--concurrency 4 --duration 1").json["errors_by_status"] == {"INTERNAL": 4}
