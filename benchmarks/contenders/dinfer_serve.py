"""`dinfer serve MODEL`, as a user would start it."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import dinfer
from contenders.contender import MAX_BATCH
from contenders.models import Model
from contenders.processes import running
from contenders.server import Server

_COMMAND = Path(sys.executable).with_name("dinfer")


@contextlib.contextmanager
def start(models: Sequence[Model], *flags: object, cache: Path | None = None) -> Iterator[Server]:
    [model] = models
    command = [_COMMAND, "serve", model.path, "--name", model.name, "--grpc-port", 0, "--json", *flags]
    with running(command, {"DINFER_CACHE": str(cache)} if cache else {}) as program:
        yield Server(program, json.loads(program.read_line())["address"])


@contextlib.contextmanager
def start_tuned(models: Sequence[Model], cache: Path) -> Iterator[Server]:
    """With `-c auto` and batching. It is given a sample, as its documentation advises."""
    [model] = models
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.npy") for name in model.samples[0]]
        for file, array in zip(files, model.samples[0].values(), strict=True):
            np.save(file, array)
        flags = ["-c", "auto", "--sample", ",".join(map(str, files))]
        flags += ["--max-batch", MAX_BATCH] if model.has_free_batch else []
        with start(models, *flags, cache=cache) as server:
            with dinfer.Client(server.address) as client:
                [status] = client.status()["models"]
            choice = " + ".join(stage["backend"] for stage in status["stages"])
            choice += f", batches of {status['max_batch']}" if status["max_batch"] > 1 else ""
            # It may have chosen another engine, which rounds otherwise.
            yield replace(server, choice=choice, share_of_peak=1e-3, steps=3)
