"""One process's share of the load."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from dinfer.runtime.wire import rpc
from dinfer.tools.loadtest.measurement import NOT_SENT, WRONG_ANSWER, Measurement
from dinfer.tools.loadtest.recorder import Recorder
from dinfer.tools.loadtest.requests import PreparedRequest
from dinfer.tools.loadtest.settings import Resources, Settings
from dinfer.tools.loadtest.target import Target

_METHOD = f"/{rpc.INFERENCE_SERVICE}/ModelInfer"
_CATCH_UP_SECONDS = 1.0  # how long after the end an open loop still sends what was due before it
_UNAVAILABLE_PAUSE_SECONDS = 0.01  # with no server, calls fail at once and a closed loop would spin
_LONGEST_NAP_SECONDS = 0.05
_AWAKE_SECONDS, _MOST_SHARE_AWAKE = 0.001, 0.1


@dataclass(frozen=True)
class Job:
    target: Target
    settings: Settings
    resources: Resources
    requests: Sequence[PreparedRequest]
    inputs_are_made_up: bool
    connect_timeout: float


@dataclass(frozen=True)
class Step:
    level: float
    begin: float
    """When the warm-up begins, by `time.monotonic`, which a machine's processes have in common."""
    unix_offset: float


class Generator:
    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._settings, self._rank = job, job.settings, rank
        self._metadata = grpc.aio.Metadata(*rpc.bearer(job.target.token))
        self._channels: list[grpc.aio.Channel] = []
        self._sending: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        job = self._job
        self._channels = [job.target.open_channel() for _ in range(job.resources.connections)]
        # With no serializers, both the request and the answer are bytes.
        calls: list[Any] = [channel.unary_unary(_METHOD) for channel in self._channels]
        # Each request takes each connection in turn, even when there are as many of one as of the other.
        self._turns = ((call, request) for request in itertools.cycle(job.requests) for call in calls)
        try:
            async with asyncio.timeout(job.connect_timeout):
                await asyncio.gather(*(channel.channel_ready() for channel in self._channels))
        except TimeoutError:
            raise job.target.silence(job.connect_timeout) from None

    async def close(self) -> None:
        await self.stop()
        await asyncio.gather(*(channel.close() for channel in self._channels))

    async def stop(self) -> None:
        """Ends the step now. Requests that are under way are dropped, and not counted."""
        if self._sending is not None:
            self._sending.cancel()
            await asyncio.wait([self._sending])

    def recorder_for(self, step: Step) -> Recorder:
        start = step.begin + self._settings.warmup
        end = start + self._settings.duration
        return Recorder(start, end, step.unix_offset, self._settings.moment_seconds)

    async def run(self, step: Step, recorder: Recorder) -> Measurement:
        loop = self._open_loop if self._settings.is_open_loop else self._closed_loop
        watching = asyncio.create_task(recorder.watch_own_load())
        self._sending = asyncio.create_task(loop(step, recorder))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._sending
        finally:
            watching.cancel()
        return recorder.measurement(time.monotonic())

    async def _closed_loop(self, step: Step, recorder: Recorder) -> None:
        async def keep_asking() -> None:
            while (now := time.monotonic()) < recorder.end:
                if await self._ask(now, recorder) == "UNAVAILABLE":
                    await asyncio.sleep(_UNAVAILABLE_PAUSE_SECONDS)

        async with asyncio.TaskGroup() as clients:
            for _ in range(self._share_of(int(step.level))):
                clients.create_task(keep_asking())

    async def _open_loop(self, step: Step, recorder: Recorder) -> None:
        """A backlog takes no memory: it is only that `due` is in the past."""
        rate = step.level / self._job.resources.processes
        is_poisson = self._settings.mode == "poisson"
        room = asyncio.Semaphore(max(1, self._share_of(self._job.resources.max_outstanding)))
        last_chance, held_until = recorder.end + _CATCH_UP_SECONDS, 0.0

        async def ask(due: float) -> None:
            await self._ask(due, recorder)
            room.release()

        # An offset stays exact enough, where adding small gaps to the clock's large value would drift.
        offset = random.expovariate(rate) if is_poisson else (self._rank + 0.5) / step.level
        async with asyncio.TaskGroup() as requests:
            while (due := step.begin + offset) < recorder.end:
                await _sleep_until(due)
                was_full = room.locked()
                await room.acquire()
                if (now := time.monotonic()) > last_chance:
                    unsent = math.ceil((recorder.end - max(due, recorder.start)) * rate)
                    recorder.failed(due, now, NOT_SENT, "The run ended before their turn came.", unsent)
                    break
                held_until = now if was_full else held_until
                recorder.sent(due, now, was_held_back=due < held_until)
                requests.create_task(ask(due))
                offset += random.expovariate(rate) if is_poisson else 1 / rate
            await _sleep_until(recorder.end)

    async def _ask(self, due: float, recorder: Recorder) -> str | None:
        """Gives the status, if it fails."""
        call, request = next(self._turns)
        try:
            response = await call(request.message, timeout=self._settings.timeout, metadata=self._metadata)
        except grpc.aio.AioRpcError as failure:
            recorder.failed(due, time.monotonic(), failure.code().name, failure.details() or "")
            return failure.code().name
        now = time.monotonic()
        if request.expected is not None and (fault := request.expected.fault_in(response)):
            recorder.failed(due, now, WRONG_ANSWER, fault)
            return WRONG_ANSWER
        recorder.answered(due, now)
        return None

    def _share_of(self, total: int) -> int:
        return len(range(self._rank, total, self._job.resources.processes))


async def _sleep_until(when: float) -> None:
    """Lateness counts as latency. So it sleeps on a thread, since the loop's timers are coarse to a
    millisecond, and polls for the last of the wait, since an idle core is slow to wake.
    """
    await asyncio.sleep(0)  # answers are read even when every request is overdue
    awake = when - min((when - time.monotonic()) * _MOST_SHARE_AWAKE, _AWAKE_SECONDS)
    while (wait := awake - time.monotonic()) > 0:
        await asyncio.get_running_loop().run_in_executor(None, time.sleep, min(wait, _LONGEST_NAP_SECONDS))
    while time.monotonic() < when:
        await asyncio.sleep(0)
