"""Starts the generators, leads them through the steps, and ends them."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

from dinfer.errors import Error, UsageError, brief
from dinfer.tools.loadtest.generator import Job, Step
from dinfer.tools.loadtest.load_process import Progress, take_orders
from dinfer.tools.loadtest.measurement import Measurement, combine
from dinfer.tools.loadtest.report import Report, Shard
from dinfer.tools.loadtest.settings import Settings

_LONGEST_SILENCE_SECONDS = 60  # ample for many processes to start on a busy machine
_EXIT_SECONDS = 5
_PROGRAM = (
    "import sys; from multiprocessing.connection import Connection; "
    "from dinfer.tools.loadtest.load_process import take_orders; take_orders(Connection(int(sys.argv[1])))"
)


@dataclass(frozen=True)
class Status:
    step: int
    seconds: float
    """Since the step's warm-up began."""
    progress: Progress


def run_load_test(job: Job, stop: threading.Event, show: Callable[[Status], None]) -> Report:
    """Once `stop` is set, it reports what has been measured so far."""

    def check_and_show(status: Status) -> None:
        if job.inputs_are_made_up and status.step == 0:
            _check_inputs_suit(job.settings, status.progress)
        show(status)

    steps: list[Measurement] = []
    with _generators(job) as pipes:
        for index, level in enumerate(job.settings.levels):
            if stop.is_set():
                break
            steps.append(_run_step(pipes, index, level, stop, check_and_show))
    return Report(job.settings, (Shard.of_this_run(steps, interrupted=stop.is_set()),))


def _check_inputs_suit(settings: Settings, progress: Progress) -> None:
    """Failures come back sooner than answers, so it takes more than one for each request under way."""
    if not progress.answers and progress.refusals > max(settings.levels[0], 2):
        raise UsageError(
            f"{settings.model!r} fails on the zeros that were made up for it ({', '.join(settings.inputs)}). "
            "Give it real inputs with -d, or other sizes with --shape.\n"
            f"The server said: {brief(progress.last_refusal, 300)}"
        )


def _run_step(
    pipes: Sequence[Connection],
    index: int,
    level: float,
    stop: threading.Event,
    show: Callable[[Status], None],
) -> Measurement:
    step = Step(level, time.monotonic(), time.time() - time.monotonic())
    for pipe in pipes:
        pipe.send(step)
    progress = dict.fromkeys(pipes, Progress())
    measured: dict[Connection, Measurement] = {}
    while running := [pipe for pipe in pipes if pipe not in measured]:
        for pipe, message in _receive(running):
            if isinstance(message, Measurement):
                measured[pipe] = message
                continue
            progress[pipe] = message
            if stop.is_set():
                pipe.send(None)
        total = reduce(Progress.plus, progress.values())
        show(Status(index, time.monotonic() - step.begin, total))
    return combine(list(measured.values()))


def _receive(pipes: Sequence[Connection], extra_seconds: float = 0) -> Iterator[tuple[Connection, Any]]:
    if not (ready := cast(list[Connection], wait(pipes, _LONGEST_SILENCE_SECONDS + extra_seconds))):
        raise Error("A generator stopped responding, so the run has no result.")
    for pipe in ready:
        if isinstance(message := pipe.recv(), Error):
            raise message
        yield pipe, message


@contextlib.contextmanager
def _generators(job: Job) -> Iterator[list[Connection]]:
    """Generators that are connected to the server."""
    count = job.resources.processes
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_in_process() if count > 1 else _in_thread()) for _ in range(count)]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((job, rank))
            for pipe in pipes:
                next(_receive([pipe], job.connect_timeout))
            yield pipes
        except (EOFError, ConnectionError):
            raise Error("A generator ended early, so the run has no result. Was it out of memory?") from None
        finally:
            for pipe in pipes:  # so that they all leave at once
                pipe.close()


@contextlib.contextmanager
def _in_thread() -> Iterator[Connection]:
    ours, theirs = Pipe()
    thread = threading.Thread(target=take_orders, args=[theirs], name="dinfer-loadtest", daemon=True)
    thread.start()
    try:
        yield ours
    finally:
        ours.close()
        thread.join(_EXIT_SECONDS)


@contextlib.contextmanager
def _in_process() -> Iterator[Connection]:
    """A new interpreter, as gRPC does not survive a fork, in a session that the terminal's Ctrl-C misses."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
    try:
        yield ours
    finally:
        ours.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()
