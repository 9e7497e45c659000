"""The real Triton server from the nvidia-pytriton wheel, with the only backend that it has: Python's.

The model runs in that backend's own processes. PyTriton's proxy, which would add a hop, is not used.
"""

import contextlib
import json
import os
import secrets
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import dinfer
from contenders.contender import MAX_BATCH
from contenders.engine import Tensors
from contenders.environments import environment, site_packages
from contenders.models import Model
from contenders.processes import LOOPBACK, Program, free_port, running
from contenders.server import Server
from dinfer.compiler.planner.estimates.machine import available_cores
from dinfer.runtime.wire.datatypes import DATATYPES

# Two for each core were no faster on the smallest model, and slower on the others.
INSTANCES_PER_CORE = 1
_START_SECONDS = 120


@contextlib.contextmanager
def start(models: Sequence[Model], batching: bool = False, http_port: int | None = None) -> Iterator[Server]:
    packages = site_packages(venv := environment("triton"))
    home, port = packages / "pytriton" / "tritonserver", free_port()
    with tempfile.TemporaryDirectory() as folder, _shared_memory_prefix() as prefix:
        backends, repository = Path(folder, "backends"), Path(folder, "models")
        _link_backend(home, backends / "python")
        for model in models:
            (repository / model.name / "1").mkdir(parents=True)
            (repository / model.name / "config.pbtxt").write_text(_config(model, batching))
            shutil.copy(Path(__file__).with_name("triton_model.py"), repository / model.name / "1/model.py")
        command = [
            home / "bin" / "tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backends}",
            f"--backend-config=python,shm-region-prefix-name={prefix}",
            f"--grpc-address={LOOPBACK}",
            f"--grpc-port={port}",
            # It is spared all work that the load does not need, though dinfer keeps its metrics on.
            *(
                [f"--http-address={LOOPBACK}", f"--http-port={http_port}"]
                if http_port
                else ["--allow-http=false"]
            ),
            "--allow-metrics=false",
            "--log-info=false",
            "--exit-timeout-secs=0",
        ]
        libraries = [*packages.glob("*triton*.libs"), home / "lib", sysconfig.get_config_var("LIBDIR")]
        variables = {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            # The backend ignores PYTHONPATH, and takes the packages of the first Python on the PATH.
            "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        }
        with running(command, variables) as program:
            _wait_until_ready(program, address := f"{LOOPBACK}:{port}", models)
            yield Server(program, address)


@contextlib.contextmanager
def _shared_memory_prefix() -> Iterator[str]:
    """A Triton that is ended at once leaves its regions behind."""
    prefix = f"triton-{secrets.token_hex(8)}-"
    try:
        yield prefix
    finally:
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)


def _link_backend(home: Path, folder: Path) -> None:
    """The wheel has a stub for each version of Python, and none where the server looks for it."""
    folder.mkdir(parents=True)
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    for file in {path.name: path for path in (*(home / "backends" / "python").iterdir(), stub)}.values():
        (folder / file.name).symlink_to(file)
    (folder / "contenders").symlink_to(Path(__file__).resolve().parent)  # for model.py to import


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


def _wait_until_ready(program: Program, address: str, models: Sequence[Model]) -> None:
    """It opens its port once every model has loaded, and ends if one cannot."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        program.check_running()
        with contextlib.suppress(dinfer.Error), dinfer.Client(address) as client:
            client.metadata(models[0].name, timeout=5)
            return
        time.sleep(0.1)
    program.fail(f"was not ready after {_START_SECONDS} s")
