"""How soon `dinfer serve` answers, and what it uses when idle. Run it on an idle machine.

    python benchmarks/footprint.py

It takes turns with a bare `ray.init`. Both are timed from the start of their process. A worker is compared
with a process that has only NumPy, the engine and the model, and has run it. The TFLite model needs
DINFER_CORPUS. It exits with 1 if a target is missed.
"""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil
from contenders import dinfer_serve, models
from contenders.bare import engine_loop
from contenders.local_ray import local_ray_variables
from contenders.models import Model
from contenders.processes import clean_up_on_sigterm, cpu_seconds, running
from measuring import Row, report

import dinfer

MOST_ROUNDS, SECONDS, IDLE_SECONDS = 5, 100, 5.0
START_TARGET_SECONDS, MEMORY_TARGET_MB, IDLE_TARGET_PERCENT = 2.0, 150.0, 4.0
BARE_RAY = "import ray; ray.init('local', include_dashboard=False); print('ready', flush=True); input()"


class Footprint(NamedTuple):
    seconds: float
    idle_percent: float
    resident_mb: float
    private_mb: float


def memory_mb(process: psutil.Process) -> tuple[float, float]:
    memory = process.memory_full_info()
    return memory.rss / 1e6, memory.uss / 1e6


def bare_ray_seconds() -> float:
    with local_ray_variables() as variables:
        start = time.monotonic()
        with running([sys.executable, "-c", BARE_RAY], variables, in_order=False) as program:
            program.read_line()
            seconds = time.monotonic() - start
            program.check_on_loopback()
    return seconds


def served(model: Model) -> Footprint:
    """The memory is that of the largest worker."""
    start = time.monotonic()
    with dinfer_serve.start([model]) as server, dinfer.Client(server.address) as client:
        answer = client.infer(model.name, model.samples[0])
        seconds = time.monotonic() - start
        server.check(model, [answer])
        server.prepare(model)  # so that every worker has run
        before = cpu_seconds(server.program.tree())
        time.sleep(IDLE_SECONDS)
        idle_percent = (cpu_seconds(server.program.tree()) - before) / IDLE_SECONDS * 100
        workers = [psutil.Process(worker["pid"]) for worker in client.status()["workers"]]
        return Footprint(seconds, idle_percent, *max(map(memory_mb, workers)))


def rows(model: Model, ray_seconds: float, footprints: list[Footprint]) -> Iterator[Row]:
    seconds, idle_percent, resident, private = map(statistics.median, zip(*footprints, strict=True))
    with engine_loop(model) as loop:
        bare_resident, bare_private = memory_mb(loop.tree()[0])
    for what, ours, bare, target in (
        ("first answer after ray.init, s", seconds, ray_seconds, START_TARGET_SECONDS),
        ("idle worker over its engine, MB", resident, bare_resident, MEMORY_TARGET_MB),
        ("  without shared pages, MB", private, bare_private, None),
    ):
        yield f"{what}: {model.name}", f"{ours:.1f} - {bare:.1f}", ours - bare, target
    yield f"idle server with its Ray, % of a core: {model.name}", "", idle_percent, IDLE_TARGET_PERCENT


def measure() -> Iterator[Row]:
    names = [models.MINILM, *["mobilenet_v2_224_int8"] * ("DINFER_CORPUS" in os.environ)]
    chosen = [models.find(name) for name in names]
    start, rounds = time.monotonic(), []
    while len(rounds) < MOST_ROUNDS:
        rounds.append([bare_ray_seconds(), *map(served, chosen)])
        if (time.monotonic() - start) * (1 + 1 / len(rounds)) > SECONDS:  # no time for another
            break
    ray_times, *by_model = zip(*rounds, strict=True)
    yield "bare ray.init, s", f"rounds: {len(rounds)}", (ray_seconds := statistics.median(ray_times)), None
    for model, footprints in zip(chosen, by_model, strict=True):
        yield from rows(model, ray_seconds, list(footprints))


if __name__ == "__main__":
    clean_up_on_sigterm()
    report(measure())
