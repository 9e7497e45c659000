"""From `loadtest`'s flags to a run that a signal can stop."""

import signal
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from dinfer.cli.views.loadtest import ProgressLine
from dinfer.errors import UsageError, listing
from dinfer.ir.graph import Shape, TensorInfo, format_shape
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wire.tokens import configured_token
from dinfer.tools.loadtest.generator import Job
from dinfer.tools.loadtest.load_processes import run_load_test
from dinfer.tools.loadtest.report import Report
from dinfer.tools.loadtest.target import Target


def target_of(
    url: str, token_file: Path | None, tls: bool, cert: Path | None, key: Path | None, ca: Path | None
) -> Target:
    files = Tls(cert=cert, key=key, ca=ca)
    return Target(url, configured_token(token_file), files if tls or cert or ca else None)


def check_shapes(inputs: Sequence[TensorInfo], typical: Mapping[str, Shape]) -> None:
    by_name = {info.name: info for info in inputs}
    for name, shape in typical.items():
        if name not in by_name:
            raise UsageError(f"--shape names {name!r}, but the inputs are {listing(by_name)}.")
        if not (info := by_name[name]).admits(shape):
            raise UsageError(
                f"--shape gives {format_shape(shape)} for {name!r}, which is {format_shape(info.shape)}."
            )


def run(job: Job) -> Report:
    """A signal only asks it to stop, so that what was measured is still reported."""
    stop = threading.Event()
    before = {
        number: signal.signal(number, lambda *_: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    line = ProgressLine(job.settings)
    try:
        return run_load_test(job, stop, line.show)
    finally:
        line.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
