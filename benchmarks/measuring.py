"""What the benchmarks share: their models, the bare engines, the timing and the report."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from dinfer.ir.dialects.hub import download
from dinfer_workers.backends.onnxruntime.saturation import kernels_saturate

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MINILM_NAME = "MiniLM 1x128"
SECONDS_PER_COMPARISON = 4.0

Row = tuple[str, str, float, float | None]  # what, detail, figure, target


def medians_ms(
    *sides: Callable[[], object], seconds: float = SECONDS_PER_COMPARISON, runs_per_turn: int = 5
) -> list[float]:
    times: list[list[float]] = [[] for _ in sides]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(times[0]) < 4 * runs_per_turn:
        for side, samples in zip(sides, times, strict=True):
            side()  # the other side has just emptied the caches
            for _ in range(runs_per_turn):
                start = time.perf_counter()
                side()
                samples.append(time.perf_counter() - start)
    return [statistics.median(samples) * 1000 for samples in times]


def bare_engine(
    path: Path, inputs: dict[str, np.ndarray], threads: int = 1
) -> Callable[[], list[np.ndarray]]:
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        if kernels_saturate():  # elsewhere it would only slow the engine down
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    feeds = [
        (d["index"], array) for d, array in zip(interpreter.get_input_details(), inputs.values(), strict=True)
    ]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run() -> list[np.ndarray]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def minilm_inputs() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def models() -> Iterator[tuple[str, Path, dict[str, np.ndarray]]]:
    yield MINILM_NAME, download(MINILM), minilm_inputs()
    if "DINFER_CORPUS" not in os.environ:
        return
    folder, rng = Path(os.environ["DINFER_CORPUS"]), np.random.default_rng(0)
    for model in json.loads((folder / "manifest.json").read_text())["models"]:
        inputs = {}
        for place, info in enumerate(model["inputs"]):
            shape = model.get("tested_shapes", {}).get(info["name"], info["shape"])
            value = model.get("fixed_inputs", {}).get(info["name"], rng.uniform(1, 2, shape))
            inputs[info["name"] or f"input_{place}"] = np.asarray(value, info["dtype"])
        yield model["name"], folder / model["file"], inputs


def report(rows: Iterable[Row]) -> None:
    """Prints each row as it comes, and exits with 1 if one misses its target."""
    missed = False
    for what, detail, figure, target in rows:
        verdict = "" if target is None else f"target {target}" + ("" if figure <= target else "  MISSED")
        missed |= "MISSED" in verdict
        print(f"{what:<62}{detail:>22}{figure:8.3f}  {verdict}", flush=True)
    sys.exit(missed)
