"""How long a repository of small models takes to load, and what clients see of a version change.

    python benchmarks/repository.py

It exits with 1 if a target is missed.
"""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import tritonclient.grpc as triton
from measuring import Row, report
from tritonclient.utils import InferenceServerException

import dinfer

MODELS, CHANGES, CLIENTS = 50, 10, 8
WIDTH, DEPTH = 256, 4  # 1 MiB of weights
LONGEST_SECONDS = 300


def write_model(path: Path, seed: int) -> np.ndarray:
    """Gives its answer to a row of ones."""
    weights = np.random.default_rng(seed).normal(0, 0.1, (DEPTH, WIDTH, WIDTH)).astype(np.float32)
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Relu(m{n})" for n in range(DEPTH))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> '
        f"model (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{DEPTH}) {{ {layers} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    path.parent.mkdir(parents=True)
    onnx.save(model, path)
    answer = np.ones((1, WIDTH))
    for weight in weights:
        answer = np.maximum(answer @ weight, 0)
    return answer


def ask(client: triton.InferenceServerClient, name: str) -> tuple[int, np.ndarray]:
    given = triton.InferInput("h0", [1, WIDTH], "FP32").set_data_from_numpy(np.ones((1, WIDTH), np.float32))
    result = client.infer(name, [given], client_timeout=30)
    return int(result.get_response().model_version), result.as_numpy(f"h{DEPTH}")


def is_wrong(answer: np.ndarray, expected: np.ndarray) -> bool:
    return not np.allclose(answer, expected, atol=1e-3)


def memory_gb() -> float:
    """Of this process and all of Ray's. A page that several share counts once."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e9


def many_models(folder: Path) -> Iterator[Row]:
    expected = {}
    for number in range(MODELS):
        expected[f"m{number}"] = write_model(folder / f"m{number}/1/model.onnx", number)
        (folder / f"m{number}/config.pbtxt").write_text("max_batch_size: 8 dynamic_batching {}")
    start = time.monotonic()
    with dinfer.serve(folder, ray="local") as server, triton.InferenceServerClient(server.address) as client:
        seconds = time.monotonic() - start
        wrong = sum(is_wrong(ask(client, name)[1], answer) for name, answer in expected.items())
        yield f"Seconds to serve {MODELS} models of 1 MiB, with Ray's start", "", seconds, 30
        yield "GB that all processes then hold", "", memory_gb(), 3
        yield "Wrong answers", f"of {MODELS}", wrong, 0


def version_changes(folder: Path) -> Iterator[Row]:
    expected = {1: write_model(folder / "m/1/model.onnx", 1)}
    latencies, failures, seen, waits = [], [], set(), []
    stop, end = threading.Event(), time.monotonic() + LONGEST_SECONDS

    def keep_asking(client: triton.InferenceServerClient) -> None:
        while not stop.is_set() and (start := time.monotonic()) < end:
            try:
                version, answer = ask(client, "m")
            except InferenceServerException as error:
                failures.append(str(error))
                continue
            latencies.append(time.monotonic() - start)
            seen.add(version)
            if is_wrong(answer, expected[version]):
                failures.append(f"not the answer of version {version}")

    with (
        dinfer.serve(folder, ray="local", watch=True) as server,
        triton.InferenceServerClient(server.address) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        calls = [pool.submit(keep_asking, client) for _ in range(CLIENTS)]
        try:
            for version in range(2, CHANGES + 2):
                expected[version] = write_model(folder / "m/.coming/model.onnx", version)
                os.rename(folder / "m/.coming", folder / f"m/{version}")
                start = time.monotonic()
                while version not in seen and time.monotonic() < end:
                    time.sleep(0.01)
                waits.append(time.monotonic() - start)
        finally:
            stop.set()
        for call in calls:
            call.result()
    yield f"Requests failed or wrong over {CHANGES} version changes", f"of {len(latencies)}", len(failures), 0
    yield "Versions that never answered", "", len(expected.keys() - seen), 0
    yield "Seconds from a version's arrival to its first answer", "median", statistics.median(waits), None
    median = f"median {statistics.median(latencies) * 1000:.1f}"
    yield "Milliseconds for the slowest request", median, max(latencies) * 1000, None


def rows() -> Iterator[Row]:
    for measure in (many_models, version_changes):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder))


if __name__ == "__main__":
    report(rows())
