"""A model served by real commands on workers with little memory, and what each process took. Linux only."""

import contextlib
import resource
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import dinfer
from tests.support.processes import running


@dataclass
class Memory:
    """In bytes. Resident memory includes mapped pages of files, which the system can take back."""

    peak_resident: int = 0
    peak_allocated: int = 0
    resident: int = 0
    """While serving."""


def serve_limited(path, answers, backend, workers, limit, *flags, allocation_limit=None):
    """Checks the answers. Gives the coordinator's Memory, and that of each worker that got a stage.

    The kernel refuses a worker any allocation past `allocation_limit`, which counts untouched pages too.
    """
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for _ in range(workers):
            line = ("worker", "-c", backend, "--threads", 1, "--listen", "127.0.0.1:0")
            hosts.append(cleanup.enter_context(running(*line)))
            if allocation_limit:
                resource.prlimit(hosts[-1].pid, resource.RLIMIT_DATA, (allocation_limit, allocation_limit))
        memories = {host.pid: cleanup.enter_context(_watching(host.pid)) for host in hosts}
        remote = ",".join(host.address for host in hosts)
        ports = ("--grpc-port", 0, "--http-port", 0, "--metrics-port", 0)
        line = ("serve", path, "-c", backend, "--remote", remote, "--worker-memory", limit, *ports, *flags)
        server = cleanup.enter_context(running(*line))
        coordinator = cleanup.enter_context(_watching(server.pid))
        with dinfer.Client(server.address) as client:
            for x, y in answers:
                actual = client.infer(path.stem, {"x": x})["y"]
                np.testing.assert_allclose(actual, y, rtol=0, atol=1e-4 * np.abs(y).max())
            used = [worker["pid"] for worker in client.status()["workers"] if worker["partitions"]]
        for pid, memory in (*memories.items(), (server.pid, coordinator)):
            _sample(pid, memory)
        return replace(coordinator), [replace(memories[pid]) for pid in used]  # before the unloading


def _sample(pid, memory):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    sizes = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines if line.endswith(" kB")}
    memory.peak_resident, memory.resident = sizes["VmHWM"], sizes["VmRSS"]
    memory.peak_allocated = max(memory.peak_allocated, sizes["RssAnon"])


@contextlib.contextmanager
def _watching(pid):
    """The kernel keeps the peak of resident memory, but not of its parts."""
    memory, done = Memory(), threading.Event()

    def watch():
        with contextlib.suppress(OSError, KeyError):  # it has ended
            while not done.wait(0.02):
                _sample(pid, memory)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield memory
    finally:
        done.set()
        thread.join()
