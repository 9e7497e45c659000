"""The two formats of a server's log."""

import json
import logging
import re
import sys

from dinfer.cli.logs import LogFormat, ServerLog
from tests.support.command import command

logger = logging.getLogger("dinfer.test")


def test_text_is_one_line_a_record_once_the_server_is_up(capsys):
    with ServerLog(LogFormat.text) as log:
        with log.starting():
            logger.info("Planning")
        with log.announcing():
            print("Serving")
        logger.info("Loaded %s", "a\nb\x1b[2J")
        print("Ray's notice")
    out, err = capsys.readouterr()
    assert out == "Serving\n"
    assert re.fullmatch(r"Planning\n[\d-]+T[\d:.]+Z info Loaded a\\nb\\x1b\[2J\nRay's notice\n", err)


def test_in_json_whatever_is_printed_or_raised_is_one_object(capsys):
    with ServerLog(LogFormat.json):
        print("\x1b[33m(raylet)\x1b[0m A worker died.\nIts last words.")
        print("(WorkerActor pid=7, ip=10.0.0.2) oops", file=sys.stderr)
        print("(not Ray's)", "50%")
        try:
            raise ValueError("deep")
        except ValueError:
            logger.exception("It failed")
    out, err = capsys.readouterr()
    died, worker, other, failed = map(json.loads, err.splitlines())
    assert (out, died["logger"], died["message"]) == ("", "ray", "A worker died.\nIts last words.")
    assert (worker["pid"], worker["host"], worker["message"]) == (7, "10.0.0.2", "oops")
    assert (other["logger"], other["message"]) == ("output", "(not Ray's) 50%")
    assert (failed["level"], failed["traceback"].splitlines()[-1]) == ("error", "ValueError: deep")


def test_a_failure_to_start_is_json_too(tmp_path):
    result = command(f"serve {tmp_path}/absent.onnx --grpc-port 0 --log-format json")
    last = [json.loads(line) for line in result.err.splitlines()][-1]
    assert (result.status, last["level"], "absent.onnx" in last["message"]) == (1, "error", True)
