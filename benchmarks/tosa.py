"""Runs each stateless model with `-c tosa,reference`: how much of it lowers, and how far its answers move.

    python benchmarks/tosa.py [PART_OF_A_NAME ...]

Models come from the hub and, if it is set, from the folder DINFER_CORPUS. The figure is the largest
difference from the reference backend, in thousandths of an output's peak. It exits with 1 if a float model's
is over the bound. An integer model has none, as a step's difference in one layer grows in the next:
`dinfer verify` judges those layer by layer.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np
from measuring import Row, models, report

import dinfer
from dinfer.ir.dialects import get_dialect
from dinfer.measure.verify.difference import USUAL

FLOAT_BOUND = 0.1
BOUNDS = {"basic_pitch_f32.tflite": 1.0}  # LiteRT's own kernels differ from each other by as much


def varied(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Bytes over their whole range. Wider integers may be indices, and stay as they are."""
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(0, 256, x.shape).astype(x.dtype) if x.dtype in (np.int8, np.uint8) else x
        for name, x in inputs.items()
    }


def share_of_peak(actual: np.ndarray, expected: np.ndarray) -> float:
    """Beyond the floor that the usual bound for floats has, for outputs that are near zero throughout."""
    actual, expected = actual.astype(float), expected.astype(float)
    error = max(np.abs(actual - expected).max(initial=0) - USUAL.floor, 0)
    return float(error / (np.abs(expected).max(initial=0) or 1))


def differences(wanted: list[str]) -> Iterator[Row]:
    for name, path, inputs in models():
        if wanted and not any(part in name for part in wanted):
            continue
        with dinfer.load(path, backends="reference", threads=1) as model:
            graph, inputs = model.plan.graph, varied(inputs)
            if get_dialect(graph.dialect).keeps_state(graph):
                continue
            expected = model.run(inputs)
        with dinfer.load(
            path, backends="tosa,reference", threads=1, fallback=False, keep_slivers=True
        ) as model:
            model.run(inputs)
            start = time.perf_counter()
            actual = model.run(inputs)
            seconds = time.perf_counter() - start
            places = [part.backend for part in model.plan.partitions for _ in part.subgraph.layers]
        is_float = not any(info.dtype in (np.int8, np.uint8, np.int16) for info in graph.tensors.values())
        yield (
            f"tosa: {name}",
            f"{places.count('tosa')}/{len(places)} layers, {seconds:.2f} s",
            1000 * max(share_of_peak(actual[output], expected[output]) for output in expected),
            BOUNDS.get(name, FLOAT_BOUND) if is_float else None,
        )


if __name__ == "__main__":
    report(differences(sys.argv[1:]))
