"""A generator that takes its orders through a pipe, in a thread or as a process of its own.

It is sent its job and rank, and answers None once connected. To each `Step` it answers with `Progress`, then
a `Measurement`. None stops a step early. When the pipe closes it ends, so it cannot outlive its parent.
"""

import asyncio
import concurrent.futures
import contextlib
import gc
from collections.abc import Coroutine
from multiprocessing.connection import Connection
from typing import NamedTuple

from dinfer.errors import Error, brief
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.tools.loadtest.generator import Generator, Step
from dinfer.tools.loadtest.measurement import Measurement

_PROGRESS_SECONDS = 0.1


class Progress(NamedTuple):
    """Totals since the step began."""

    answers: int = 0
    errors: int = 0
    latency_seconds: float = 0.0
    refusals: int = 0
    """The errors that the inputs may have caused."""
    last_refusal: str = ""

    def plus(self, other: "Progress") -> "Progress":
        return Progress(
            self.answers + other.answers,
            self.errors + other.errors,
            self.latency_seconds + other.latency_seconds,
            self.refusals + other.refusals,
            other.last_refusal or self.last_refusal,
        )


def take_orders(pipe: Connection) -> None:
    with pipe, contextlib.suppress(EOFError, OSError):
        generator = Generator(*pipe.recv())
        try:
            run_on_loop(generator.connect())
            gc.freeze()  # a full collection of all that is imported would show as the server's latency
            pipe.send(None)
            while True:
                if step := pipe.recv():
                    _run_step(generator, step, pipe)
        except Exception as error:  # if it is the pipe that failed, this fails too
            pipe.send(
                error if isinstance(error, Error) else Error(f"A generator failed: {brief(repr(error))}")
            )
        finally:
            gc.unfreeze()
            run_on_loop(generator.close())


def _run_step(generator: Generator, step: Step, pipe: Connection) -> None:
    recorder = generator.recorder_for(step)
    running = run_on_loop(_started(generator.run(step, recorder)))
    while not concurrent.futures.wait([running], _PROGRESS_SECONDS).done:
        if pipe.poll():
            pipe.recv()
            run_on_loop(generator.stop())
        seen = recorder.seen_answers, recorder.seen_errors, recorder.seen_seconds
        pipe.send(Progress(*seen, recorder.seen_refusals, recorder.last_refusal))
    pipe.send(running.result())


async def _started(run: Coroutine[None, None, Measurement]) -> concurrent.futures.Future[Measurement]:
    return asyncio.run_coroutine_threadsafe(run, asyncio.get_running_loop())
