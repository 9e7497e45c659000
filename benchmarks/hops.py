"""What each further stage on one host adds to a request's latency. Run it on an idle machine.

    python benchmarks/hops.py

One chain of cheap layers is served whole and with a stage for each layer, and the two take turns. Its input
and output are tiny, so only the boundaries differ. The time in the layers, as the server counts it, is taken
out. It exits with 1 if a target is missed.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import onnx
from measuring import Row, medians_ms, report
from onnx import parser

import dinfer
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated.inference_pb2 import ModelStatisticsRequest

STAGES = 5
SIZES = {"64 B": 64, "64 kB": 64_000, "1 MB": 1_000_000, "16 MiB": 16 << 20}
TARGETS_MS, LARGE_TARGET_COPIES = {"64 B": 0.15, "64 kB": 0.15, "1 MB": 0.3}, 3.0
SECONDS_PER_SIZE, REQUESTS_PER_TURN, LEAST_TURNS = 4.0, 10, 3
INPUTS = {"x": np.arange(16, dtype=np.float32).reshape(1, 16)}


def write_chain(folder: Path, size: int, stages: int) -> None:
    """The first layer widens the input to `size` bytes, and the last keeps one row."""
    middle = " ".join(f"t{layer + 1} = Neg(t{layer})" for layer in range(STAGES - 2))
    text = f"""<ir_version: 10, opset_import: ["" : 21]>
        chain (float[1, 16] x) => (float[1, 16] y)
        <int64[2] shape = {{{size // INPUTS["x"].nbytes}, 16}}, int64[1] row = {{-1}}>
        {{ t0 = Expand(x, shape) {middle} y = Gather(t{STAGES - 2}, row) }}"""
    onnx.save(parser.parse_model(text), folder / f"{size}-{stages}.onnx")
    (folder / f"{size}-{stages}.dinfer.yaml").write_text(f"stages: {stages}")


def check(client: dinfer.Client, model: str, stages: int) -> None:
    np.testing.assert_array_equal(client.infer(model, INPUTS)["y"], INPUTS["x"] * (-1) ** (STAGES - 2))
    [status] = (each for each in client.status()["models"] if each["name"] == model)
    workers = {worker for stage in status["stages"] for worker in stage["workers"]}
    assert len(workers) == stages, f"{model} is on {len(workers)} workers, and not {stages}"


def turn_ms(client: dinfer.Client, stub: rpc.Stub, model: str) -> tuple[float, float]:
    """A request's mean time outside the layers, and in them."""

    def compute_ns() -> int:
        [counts] = stub.ModelStatistics(ModelStatisticsRequest(name=model)).model_stats
        return counts.inference_stats.compute_infer.ns

    client.infer(model, INPUTS)  # the other side has just emptied the caches
    before, start = compute_ns(), time.perf_counter_ns()
    for _ in range(REQUESTS_PER_TURN):
        client.infer(model, INPUTS)
    total, inside = time.perf_counter_ns() - start, compute_ns() - before
    return (total - inside) / REQUESTS_PER_TURN / 1e6, inside / REQUESTS_PER_TURN / 1e6


def rows(client: dinfer.Client, stub: rpc.Stub, label: str, size: int) -> Iterator[Row]:
    for stages in (1, STAGES):
        check(client, f"{size}-{stages}", stages)
    added, end = [], time.monotonic() + SECONDS_PER_SIZE
    while time.monotonic() < end or len(added) < LEAST_TURNS:
        whole, split = (turn_ms(client, stub, f"{size}-{stages}") for stages in (1, STAGES))
        added.append(np.subtract(split, whole) / (STAGES - 1))
    hop_ms, layers_ms = map(statistics.median, zip(*added, strict=True))
    [copy_ms] = medians_ms(partial(np.copyto, np.ones(size, np.uint8), np.ones(size, np.uint8)), seconds=0.3)
    target = TARGETS_MS.get(label)
    yield f"each further stage, {label}, ms", f"memcpy {copy_ms:.4f} ms", hop_ms, target
    if target is None:
        yield "  against the memcpy", "", hop_ms / copy_ms, LARGE_TARGET_COPIES
    # Cold caches and page faults show here, so that no cost can hide in what is taken out.
    yield "  and the layers are slower by, ms", "", layers_ms, None


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES.values():
            for stages in (1, STAGES):
                write_chain(Path(folder), size, stages)
        with (
            dinfer.serve(folder, replicas=1, threads=1, optimize=False, ray="local") as server,
            dinfer.Client(server.address) as client,
            grpc.insecure_channel(server.address, rpc.WORKER_CLIENT_OPTIONS) as channel,
        ):
            stub = rpc.Stub(channel, rpc.INFERENCE_SERVICE)
            for label, size in SIZES.items():
                yield from rows(client, stub, label, size)


if __name__ == "__main__":
    report(measure())
