"""How a deployment bears kills, a long run and an overload. Run it on an idle machine.

    python benchmarks/reliability.py [kills] [faults] [memory] [overload] [--faults N]

The workers are mock devices, which mostly sleep. Every answer is checked.
It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np
import psutil

import dinfer

FAULTS, SECONDS_BETWEEN_FAULTS, FAULTS_FOR_A_FREEZE = 1000, 0.2, 10
STAGES, TIMED_KILLS = 3, 20
LONG_RUN_REQUESTS = 200_000
LONGEST_SECONDS = 3600

Row = tuple[str, float, str, bool]  # what, figure, target, met


def serve(stages: int, replicas: int, layer_ms: float) -> dinfer.Server:
    network = dinfer.Network(name="chain")
    value = start = network.input("x", (None,), "float32")
    for _ in range(stages):
        value = network.add(value, start)
    network.output(value, "y")
    options = {"mock.layer_ms": layer_ms}
    return dinfer.serve(
        network, backends="mock", options=options, stages=stages, replicas=replicas, ray="local"
    )


async def ask(client: dinfer.AsyncClient, stages: int, number: int, timeout: float) -> None:
    x = np.full((8, 5000)[number % 2], number % 100_000, np.float32)  # inline and by shared memory in turn
    answer = await client.infer("chain", {"x": x}, timeout=timeout)
    if not np.array_equal(answer["y"], x * (stages + 1)):
        sys.exit(f"Request {number} got a wrong answer.")


class Load:
    """Requests one after another on each of several lanes."""

    def __init__(self, client: dinfer.AsyncClient, stages: int) -> None:
        self.latencies: list[float] = []
        self.failures = 0
        self._client, self._stages, self._numbers = client, stages, itertools.count()

    @contextlib.asynccontextmanager
    async def running(self, lanes: int) -> AsyncIterator[None]:
        self._end = time.monotonic() + LONGEST_SECONDS
        tasks = [asyncio.create_task(self._lane()) for _ in range(lanes)]
        try:
            yield
        finally:
            self._end = 0
            await asyncio.gather(*tasks)

    async def _lane(self) -> None:
        while (start := time.monotonic()) < self._end:
            try:
                await ask(self._client, self._stages, next(self._numbers), timeout=30)
                self.latencies.append(time.monotonic() - start)
            except dinfer.Error:
                self.failures += 1


async def until(condition: Callable[[], Any]) -> None:
    async with asyncio.timeout(LONGEST_SECONDS):
        while not (await answer if asyncio.iscoroutine(answer := condition()) else answer):
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def under_load() -> AsyncIterator[tuple[dinfer.AsyncClient, Load]]:
    with serve(stages=STAGES, replicas=2, layer_ms=10) as server:
        async with dinfer.AsyncClient(server.address) as client, (load := Load(client, STAGES)).running(8):
            yield client, load


async def replace_one(client: dinfer.AsyncClient, stage: int, ending: int, rng: random.Random) -> None:
    """Until the successor of one of the stage's workers has served a request."""

    async def replicas() -> list[dict[str, Any]]:
        status = await client.status()
        return [
            each
            for each in status["workers"]
            if each["id"] in status["models"][0]["stages"][stage]["workers"]
        ]

    async def newcomer_serves() -> bool:
        return any(
            each["pid"] not in pids and any(each["handles_sent"].values()) for each in await replicas()
        )

    pids = [each["pid"] for each in await replicas()]
    os.kill(rng.choice(pids), ending)
    await until(newcomer_serves)


async def kills() -> list[Row]:
    """One at a time, for the times."""
    rng, replacements, delays = random.Random(0), [], []
    async with under_load() as (client, load):
        for _ in range(TIMED_KILLS):
            await asyncio.sleep(SECONDS_BETWEEN_FAULTS)
            start, answered = time.monotonic(), len(load.latencies)
            await replace_one(client, rng.randrange(STAGES), signal.SIGKILL, rng)
            replacements.append(time.monotonic() - start)
            delays.append(max(load.latencies[answered:]))
    delay, slowest = max(delays) - statistics.median(load.latencies), max(replacements)
    return [
        (f"failed of {len(load.latencies):,} requests", load.failures, "0", not load.failures),
        ("longest delay of a request by a kill, s", delay, "1 or less", delay <= 1),
        ("median time until a replacement serves, s", statistics.median(replacements), "", True),
        ("longest time until a replacement serves, s", slowest, "5 or less", slowest <= 5),
    ]


async def faults(count: int) -> list[Row]:
    """Kills and freezes in all the stages at once."""
    rng, numbers = random.Random(0), iter(range(1, count + 1))

    async def in_stage(stage: int) -> None:
        for number in numbers:
            await asyncio.sleep(rng.uniform(0, SECONDS_BETWEEN_FAULTS))
            await replace_one(
                client, stage, signal.SIGKILL if number % FAULTS_FOR_A_FREEZE else signal.SIGSTOP, rng
            )
            if number % 50 == 0:
                print(f"{number} faults: {load.failures} of {len(load.latencies):,} failed", file=sys.stderr)

    async with under_load() as (client, load):
        await asyncio.gather(*map(in_stage, range(STAGES)))
    what = f"failed of {len(load.latencies):,} requests, over {count:,} kills and freezes"
    return [(what, load.failures, "0", not load.failures)]


async def memory() -> list[Row]:
    sizes = []
    with serve(stages=2, replicas=1, layer_ms=0) as server:
        async with dinfer.AsyncClient(server.address) as client, (load := Load(client, 2)).running(lanes=16):
            status = await client.status()
            processes = [psutil.Process(each["pid"]) for each in (status["gateway"], *status["workers"])]
            for count in (5000, 5000 + LONG_RUN_REQUESTS):
                await until(lambda: len(load.latencies) + load.failures >= count)  # noqa: B023
                sizes.append([process.memory_info().rss for process in processes])
    growth = max(after / before - 1 for before, after in zip(*sizes, strict=True)) * 100
    what = f"largest growth of a process over {LONG_RUN_REQUESTS:,} requests, %"
    return [(what, growth, "5 or less", growth <= 5 and not load.failures)]


async def overload() -> list[Row]:
    seconds, deadline = 15, 1.0
    with serve(stages=1, replicas=2, layer_ms=20) as server:
        async with dinfer.AsyncClient(server.address) as client:
            async with (load := Load(client, 1)).running(lanes=8):
                await asyncio.sleep(5)
            peak = len(load.latencies) / 5
            answered: list[float] = []

            async def arrive(number: int) -> None:
                with contextlib.suppress(dinfer.Error):
                    await ask(client, 1, number, deadline)
                    answered.append(time.monotonic())

            start = time.monotonic()
            async with asyncio.TaskGroup() as arrivals:
                for number in range(int(5 * peak * seconds)):
                    await asyncio.sleep(start + number / (5 * peak) - time.monotonic())
                    arrivals.create_task(arrive(number))
    goodput = sum(start + deadline < moment <= start + seconds for moment in answered) / (seconds - deadline)
    return [
        (
            f"goodput at 5x overload / peak of {peak:.0f} a second",
            goodput / peak,
            "0.8 or more",
            goodput >= 0.8 * peak,
        )
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--faults", type=int, default=FAULTS, help="how many kills and freezes")
    flags = parser.parse_args()
    parts = {"kills": kills, "faults": lambda: faults(flags.faults), "memory": memory, "overload": overload}
    missed = False
    for part in flags.parts or parts:
        for what, figure, target, met in await parts[part]():
            missed |= not met
            print(
                f"{what:<62}{figure:8.2f}  {target and 'target ' + target}{'' if met else '  MISSED'}",
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    asyncio.run(main())
