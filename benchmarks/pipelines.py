"""An ensemble of three Python models, and calls between them, beside Triton on the same repository.

    python benchmarks/pipelines.py

Run it on an idle machine, after `make peers`. Each model has one instance and only adds one, so the time is
the servers' own. The two take turns. It exits with 1 if a target is missed.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from contenders import dinfer_serve, tritonserver
from contenders.contender import CONCURRENCY
from contenders.models import Model
from contenders.processes import clean_up_on_sigterm
from contenders.server import Server
from measuring import Row, report

STEPS = ("first", "second", "third")
SIZES = {"64 B": 16, "602 kB": 3 * 224 * 224}
RATE_TARGET, LATENCY_TARGET, ADDED_TARGET_MS = 1.25, 0.8, 0.2
SCRIPT = Path(__file__).with_name("contenders") / "pipeline_model.py"
TENSORS = """
    input { name: "x" data_type: TYPE_FP32 dims: -1 }
    output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""


def write_repository(folder: Path) -> None:
    def add(name: str, config: str) -> Path:
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(TENSORS + config)
        return folder / name / "1"

    for name, callees in (dict.fromkeys(STEPS, ()) | {"two_calls": STEPS[1:]}).items():
        calls = f'parameters {{ key: "calls" value {{ string_value: "{" ".join(callees)}" }} }}'
        config = f'backend: "python" instance_group {{ kind: KIND_CPU count: 1 }} {calls}'
        shutil.copy(SCRIPT, add(name, config) / "model.py")
    for name, models in {"one_step": STEPS[:1], "three_steps": STEPS}.items():
        steps = "".join(
            f'step {{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
            f'output_map {{ key: "y" value: "{result}" }} }}\n'
            for model, (source, result) in zip(models, pairwise(["x", *models[:-1], "y"]), strict=True)
        )
        add(name, f'platform: "ensemble" ensemble_scheduling {{ {steps} }}')


def checked(servers: Sequence[Server], name: str, adds: int, size: int) -> Model:
    samples = [{"x": np.arange(start, start + size, dtype=np.float32)} for start in range(2 * CONCURRENCY)]
    model = Model(name, SCRIPT, samples, [{"y": each["x"] + adds} for each in samples], has_free_batch=False)
    for server in servers:
        server.prepare(model)
    return model


def rows(servers: Sequence[Server], rounds: int, seconds: float) -> Iterator[Row]:
    def medians(figure: Callable[[Server], float]) -> list[float]:
        turns = [[figure(server) for server in servers] for _ in range(rounds)]
        return [statistics.median(figures) for figures in zip(*turns, strict=True)]

    def rate(model: Model, server: Server) -> float:
        return server.throughput(model, seconds).requests_per_second

    def latency_ms(model: Model, server: Server) -> float:
        return server.latency(model, seconds / 2).median_ms

    def added_ms(short: Model, longer_by_two: Model, server: Server) -> float:
        return (latency_ms(longer_by_two, server) - latency_ms(short, server)) / 2

    for label, size in SIZES.items():
        model = checked(servers, "three_steps", 3, size)
        own, peer = medians(partial(rate, model))
        yield (
            f"three steps, {label}: Triton's rate / dinfer's",
            f"{peer:.0f} / {own:.0f}",
            peer / own,
            1 / RATE_TARGET,
        )
        own, peer = medians(partial(latency_ms, model))
        yield "  latency / Triton's", f"{own:.3f} / {peer:.3f} ms", own / peer, LATENCY_TARGET
    for what, short, long in (("step", "one_step", "three_steps"), ("call", "first", "two_calls")):
        models = checked(servers, short, 1, SIZES["64 B"]), checked(servers, long, 3, SIZES["64 B"])
        own, peer = medians(partial(added_ms, *models))
        yield f"each further {what}, 64 B, ms", f"Triton {peer:.3f} ms", own, ADDED_TARGET_MS


def measure(rounds: int, seconds: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_repository(repository := Path(folder))
        with dinfer_serve.serving(repository) as ours, tritonserver.serving(repository) as theirs:
            yield from rows((ours, Server(*theirs)), rounds, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of a turn under load")
    clean_up_on_sigterm()
    report(measure(**vars(parser.parse_args())))
