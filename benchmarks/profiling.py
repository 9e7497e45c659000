"""What profiling costs when it is on. Run it on an idle machine.

    python benchmarks/profiling.py

The model is six tiny layers, so that nearly all the time is dinfer's own. The same model is loaded once for
each setting, they take turns within one run, and medians are compared. It exits with 1 if a target is missed.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from measuring import Row, medians_ms, report

import dinfer

TINY = """<ir_version: 10, opset_import: ["" : 21]> tiny (float[8] x) => (float[8] y) {
    a = Sin(x) b = Cos(a) c = Sin(b) d = Cos(c) e = Sin(d) y = Cos(e) }"""
INPUTS = {"x": np.zeros(8, np.float32)}
# Each with the most microseconds that it may add to a request, for each stage.
SETTINGS: dict[str, tuple[dict[str, Any], float | None]] = {
    "spans": ({}, 100),
    "with counters": ({"counter_period": 0.01}, 100),
    "with layers": ({"layers": True}, None),
}


def costs(path: Path, backend: str, stages: int) -> Iterator[Row]:
    load = partial(dinfer.load, path, backends=backend, stages=stages, threads=1)
    for name, (settings, target) in SETTINGS.items():
        with load() as plain, load() as profiled, profiled.profile(**settings):
            off, on = medians_ms(partial(plain.run, INPUTS), partial(profiled.run, INPUTS), seconds=1)
        what = f"added µs a stage: {backend} in {stages}, {name}"
        yield what, f"{on:.3f} / {off:.3f} ms", 1000 * (on - off) / stages, target


def afterwards(path: Path, stages: int) -> Iterator[Row]:
    load = partial(dinfer.load, path, stages=stages, threads=1)
    with load() as plain, load() as profiled:
        with profiled.profile(layers=True, counter_period=0.01):
            profiled.run(INPUTS)
        never, after = medians_ms(partial(plain.run, INPUTS), partial(profiled.run, INPUTS), seconds=1)
    yield (
        f"after a profile / never profiled, in {stages}",
        f"{after:.4f} / {never:.4f} ms",
        after / never,
        1.05,
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(TINY), path := Path(folder, "tiny.onnx"))
        for stages in (1, 3):
            yield from afterwards(path, stages)
            for backend in ("onnxruntime", "reference"):
                yield from costs(path, backend, stages)


if __name__ == "__main__":
    report(rows())
