"""A generated 6 GB model on four workers of 2.5 GB, in each format. It needs Linux and 25 GB of disk.

    python benchmarks/memory.py [onnxruntime] [litert] [openvino] [reference]

The kernel refuses each worker any allocation past the limit (RLIMIT_DATA), and every answer is checked.
Resident memory also counts the mapped pages of files. It exits with 1 if a target is missed.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from measuring import Row, report

from dinfer.ir.graph.scratch import scratch_folder
from tests.support.large_model import write_large_model
from tests.support.limited_serving import serve_limited

GB = 10**9
LAYERS, WIDTH = 90, 4096
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4
WORKERS, WORKER_GB, COORDINATOR_GB = 4, 2.5, 1.0
FORMATS = {"onnxruntime": "onnx", "litert": "tflite", "openvino": "tflite", "reference": "onnx"}


def rows(backend: str) -> Iterator[Row]:
    limit, what = int(WORKER_GB * GB), f"{MODEL_BYTES / GB:.2f} GB of {FORMATS[backend]} on {backend}"
    with scratch_folder(MODEL_BYTES) as folder:
        answers = write_large_model(path := Path(folder, f"large.{FORMATS[backend]}"), LAYERS, WIDTH)
        start = time.monotonic()
        coordinator, workers = serve_limited(
            path, answers, backend, WORKERS, limit, "--stages", WORKERS, allocation_limit=limit
        )
    yield what, f"{len(workers)} workers, s", time.monotonic() - start, None
    yield "  coordinator", "peak resident, GB", coordinator.peak_resident / GB, COORDINATOR_GB
    yield "  largest worker", "peak allocated, GB", max(w.peak_allocated for w in workers) / GB, WORKER_GB
    # LiteRT maps its file and holds the GIL while it repacks, so nothing can release those pages meanwhile.
    target = None if backend == "litert" else WORKER_GB
    yield "  largest worker", "peak resident, GB", max(w.peak_resident for w in workers) / GB, target
    yield "  largest worker", "serving, GB", max(w.resident for w in workers) / GB, WORKER_GB


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["onnxruntime", "litert"]
    if unknown := set(chosen) - FORMATS.keys():
        sys.exit(f"Unknown backend {', '.join(unknown)}; expected some of {', '.join(FORMATS)}.")
    report(row for backend in chosen for row in rows(backend))
