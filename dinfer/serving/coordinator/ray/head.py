"""The process that owns an embedded Ray: `python -m dinfer.serving.coordinator.ray.head FOLDER CORES`.

It prints Ray's address. Its parent ends it; if the parent ends first, it stops Ray and cleans up by itself.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Sequence

import psutil

from dinfer._core import remove_abandoned_memory

# dinfer keeps no tensor in Ray's object store. This is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 80 << 20
_EXIT_SECONDS = 10.0


def main(folder: str, cores: str) -> None:
    parent = os.getppid()
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a command that a model runs would wait for input
    import ray
    from ray._private.node import Node

    # Even with no dashboard, Ray starts that process to report usage, and waits for it. The other is the
    # autoscaler's. Each takes a second to start, and neither has any work here.
    for method in ("start_api_server", "start_monitor"):
        setattr(Node, method, lambda *_, **__: None)
    try:
        ray.init(
            "local",
            num_cpus=int(cores),
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
        )
        with address_pipe:
            print(ray.get_runtime_context().gcs_address, file=address_pipe)
        # The end of the input alone would not do: a child that the parent has forked keeps it open.
        while os.getppid() == parent and not select.select([from_parent], [], [], 0.2)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end(psutil.Process().children(recursive=True))
        remove_abandoned_memory()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's own exit hook would wait for the processes that are now gone


def end_family(head: int) -> None:
    """For its parent. Ray's own shutdown would return while its workers and agents still run."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        descendants = psutil.Process(head).children(recursive=True)
        os.killpg(head, signal.SIGKILL)  # which also gets any that it has started since
        _end(descendants)


def _end(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_running(process: psutil.Process) -> bool:
    """A process shows as a zombie while its other threads, which still hold its locks, are ending."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
