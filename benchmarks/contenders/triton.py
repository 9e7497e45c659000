"""Triton as a contender: each model runs in its Python backend, in the same engine as the others use."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from contenders import tritonserver
from contenders.contender import MAX_BATCH
from contenders.engine import Tensors
from contenders.models import Model
from contenders.server import Server
from dinfer.machine import available_cores
from dinfer.runtime.wire.datatypes import DATATYPES

# Two for each core were no faster on the smallest model, and slower on the others.
INSTANCES_PER_CORE = 1


@contextlib.contextmanager
def start(models: Sequence[Model], batching: bool = False, http_port: int | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as repository:
        for model in models:
            (folder := Path(repository, model.name, "1")).mkdir(parents=True)
            (folder.parent / "config.pbtxt").write_text(_config(model, batching))
            shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "model.py")
        with tritonserver.serving(Path(repository), http_port=http_port) as (program, address):
            yield Server(program, address)


def _config(model: Model, batching: bool) -> str:
    def described(kind: str, tensors: Tensors) -> Iterator[str]:
        for name, array in tensors.items():
            datatype, dims = DATATYPES[array.dtype], list(array.shape[batching:])
            yield f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}'

    parameters = {"path": model.path, "has_free_batch": model.has_free_batch}
    lines = [
        'backend: "python"',
        *described("input", model.samples[0]),
        *described("output", model.answers[0]),
        f"instance_group {{ kind: KIND_CPU count: {INSTANCES_PER_CORE * available_cores()} }}",
        *(
            f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(str(value))} }} }}'
            for key, value in parameters.items()
        ),
    ]
    if batching:
        # With no delay, as dinfer's is. A model of a fixed batch gains too: model.py runs its requests in
        # turn, but they reach it in one message.
        lines += [f"max_batch_size: {MAX_BATCH}", "dynamic_batching {}"]
    return "\n".join(lines)
