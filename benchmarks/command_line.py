"""How long `dinfer run` takes from start to exit, and how fast it reads text. Both are real processes."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from measuring import Row, report

DINFER = Path(sys.executable).with_name("dinfer")
SMALL_MODEL = "mlperf_kws_int8.tflite"
VALUES = 10_000_000
STARTS = 9

# A child starts with its parent's peak memory, so a small process stands between.
_MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)"""


def seconds_and_gigabytes(*arguments: object, cache: Path) -> tuple[float, float]:
    """With compiled modules kept, as an installed package has them."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    line = [sys.executable, "-c", _MEASURE, str(DINFER), "run", *map(str, arguments)]
    seconds, gigabytes = subprocess.check_output(line, env=env, text=True).split()
    return float(seconds), float(gigabytes)


def start_rows(cache: Path) -> Iterator[Row]:
    if "DINFER_CORPUS" not in os.environ:
        return
    model = Path(os.environ["DINFER_CORPUS"]) / "tflite" / SMALL_MODEL
    times = [seconds_and_gigabytes(model, cache=cache)[0] for _ in range(1 + STARTS)][1:]
    yield "dinfer run, start to exit, s", SMALL_MODEL, statistics.median(times), 1.0


def text_rows(folder: Path, cache: Path) -> Iterator[Row]:
    model, data, result = folder / "sum.onnx", folder / "values.txt", folder / "sum.npy"
    graph = "(float[n, 10] x) => (double y) { d = Cast<to = 11>(x) y = ReduceSum<keepdims = 0>(d) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> sum {graph}'), model)
    seconds_and_gigabytes(model, cache=cache)
    block = np.random.default_rng(0).uniform(0, 100, (VALUES // 100, 10)).astype(np.float32)
    styles = {"6 digits": ("%g", " "), "CSV, 9 digits": ("%.9g", ","), "savetxt's 19 digits": ("%.18e", " ")}
    for style, (form, delimiter) in styles.items():
        np.savetxt(data, block, form, delimiter)
        data.write_bytes(data.read_bytes() * 10)
        seconds, gigabytes = seconds_and_gigabytes(model, "-d", data, "-w", result, cache=cache)
        np.testing.assert_allclose(np.load(result), 10 * block.sum(dtype=np.float64), rtol=1e-8)
        yield "dinfer run on 10 million text values, s", style, seconds, 5.0
        yield "dinfer run on 10 million text values, peak GB", style, gigabytes, 1.0


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        yield from start_rows(Path(name) / "cache")
        yield from text_rows(Path(name), Path(name) / "cache")


if __name__ == "__main__":
    report(rows())
