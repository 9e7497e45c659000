"""`dinfer serve MODEL`, as a user would start it."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import dinfer
from contenders.judging import allowing_another_engine
from contenders.models import Model
from contenders.processes import Program, running
from contenders.server import Server

_COMMAND = Path(sys.executable).with_name("dinfer")
_TUNING_SAMPLES = 16


def start(
    models: Sequence[Model], *flags: object, cache: Path | None = None
) -> contextlib.AbstractContextManager[Server]:
    [model] = models
    return serving(model.path, "--name", model.name, *flags, cache=cache)


@contextlib.contextmanager
def serving(source: Path, *flags: object, cache: Path | None = None) -> Iterator[Server]:
    with started(source, *flags, variables={"DINFER_CACHE": str(cache)} if cache else {}) as (program, ready):
        yield Server(program, ready["address"])


@contextlib.contextmanager
def started(
    source: Path, *flags: object, variables: Mapping[str, str] | None = None
) -> Iterator[tuple[Program, dict[str, str]]]:
    """With the addresses that it prints."""
    with running([_COMMAND, "serve", source, "--grpc-port", 0, "--json", *flags], variables) as program:
        yield program, json.loads(program.read_line())


@contextlib.contextmanager
def start_tuned(models: Sequence[Model], cache: Path) -> Iterator[Server]:
    """With `-c auto`, which chooses the batch size too. It is given samples, as its documentation advises."""
    [model] = models
    with tempfile.TemporaryDirectory() as folder:
        flags: list[object] = ["-c", "auto"]
        for index, sample in enumerate(model.samples[:_TUNING_SAMPLES]):
            np.savez(file := Path(folder, f"{index}.npz"), **sample)
            flags += ["--sample", file]
        with start(models, *flags, cache=cache) as server:
            with dinfer.Client(server.address) as client:
                [status] = client.status()["models"]
            choice = " + ".join(stage["backend"] for stage in status["stages"])
            choice += f", batches of {status['max_batch']}" if status["max_batch"] > 1 else ""
            yield replace(server, choice=choice, judge=allowing_another_engine)
