"""The real Triton server from the nvidia-pytriton wheel, with the only backend that it has: Python's.

Models run in that backend's own processes. PyTriton's proxy, which would add a hop, is not used.
"""

import contextlib
import os
import secrets
import socket
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# Relative, since the tests import this module too, as a part of `benchmarks`.
from .environments import environment, site_packages
from .processes import LOOPBACK, Program, free_port, running

_START_SECONDS = 120


@contextlib.contextmanager
def serving(repository: Path, *flags: str, http_port: int | None = None) -> Iterator[tuple[Program, str]]:
    """Gives its processes and its gRPC address, once its models have loaded."""
    packages = site_packages(venv := environment("triton"))
    home, port = packages / "pytriton" / "tritonserver", free_port()
    with tempfile.TemporaryDirectory() as backends, _shared_memory_prefix() as prefix:
        _link_backend(home, Path(backends, "python"))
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
            *flags,
        ]
        libraries = [*packages.glob("*triton*.libs"), home / "lib", sysconfig.get_config_var("LIBDIR")]
        variables = {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            # The backend ignores PYTHONPATH, and takes the packages of the first Python on the PATH.
            "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        }
        with running(command, variables) as program:
            _wait_until_listening(program, http_port or port)
            yield program, f"{LOOPBACK}:{port}"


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
    folder.mkdir()
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    for file in {path.name: path for path in (*(home / "backends" / "python").iterdir(), stub)}.values():
        (folder / file.name).symlink_to(file)
    (folder / "contenders").symlink_to(Path(__file__).resolve().parent)  # for model.py to import


def _wait_until_listening(program: Program, port: int) -> None:
    """It opens gRPC's port and then HTTP's once every model has loaded, and ends if one cannot."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        program.check_running()
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.1)
    program.fail(f"was not ready after {_START_SECONDS} s")
