"""What dinfer costs over the bare engines, and how fast it plans. Run it on an idle machine.

    python benchmarks/overhead.py [in-process] [split] [planning]

Models come from the hub and, if it is set, from the folder DINFER_CORPUS. The two sides of each ratio take
turns within one run, and medians are compared. It exits with 1 if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper

import dinfer
from dinfer.dialects.hub import download

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
COMMAND = Path(sys.executable).with_name("dinfer")
SECONDS_PER_COMPARISON = 4.0
RUNS_PER_TURN = 5

Row = tuple[str, str, float, float | None]  # what, detail, figure, target


def medians_ms(*sides: Callable[[], object], seconds: float = SECONDS_PER_COMPARISON) -> list[float]:
    times: list[list[float]] = [[] for _ in sides]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(times[0]) < 4 * RUNS_PER_TURN:
        for side, samples in zip(sides, times, strict=True):
            side()  # the other side has just emptied the caches
            for _ in range(RUNS_PER_TURN):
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
    yield "MiniLM 1x128", download(MINILM), minilm_inputs()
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


def in_process() -> Iterator[Row]:
    for name, path, inputs in models():
        bare = bare_engine(path, inputs)
        if medians_ms(bare, seconds=0.1)[0] >= 1:
            with dinfer.load(path, threads=1) as model:
                engine_ms, dinfer_ms = medians_ms(bare, lambda: model.run(inputs))  # noqa: B023
            yield (
                f"load().run / engine: {name}",
                f"{dinfer_ms:.3f} / {engine_ms:.3f} ms",
                dinfer_ms / engine_ms,
                1.05,
            )


def split() -> Iterator[Row]:
    inputs = minilm_inputs()
    bare = bare_engine(download(MINILM), inputs)
    with (
        dinfer.serve(MINILM, stages=3, replicas=1, threads=1, ray="local") as server,
        dinfer.Client(server.address) as client,
    ):
        np.testing.assert_allclose(client.infer("model", inputs)["last_hidden_state"], bare()[0], atol=1e-4)
        engine_ms, served_ms = medians_ms(bare, lambda: client.infer("model", inputs), seconds=15)
    yield (
        "MiniLM, 3 stages by gRPC / unsplit",
        f"{served_ms:.2f} / {engine_ms:.2f} ms",
        served_ms / engine_ms,
        1.15,
    )


def command_seconds(*arguments: object) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([COMMAND, *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def residual_chain(layers: int, path: Path) -> Path:
    """Its Add layers go to the mock and the rest do not, so it has a boundary at every other layer."""
    nodes = []
    for block in range(layers // 2):
        nodes.append(helper.make_node("Tanh", [f"x{block}"], [f"t{block}"]))
        nodes.append(helper.make_node("Add", [f"x{block}", f"t{block}"], [f"x{block + 1}"]))
    ends = [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", 8]) for n in (0, layers // 2)]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:])
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def planning() -> Iterator[Row]:
    yield "dinfer --help, s", "", command_seconds("--help"), 0.4
    yield (
        "dinfer plan MiniLM --stages 3, s",
        "",
        command_seconds("plan", download(MINILM), "--stages", 3),
        3.0,
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = [residual_chain(layers, Path(folder, f"{layers}.onnx")) for layers in (2, 5_000, 20_000)]
        for backends in ("onnxruntime", "mock,onnxruntime"):
            start, small, large = (
                command_seconds("plan", p, "--stages", 8, "-c", backends, "--json") for p in paths
            )
            per_layer = (large - start) / (small - start) / 4  # 1 if linear, 4 if quadratic
            yield (
                f"time per layer, 20,000 / 5,000: -c {backends}",
                f"{large:.2f} s, {small:.2f} s",
                per_layer,
                1.3,
            )


def main() -> None:
    parts = {"in-process": in_process, "split": split, "planning": planning}
    missed = False
    for part in sys.argv[1:] or parts:
        for what, detail, figure, target in parts[part]():
            verdict = "" if target is None else f"target {target}" + ("" if figure <= target else "  MISSED")
            missed |= "MISSED" in verdict
            print(f"{what:<62}{detail:>22}{figure:8.3f}  {verdict}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
