"""Short runs, and reports that are made up so that their sums are known."""

import json

from dinfer.tools.loadtest.recorder import Recorder
from dinfer.tools.loadtest.report import Report, Shard
from dinfer.tools.loadtest.report_format import report_as_json
from dinfer.tools.loadtest.settings import Settings
from dinfer.tools.loadtest.summary import Summary
from dinfer.tools.loadtest.verdict import judge
from tests.support.command import command

_SETTINGS = {
    "url": "server:8001",
    "model": "m",
    "model_version": "",
    "inputs": ("x FP32 [1, 1]",),
    "checked": False,
    "mode": "closed",
    "levels": (4,),
    "duration": 10.0,
    "warmup": 1.0,
    "timeout": 10.0,
}


def loadtest(server, flags=""):
    """The command's result, with the `report` that it printed even if it failed. Later flags win."""
    result = command(f"loadtest m -u {server.url} --duration 0.15 --warmup 0 --json {flags}")
    result.report = json.loads(result.out) if result.out else None
    return result


def made_up_step(latencies_ms, start=0, errors=()):
    """Ten seconds, with requests evenly through the first five."""
    recorder = Recorder(start, start + 10, 1_700_000_000, Settings(**_SETTINGS).moment_seconds)
    for index, milliseconds in enumerate(latencies_ms):
        due = start + 5 * index / len(latencies_ms)
        recorder.answered(due, due + milliseconds / 1000)
    for status, text in errors:
        recorder.failed(start, start, status, text)
    return recorder.measurement(start + 10)


def made_up_report(*steps, interrupted=False, **settings):
    """As `--json` prints it."""
    summary = Summary(Report(Settings(**_SETTINGS | settings), (Shard.of_this_run(steps, interrupted),)))
    return report_as_json(summary, judge(summary))
