"""Sets a profile up on a model's hosts, wherever they are, and has its runs feed it."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dinfer.backend import Counter
from dinfer.compiler.planner import Plan
from dinfer.errors import Error
from dinfer.runtime.telemetry.capture import Capture
from dinfer.runtime.telemetry.counters import check_period
from dinfer.runtime.telemetry.profile import Recorder
from dinfer.runtime.telemetry.recording import Worker

if TYPE_CHECKING:
    from dinfer.runtime.telemetry_client import RemoteCapture


class Probe(NamedTuple):
    """The means to measure one host."""

    worker: Worker
    list_counters: Callable[[], Sequence[Counter]]
    open_capture: Callable[[], "Capture | RemoteCapture"]


def in_this_process(peer: str, name: str) -> Worker:
    return Worker(peer, name, socket.gethostname(), os.getpid())


@contextlib.contextmanager
def recording(
    model: str,
    plan: Plan,
    driver: str,
    open_probes: Callable[[], AbstractContextManager[Sequence[Probe]]],
    layers: bool,
    counter_period: float | None,
) -> Iterator[Recorder]:
    if counter_period:
        check_period(counter_period)
    with open_probes() as probes, contextlib.ExitStack() as captures:
        recorder = Recorder(model, [each.backend for each in plan.partitions], layers, time.time_ns())
        recorder.add_workers([in_this_process(driver, "caller")])
        for worker, list_counters, open_capture in probes:
            counters = list_counters() if counter_period else ()
            recorder.add_workers([replace(worker, counters=counters)])
            if counter_period:
                capture = open_capture()
                captures.callback(_collect, capture, worker.id, recorder)
                capture.select(range(len(counters)), counter_period)
        yield recorder
    if recorder.has_unknown_workers():  # a worker was replaced meanwhile
        with contextlib.suppress(Error), open_probes() as probes:
            recorder.add_workers([probe.worker for probe in probes])


def _collect(capture: "Capture | RemoteCapture", worker: str, recorder: Recorder) -> None:
    capture.close()
    recorder.add_capture(worker, capture.buffer.take())
