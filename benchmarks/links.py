"""What 32 workers cost in links, and in weights from the coordinator. Run it on an idle machine.

    python benchmarks/links.py

The workers are mock devices, which mostly sleep. The same stages with a link for every pair take turns with
the usual ones. It exits with 1 if a target is missed.
"""

import asyncio
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from measuring import Row, report
from scaling import requests_per_second

import dinfer
from dinfer.serving.coordinator.control import link_rules
from dinfer.serving.coordinator.ray.session import ray_session

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.models import floats, onnx_file
from tests.support.processes import links_among

WORKERS, ROUNDS = 32, 5
PRODUCT = "(float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }"
# The second stage takes twice as long, so the choice among its replicas decides the rate.
UNEVEN = "(float[8] x) => (float[8] y) { a = Neg(x) y = Abs(a) }"
SLOW_STAGES = {"one.ops": "Neg", "one.layer_ms": 20, "two.ops": "Abs", "two.layer_ms": 40}
MOST_COPIES, MOST_LINKS, MOST_SLOWDOWN = 3, 4, 1.05


def workers_of(server: dinfer.Server) -> list[dict]:
    with dinfer.Client(server.address) as client:
        return client.status()["workers"]


def weights(folder: Path) -> Iterator[Row]:
    model = onnx_file(folder, PRODUCT, w=(weight := floats(1024, 1024)))
    with dinfer.serve(model, replicas=WORKERS, threads=1) as server:
        workers = workers_of(server)
    sent = sum(each["weight_bytes_received"] - each["weight_bytes_fetched"] for each in workers)
    yield (
        "copies of the weights from the coordinator",
        f"{len(workers)} replicas",
        sent / weight.nbytes,
        MOST_COPIES,
    )


def links(folder: Path) -> Iterator[Row]:
    def serve() -> dinfer.Server:
        settings = {"backends": "one=mock,two=mock", "options": SLOW_STAGES, "keep_slivers": True}
        return dinfer.serve(onnx_file(folder, UNEVEN), replicas=WORKERS // 2, **settings)

    def rate(server: dinfer.Server, clients: int) -> float:
        return asyncio.run(requests_per_second(server.address, {"x": np.ones(8, np.float32)}, clients))

    with mock.patch.object(link_rules, "PARTNERS", WORKERS):
        meshed = serve()
    with meshed, serve() as usual:
        most, most_meshed = (max(links_among(workers_of(server))) for server in (usual, meshed))
        yield "the most links of a worker to others", f"{most_meshed} in the full mesh", most, MOST_LINKS
        for clients in (WORKERS // 2, WORKERS, 2 * WORKERS):
            turns = [(rate(meshed, clients), rate(usual, clients)) for _ in range(ROUNDS)]
            full, own = map(statistics.median, zip(*turns, strict=True))
            yield (
                f"{clients} clients: the full mesh's rate / this",
                f"{full:.0f} / {own:.0f}",
                full / own,
                MOST_SLOWDOWN,
            )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, ray_session("local"):
        yield from weights(Path(folder))
        yield from links(Path(folder))


if __name__ == "__main__":
    report(rows())
