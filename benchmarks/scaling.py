"""What stages and replicas gain, and how near the plan's predictions come. Run it on an idle machine.

    python benchmarks/scaling.py [mock] [unlike] [corpus]

Mock devices mostly sleep, so few cores do not bind them. Each case is predicted twice: by the server's own
plan, and by `dinfer plan`, which starts no Ray. The last part needs DINFER_CORPUS. It exits with 1 if a
target is missed.
"""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from measuring import Row, medians_ms, models, report
from onnx import parser

import dinfer
from dinfer.serving.coordinator.ray.session import ray_session

COMMAND = Path(sys.executable).with_name("dinfer")
LAYERS, LAYER_MS = 40, 1.5
UNLIKE_LAYER_MS = (LAYER_MS, 3 * LAYER_MS, LAYER_MS, LAYER_MS)
CORPUS = (
    "deeplabv3_257_f32",
    "magika_v3_3",
    "mlperf_vww_int8",
    "mobilenet_v2_224_int8",
    "st_mobilenet_v2_035_f32",
    "ultraface_rfb_320",
)
TINY_INPUTS = {"x0": np.ones((1, 8), np.float32)}
CLIENTS_PER_WORKER = 3
WARM_SECONDS, LOAD_SECONDS, LATENCY_SECONDS = 0.5, 3.0, 1.0
PREDICTION_TARGET = 0.25

Inputs = dict[str, np.ndarray]


def tiny_model(folder: str) -> Path:
    body = " ".join(f"x{layer + 1} = Add(x{layer}, x{layer})" for layer in range(LAYERS))
    graph = f"tiny (float[1, 8] x0) => (float[1, 8] x{LAYERS}) {{ {body} }}"
    onnx.save(
        parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}'), Path(folder, "tiny.onnx")
    )
    return Path(folder, "tiny.onnx")


async def requests_per_second(address: str, inputs: Inputs, clients: int) -> float:
    """Each client counts whole round trips of its own, so neither the filling nor the draining is counted."""

    async def keep_asking() -> float:
        answered = []
        while (now := time.monotonic()) < start + LOAD_SECONDS or len(answered) < 2:
            if now >= start:
                answered.append(now)
            await client.infer("model", inputs)
        return (len(answered) - 1) / (answered[-1] - answered[0])

    async with dinfer.AsyncClient(address) as client:
        await client.infer("model", inputs)
        start = time.monotonic() + WARM_SECONDS
        return sum(await asyncio.gather(*(keep_asking() for _ in range(clients))))


def predicted_by_the_command(model: Path, settings: dict[str, Any]) -> tuple[float, float]:
    flags = [f"--option={key}={value}" for key, value in settings.get("options", {}).items()]
    flags += [f"--{'compute' if k == 'backends' else k}={v}" for k, v in settings.items() if k != "options"]
    with tempfile.TemporaryDirectory() as cache:  # or it would find the server's plan there
        line, variables = [COMMAND, "plan", model, "--json", *flags], os.environ | {"DINFER_CACHE": cache}
        done = subprocess.run(line, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    predicted = json.loads(done.stdout)["predicted"] or {"latency_ms": np.nan, "throughput": np.nan}
    return predicted["latency_ms"], predicted["throughput"]


def case(name: str, model: Path, inputs: Inputs, **settings: Any) -> Generator[Row, None, float]:
    """Gives the rows of its predictions, and returns its throughput."""
    with (
        dinfer.serve(model, name="model", goal="throughput", **settings) as server,
        dinfer.Client(server.address) as client,
    ):
        plan = server.plans["model"]
        clients = CLIENTS_PER_WORKER * sum(stage.replicas for stage in plan.stages)
        rate = asyncio.run(requests_per_second(server.address, inputs, clients))
        (latency,) = medians_ms(lambda: client.infer("model", inputs), seconds=LATENCY_SECONDS)
    for note in plan.notes:  # such as that tuning ran out of time
        print(f"{name}: {note}", file=sys.stderr)
    if len(plan.stages) > 1:
        sizes = ", ".join(str(len(partition.subgraph.layers)) for partition in plan.partitions)
        print(
            f"{name}: {sizes} layers, after {plan.findings.tuning_seconds:.1f} s of tuning", file=sys.stderr
        )
    own = plan.findings.predicted
    predictions = {
        "serve": (1000 * own.latency_seconds, own.requests_per_second) if own else (np.nan, np.nan),
        "plan": predicted_by_the_command(model, {"goal": "throughput", **settings}),
    }
    for source, predicted in predictions.items():
        for what, guess, found in zip(("latency, ms", "requests/s"), predicted, (latency, rate), strict=True):
            detail = f"{guess:.1f} / {found:.1f}"
            yield f"{source}'s error in {what}: {name}", detail, abs(guess / found - 1), PREDICTION_TARGET
    return rate


def mock(folder: str) -> Iterator[Row]:
    model, device = tiny_model(folder), {"backends": "mock", "options": {"mock.layer_ms": LAYER_MS}}
    one = yield from case("one device", model, TINY_INPUTS, replicas=1, **device)
    for name, gain, shape in (
        ("4 stages", 3.5, {"stages": 4, "replicas": 1}),
        ("8 replicas", 7, {"replicas": 8}),
    ):
        rate = yield from case(name, model, TINY_INPUTS, **shape, **device)
        what = f"requests/s, one device / {name} ({rate / one:.2f}x)"
        yield what, f"{one:.1f} / {rate:.1f}", one / rate, int(10_000 / gain) / 10_000


def best_cut_ms(layer_ms: Sequence[float]) -> float:
    """The slowest stage's time, over every way to cut the layers, if a boundary cost nothing."""
    cuts = itertools.combinations(range(1, LAYERS), len(layer_ms) - 1)
    sizes = (np.diff((0, *cut, LAYERS)) for cut in cuts)
    return min(float(max(size * layer_ms)) for size in sizes)


@contextlib.contextmanager
def standalone_workers(layer_ms: Sequence[float]) -> Iterator[str]:
    with contextlib.ExitStack() as cleanup:
        processes = []
        for each in layer_ms:
            line = [COMMAND, "worker", "-c", "mock", "-O", f"mock.layer_ms={each}", "--listen", "127.0.0.1:0"]
            processes.append(
                cleanup.enter_context(subprocess.Popen([*line, "--json"], stdout=subprocess.PIPE))
            )
            cleanup.callback(processes[-1].terminate)
        yield ",".join(json.loads(process.stdout.readline())["address"] for process in processes)


def unlike(folder: str) -> Iterator[Row]:
    name = "one of 4 devices 3x slower"
    with standalone_workers(UNLIKE_LAYER_MS) as remote:
        rate = yield from case(
            name, tiny_model(folder), TINY_INPUTS, backends="mock", stages=4, remote=remote
        )
    best = 1000 / best_cut_ms(UNLIKE_LAYER_MS)
    yield f"shortfall from the best cut: {name}", f"{rate:.1f} / {best:.1f}", 1 - rate / best, 0.15


def corpus(_folder: str) -> Iterator[Row]:
    for name, path, inputs in models() if "DINFER_CORPUS" in os.environ else ():
        if path.stem in CORPUS:
            yield from case(name, path, inputs)


def main() -> None:
    parts = {"mock": mock, "unlike": unlike, "corpus": corpus}
    with tempfile.TemporaryDirectory() as folder, ray_session("local"):
        os.environ["DINFER_CACHE"] = folder
        report(row for part in sys.argv[1:] or parts for row in parts[part](folder))


if __name__ == "__main__":
    main()
