"""Whether `dinfer loadtest` agrees with perf_analyzer, and what it costs. Run it on an idle machine.

    python benchmarks/loadtest.py

It needs scripts/install_perf_analyzer.sh. Both tools load one server, in turns. It exits with 1 if a target
is missed.
"""

import csv
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from measuring import Row, report
from onnx import parser

import dinfer

DINFER = Path(sys.executable).with_name("dinfer")
PERF_ANALYZER = Path(sys.prefix, "perf_analyzer", "run")
MODEL_MS, TURNS, SECONDS = 10, 3, 3
DOUBLING = """<ir_version: 10, opset_import: ["" : 21]>
    doubling (float[1, 64] x) => (float[1, 64] y) { y = Add(x, x) }"""

# What to call a load, and the flags that give it in each tool.
LOADS = (
    ("concurrency 1", "--concurrency 1", "--concurrency-range 1"),
    ("concurrency 8", "--concurrency 8", "--concurrency-range 8"),
    ("50 a second", "--rate 50", "--request-rate-range 50 --async"),
)


def loadtest(address: str, flags: str) -> dict[str, Any]:
    line = [DINFER, "loadtest", "model", "-u", address, "--json", "--max-error-rate", "0", *flags.split()]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


def ours(address: str, flags: str) -> tuple[float, float]:
    """Throughput, and the median in ms."""
    found = loadtest(address, f"{flags} --duration {SECONDS}")
    return found["throughput"], found["latency_ms"]["p50"]


def theirs(address: str, flags: str) -> tuple[float, float]:
    """It reports three windows, each 1.2 times the interval. Any three will do, however they differ."""
    with tempfile.NamedTemporaryFile("r", suffix=".csv") as table:
        window = f"--measurement-interval {SECONDS * 1000 // 3} --stability-percentage 999"
        line = [PERF_ANALYZER, *f"-m model -i grpc -u {address} {window} {flags}".split(), "-f", table.name]
        subprocess.run(line, stdout=subprocess.DEVNULL, check=True, timeout=120)
        (row,) = csv.DictReader(table)
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000


def agreement(address: str) -> Iterator[Row]:
    for load, our_flags, their_flags in LOADS:
        turns = [(*ours(address, our_flags), *theirs(address, their_flags)) for _ in range(TURNS)]
        medians = list(map(statistics.median, zip(*turns, strict=True)))
        for what, own, other in zip(("throughput", "median"), medians[:2], medians[2:], strict=True):
            yield f"{what} off perf_analyzer's: {load}", f"{own:.2f} / {other:.2f}", abs(own / other - 1), 0.1


def own_cost(address: str) -> Row:
    """The difference between two lengths of run leaves out the start."""

    def cost(seconds: int) -> tuple[float, int]:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        found = loadtest(address, f"--concurrency 32 --warmup 0 --duration {seconds}")
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, found["requests"]

    (short_cpu, few), (long_cpu, many) = cost(1), cost(9)
    return (
        "CPU ms for each request",
        f"{many / 9:.0f} a second",
        (long_cpu - short_cpu) / (many - few) * 1e3,
        None,
    )


def silent_server() -> Row:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        line = [DINFER, "loadtest", "model", "-u", f"127.0.0.1:{silent.getsockname()[1]}"]
        began = time.monotonic()
        result = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert "Cannot reach" in result.stderr, result.stderr
    return "seconds to give up on a silent server", "", time.monotonic() - began, 5


def rows() -> Iterator[Row]:
    yield silent_server()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(parser.parse_model(DOUBLING), model := Path(folder, "model.onnx"))
        alone = {"replicas": 1, "threads": 1, "ray": "local"}
        with dinfer.serve(model, backends="mock", options={"mock.layer_ms": MODEL_MS}, **alone) as server:
            yield from agreement(server.address)
        with dinfer.serve(model, **alone) as server:
            yield own_cost(server.address)


if __name__ == "__main__":
    if not PERF_ANALYZER.exists():
        sys.exit("There is no perf_analyzer: run scripts/install_perf_analyzer.sh.")
    report(rows())
