"""The gateway beside Triton's front: CPU time for a small request, and REST with a JSON image.

    python benchmarks/front.py

Run it on an idle machine, after `make peers`. It needs DINFER_CORPUS, and exits with 1 if a target is missed.
"""

import contextlib
import http.client
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
from contenders import dinfer_serve, models, triton
from contenders.contender import CONCURRENCY
from contenders.load import apply_load
from contenders.models import Model
from contenders.processes import LOOPBACK, clean_up_on_sigterm, cpu_seconds, free_port
from measuring import Row, report

import dinfer
from dinfer.runtime.wire.datatypes import DATATYPES

IMAGE_MODEL = "st_mobilenet_v2_035_f32"
ROUNDS, SECONDS = 3, 1.5
CPU_TARGET, JSON_TARGET = 0.4, 1.0


def medians(sides: Sequence[Callable[[], float]]) -> list[float]:
    turns = [[side() for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(figures) for figures in zip(*turns, strict=True)]


def cpu_ms(address: str, model: Model, front: psutil.Process) -> float:
    before = cpu_seconds([front])
    load = apply_load(address, model, False, CONCURRENCY, SECONDS)
    return (cpu_seconds([front]) - before) * 1000 / load.requests


def small_request() -> Row:
    model = models.find(models.SMALLEST)
    with dinfer_serve.start([model]) as ours, triton.start([model]) as theirs:
        with dinfer.Client(ours.address) as client:
            gateway = psutil.Process(client.status()["gateway"]["pid"])
        sides = (ours, gateway), (theirs, theirs.program.tree()[0])
        for server, _ in sides:
            server.prepare(model)
        own, peer = medians([partial(cpu_ms, server.address, model, front) for server, front in sides])
    return "CPU time of the gateway / Triton's front", f"{own:.3f} / {peer:.3f} ms", own / peer, CPU_TARGET


def json_ms(port: int, model: Model) -> float:
    """The time between answers. The body is written once, so the client takes next to no CPU time."""
    inputs = [
        {"name": name, "datatype": DATATYPES[x.dtype], "shape": x.shape, "data": x.ravel().tolist()}
        for name, x in model.samples[0].items()
    ]
    body, start = json.dumps({"inputs": inputs}).encode(), time.monotonic()

    def lane(_number: int) -> int:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60)) as connection:
            answers = []
            while time.monotonic() < start + SECONDS:
                connection.request("POST", f"/v2/models/{model.name}/infer", body)
                answers.append(connection.getresponse().read())
        for output in json.loads(answers[-1])["outputs"]:
            np.testing.assert_allclose(output["data"], model.answers[0][output["name"]].ravel(), atol=1e-5)
        return len(answers)

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        answered = sum(pool.map(lane, range(CONCURRENCY)))
    return (time.monotonic() - start) * 1000 / answered


def json_image() -> Row:
    model, ports = models.find(IMAGE_MODEL), (free_port(), free_port())
    with dinfer_serve.start([model], "--http-port", ports[0]), triton.start([model], http_port=ports[1]):
        own, peer = medians([partial(json_ms, port, model) for port in ports])
    return "time for an image as JSON / Triton's", f"{own:.2f} / {peer:.2f} ms", own / peer, JSON_TARGET


def measure() -> Iterator[Row]:
    yield small_request()
    yield json_image()


if __name__ == "__main__":
    clean_up_on_sigterm()
    report(measure())
