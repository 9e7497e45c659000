"""What dynamic batching gains under load, and what it costs when idle. Run it on an idle machine.

    python benchmarks/batching.py [mock] [minilm]

Each model is served twice from one worker, with and without batching, and the two take turns. It exits with 1
if a target is missed.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from measuring import MINILM, Row, medians_ms, minilm_inputs, report
from onnx import parser

import dinfer
from dinfer.ir.dialects.hub import download

CLIENTS, MAX_BATCH = 32, 16
DEVICE_MS = 5
TURNS, TURN_SECONDS = 3, 2.0
SIDES = ("plain", "batched")
DOUBLING = """<ir_version: 10, opset_import: ["" : 21]>
    doubling (float[n, 64] x) => (float[n, 64] y) { y = Add(x, x) }"""

Inputs = dict[str, np.ndarray]


@contextlib.contextmanager
def served_twice(model: Path, **settings: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for side, most in zip(SIDES, (1, MAX_BATCH), strict=True):
            Path(folder, side, "1").mkdir(parents=True)
            Path(folder, side, "1", "model.onnx").symlink_to(model)
            Path(folder, side, "dinfer.yaml").write_text(f"max_batch: {most}")
        with dinfer.serve(folder, replicas=1, threads=1, ray="local", **settings) as server:
            yield server.address


async def requests_per_second(address: str, model: str, inputs: Inputs) -> float:
    async def keep_asking() -> int:
        answered = 0
        while time.monotonic() < start + TURN_SECONDS:
            await client.infer(model, inputs)
            answered += 1
        return answered

    async with dinfer.AsyncClient(address) as client:
        await client.infer(model, inputs)
        start = time.monotonic()
        answered = await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
        return sum(answered) / (time.monotonic() - start)


def under_load(name: str, address: str, inputs: Inputs, target: float | None) -> Row:
    async def turns() -> list[list[float]]:
        return [[await requests_per_second(address, side, inputs) for side in SIDES] for _ in range(TURNS)]

    plain, batched = map(statistics.median, zip(*asyncio.run(turns()), strict=True))
    what = f"requests a second, plain / batched: {name}"
    return what, f"{plain:.0f} / {batched:.0f}", plain / batched, target


def when_idle(name: str, address: str, inputs: Inputs, target: float | None) -> Row:
    with dinfer.Client(address) as client:
        np.testing.assert_array_equal(*(next(iter(client.infer(side, inputs).values())) for side in SIDES))
        calls = (partial(client.infer, side, inputs) for side in SIDES)
        plain, batched = medians_ms(*calls, seconds=10, runs_per_turn=1)
    what = f"latency of one client, batched / plain: {name}"
    return what, f"{batched:.2f} / {plain:.2f} ms", batched / plain, target


def mock() -> Iterator[Row]:
    """The mock's time is for each layer, however many rows it is given."""
    inputs = {"x": np.ones((1, 64), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(parser.parse_model(DOUBLING), model := Path(folder, "model.onnx"))
        with served_twice(model, backends="mock", options={"mock.layer_ms": DEVICE_MS}) as address:
            yield under_load(f"{DEVICE_MS} ms a run", address, inputs, 0.333)
            yield when_idle(f"{DEVICE_MS} ms a run", address, inputs, 1.03)
        with served_twice(model) as address:
            yield when_idle("one Add", address, inputs, 1.03)


def minilm() -> Iterator[Row]:
    with served_twice(download(MINILM)) as address:
        for tokens in (16, 128):
            inputs = {name: array[:, :tokens] for name, array in minilm_inputs().items()}
            yield under_load(f"MiniLM 1x{tokens}", address, inputs, None)
            yield when_idle(f"MiniLM 1x{tokens}", address, inputs, 1.03)


def main() -> None:
    parts = {"mock": mock, "minilm": minilm}
    report(row for part in sys.argv[1:] or parts for row in parts[part]())


if __name__ == "__main__":
    main()
