"""How the coordinator bears many workers and many models. Run it on an idle machine.

    python benchmarks/coordinator.py

The workers of the first part are simulated. It exits with 1 if a target is missed.
"""

import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measuring import Row, report

import dinfer

sys.path.append(str(Path(__file__).parents[1]))

from tests.serving.coordinator.simulation import Simulation
from tests.support.models import floats
from tests.support.processes import wait_until
from tests.support.triton import add_model

MODELS = 500


def passes() -> Iterator[Row]:
    world = Simulation(0, nodes=100, gateways=3)
    world.serve(*(world.plan(f"model{number}", stages=4, replicas=10, memory=1) for number in range(10)))
    yield "slowest pass while 400 workers are placed and started, ms", "", max(world.pass_seconds) * 1e3, None
    world.pass_seconds.clear()
    for worker in world.random.sample(world.serving(is_gateway=False), 20):
        world.kill(worker)
    world.settle()
    median, slowest = statistics.median(world.pass_seconds) * 1e3, max(world.pass_seconds) * 1e3
    yield "slowest pass over 400 workers, while 20 are replaced, ms", f"median {median:.1f}", slowest, 50.0


def recovery() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        text = "(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }"
        for number in range(MODELS):
            add_model(Path(folder), f"model{number}", text, w=floats(8, 8, seed=number))
        start = time.monotonic()
        with dinfer.serve(folder, replicas=2, ray="local") as server, dinfer.Client(server.address) as client:
            yield f"start with {MODELS} models, s", "", time.monotonic() - start, None
            workers, x = client.status()["workers"], floats(1, 8)
            start = time.monotonic()
            for worker in workers:
                os.kill(worker["pid"], signal.SIGKILL)
            for number in reversed(range(MODELS)):
                y = client.infer(f"model{number}", {"x": x}, timeout=120)["y"]
                np.testing.assert_allclose(y, x @ floats(8, 8, seed=number), atol=1e-5)
            answered = time.monotonic() - start
            wait_until(lambda: client.status()["replacements"] == len(workers), 120)
            detail = f"all had answered by {answered:.1f}"
            yield "both its workers are killed and have taken over, s", detail, time.monotonic() - start, 10.0


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    report(row for part in (passes, recovery) for row in part())
