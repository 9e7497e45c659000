"""What a worker takes of its machine, with its children, in which Python models and some engines run."""

import asyncio
import contextlib
import os
import time
from collections import deque

import psutil

from dinfer.machine import full_disk
from dinfer.runtime.wire.generated.workload_pb2 import Usage

_PERIOD_SECONDS = 2.0
_PERIODS_AVERAGED = 3


class UsageMeter:
    """It samples by itself, so that one question gives a rate, and an answer costs nothing."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._samples: deque[tuple[float, float]] = deque(maxlen=_PERIODS_AVERAGED + 1)
        self.latest = self._measure()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self.latest = await asyncio.to_thread(self._measure)

    def _measure(self) -> Usage:
        cpu, memory = 0.0, 0
        for process in (self._process, *self._descendants()):
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                cpu += times.user + times.system + times.children_user + times.children_system
                memory += process.memory_info().rss
        if self._samples:  # a child's time is lost if nobody waits for it
            cpu = max(cpu, self._samples[-1][1])
        self._samples.append((now := time.monotonic(), cpu))
        then, before = self._samples[0]
        cores = (cpu - before) / (now - then) if now > then else 0
        return Usage(cpu_seconds=cpu, cores=cores, memory_bytes=memory, full_disk=full_disk())

    def _descendants(self) -> list[psutil.Process]:
        """To find them takes a look at every process of the machine, and most workers have none."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
        return self._process.children(recursive=True)
