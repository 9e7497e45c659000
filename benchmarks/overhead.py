"""What dinfer costs over the bare engines, and how fast it plans. Run it on an idle machine.

    python benchmarks/overhead.py [in-process] [split] [planning]

Models come from the hub and, if it is set, from the folder DINFER_CORPUS. The two sides of each ratio take
turns within one run, and medians are compared. It exits with 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from measuring import MINILM, Row, bare_engine, medians_ms, minilm_inputs, models, report
from onnx import TensorProto, helper

import dinfer
from dinfer.ir.dialects.hub import download

COMMAND = Path(sys.executable).with_name("dinfer")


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
        1.08,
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
    report(row for part in sys.argv[1:] or parts for row in parts[part]())


if __name__ == "__main__":
    main()
