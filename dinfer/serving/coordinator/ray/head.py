"""The process that owns an embedded Ray: `python -m dinfer.serving.coordinator.ray.head FOLDER CORES`.

It prints Ray's address and runs until something is written to its standard input, or its parent ends.
Then it stops Ray and removes what that leaves behind.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

import psutil

from dinfer._core import remove_abandoned_memory

# dinfer keeps no tensor in Ray's object store. This is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 80 << 20
_EXIT_SECONDS = 10.0


def main(folder: str, cores: str) -> None:
    parent = os.getppid()
    address_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray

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
        while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        remove_abandoned_memory()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's own exit hook would wait for the processes that are now gone


def _end_descendants() -> None:
    """Ray's shutdown returns while its workers and agents still run."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_running, descendants)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_running(process: psutil.Process) -> bool:
    """A process shows as a zombie while its other threads, which still hold its locks, are ending."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
