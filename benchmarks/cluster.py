"""What crossing hosts costs, on three test hosts joined by a real Ray. It needs root, and an idle machine.

    python benchmarks/cluster.py

The hosts share this machine's cores, and their links have no limit, so the figures are dinfer's own costs.
It exits with 1 if a target is missed.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from measuring import Row, medians_ms, report

import dinfer

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.hosts import Host, Hosts, isolated_hosts
from tests.support.models import onnx_file
from tests.support.processes import DINFER

# The one boundary between its two halves has n values, and its input and output one each.
WIDE_IN_THE_MIDDLE = """(float[1] x, int64[1] n) => (float[1] y) {
    wide = Expand(x, n)
    zero = Constant<value = int64[1] {0}>()
    y = Gather(wide, zero)
}"""
SPLIT = "-c", "mock,onnxruntime", "-O", "mock.ops=Gather", "--keep-slivers", "--no-optimize"
LARGE_BYTES = 16 << 20
LEAST_MEGABYTES_PER_SECOND = 500
LOAD_SECONDS, IDLE_SECONDS = 5, 10
REPLICAS = 1, 16  # of each stage: the difference is what further workers and links cost


def inputs_for(size: int) -> dict[str, np.ndarray]:
    return {"x": np.float32([3]), "n": np.int64([size // 4])}


def crossing(client: dinfer.Client) -> Iterator[Row]:
    """Making the tensor is counted too."""
    small, large = (inputs_for(size) for size in (4, LARGE_BYTES))
    assert client.infer("model", large)["y"].tolist() == [3]
    few, many = medians_ms(lambda: client.infer("model", small), lambda: client.infer("model", large))
    rate = LARGE_BYTES / 1000 / (many - few)
    yield (
        "16 MiB from host to host: 500 MB/s against its rate",
        f"{rate:.0f} MB/s",
        LEAST_MEGABYTES_PER_SECOND / rate,
        1,
    )


def process_on(host: Host, pid: int) -> psutil.Process:
    """`pid` is the id that it has there."""
    network = Path(f"/proc/{host.pid}/ns/net").readlink()
    return next(
        process
        for process in psutil.Process(host.pid).children(recursive=True)
        if Path(f"/proc/{process.pid}/ns/net").readlink() == network
        and Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].split()[1] == str(pid)
    )


def cores_used(
    roles: dict[str, list[psutil.Process]], during: Callable[[], object]
) -> tuple[np.ndarray, float]:
    """By the average process of each role, and for how many seconds."""

    def cpu_seconds() -> np.ndarray:
        return np.array([np.mean([sum(each.cpu_times()[:2]) for each in group]) for group in roles.values()])

    start, before = time.monotonic(), cpu_seconds()
    during()
    seconds = time.monotonic() - start
    return (cpu_seconds() - before) / seconds, seconds


def costs(hosts: Hosts, client: dinfer.Client, coordinator: psutil.Process, folder: Path) -> Iterator[Row]:
    status, by_name = client.status(), {host.name: host for host in hosts}
    workers = [process_on(by_name[worker["host"]], worker["pid"]) for worker in status["workers"]]
    gateway = process_on(hosts[0], status["gateway"]["pid"])
    roles = {"gateway": [gateway], "worker": workers, "coordinator": [coordinator]}
    setting, replicas = f"{len(workers)} workers", len(workers) // 2
    np.savez(folder / "inputs.npz", **inputs_for(4))
    load = "-u", f"{hosts[0].address}:8001", "-d", folder / "inputs.npz", "--duration", LOAD_SECONDS, "--json"
    idle = cores_used(roles, lambda: time.sleep(IDLE_SECONDS))[0]
    for name, cores in zip(roles, idle, strict=True):
        yield f"CPU while idle: {name} (% of a core)", setting, 100 * cores, None
    resident = np.mean([worker.memory_info().rss for worker in workers])
    yield "Memory of a worker (MB resident)", setting, resident / 1e6, None
    busy, seconds = cores_used(
        roles, lambda: hosts.switch.run(DINFER, "loadtest", "model", "--concurrency", 8, *load)
    )
    answered = client.status()["models"][0]["succeeded"] - status["models"][0]["succeeded"]
    gateway_ms, worker_ms, _ = (busy - idle) * seconds * 1000 / answered
    yield "CPU for a small request: gateway (ms)", setting, gateway_ms, None
    yield "CPU for a small request: each stage (ms)", setting, worker_ms * replicas, None


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, isolated_hosts(3) as hosts:
        model = onnx_file(Path(folder), WIDE_IN_THE_MIDDLE)
        ray = hosts.form_ray(hosts, "--num-cpus=0")
        command = "serve", model, "--ray", ray, "--host", "0.0.0.0", "--insecure", *SPLIT
        for replicas in REPLICAS:
            with (
                hosts[0].running(*command, "--replicas", replicas) as server,
                dinfer.Client(hosts.forward(f"{hosts[0].address}:8001")) as client,
            ):
                assert {worker["host"] for worker in client.status()["workers"]} == {"h2", "h3"}
                if replicas == 1:
                    yield from crossing(client)
                yield from costs(hosts, client, server.inner, Path(folder))


if __name__ == "__main__":
    report(rows())
