"""perf_analyzer's load on a server, over gRPC."""

import csv
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from contenders.environments import perf_analyzer
from contenders.models import Model

# It stops after three windows that agree, and lets each run for a fifth longer than it was asked to.
_WINDOWS, _OVERRUN = 3, 1.2


class Load(NamedTuple):
    requests: int
    requests_per_second: float
    median_ms: float


def apply_load(address: str, model: Model, is_batched: bool, concurrency: int, seconds: float) -> Load:
    window_ms = max(1, round(seconds * 1000 / _WINDOWS / _OVERRUN))
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.csv")
        command = [perf_analyzer(), "-i", "grpc", "-u", address, "-m", model.name, "-f", report]
        command += ["--concurrency-range", concurrency, "--input-data", folder]
        # Any windows agree, so that each contender is timed for as long. The rounds show the spread.
        command += ["--measurement-interval", window_ms, "--stability-percentage", 100_000]
        for name, array in model.samples[0].items():
            array.tofile(Path(folder, name))
            command += ["--shape", f"{name}:{','.join(map(str, array.shape[is_batched:]))}"]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=4 * seconds + 60
        )
        said = result.stdout + result.stderr
        if result.returncode or not report.exists() or re.search("error|fail", said, re.I):
            sys.exit(f"{said}\nperf_analyzer failed on {model.name}. A window may be too short for it.")
        [row] = csv.DictReader(report.read_text().splitlines())
    # Those that were under way at the end are answered, but not counted.
    requests = int(re.findall(r"Request count: (\d+)", said)[0]) + concurrency
    return Load(requests, float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000)
