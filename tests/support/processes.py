"""Real `dinfer` commands. Only processes started here are ever signalled."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

DINFER = Path(sys.executable).with_name("dinfer")
ROOT = Path(__file__).parents[2]


def run(*arguments, command=DINFER, env=None, **options):
    line = [str(part) for part in (command, *arguments)]
    return subprocess.run(
        line, capture_output=True, text=True, timeout=200, env=os.environ | (env or {}), **options
    )


@contextlib.contextmanager
def running(*arguments, command=DINFER, env=None, **options):
    """A `serve` or `worker` command, once it is ready. Its `address` is where it listens."""
    line = [str(part) for part in (command, *arguments, "--json")]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {}), **options
    ) as process:
        try:
            ready = process.stdout.readline()
            assert ready, f"{line} ended with {process.wait()}"
            process.ready = json.loads(ready)
            process.address = process.ready["address"]
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def wait_until(condition, seconds=30):
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"still not so after {seconds} s"
        time.sleep(min(0.02 + waited / 10, 0.15))
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_idle(client):
    """No request, queued run or leased handle is left anywhere."""

    def idle():
        status = client.status()
        counts = [status["gateway"]["requests_in_flight"], status["gateway"]["live_handles"]]
        return not any(
            counts + [w["live_handles"] + w["queued"] for w in status["workers"] if w["reachable"]]
        )

    wait_until(idle, seconds=10)


def loopback_only():
    """A command prefix that gives what follows a network of its own, with no way out."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or run(*prefix[1:], "true", command=prefix[0]).returncode:
        pytest.skip("cannot make a network namespace: that needs Linux, root and iproute2")
    return prefix


def links_among(workers):
    """For each worker of a status, the connections that the system shows between it and the others."""
    ports = {int(worker["address"].rpartition(":")[2]): worker["pid"] for worker in workers}
    counts = dict.fromkeys(ports.values(), 0)
    for pid in counts:
        for connection in psutil.Process(pid).net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED and connection.raddr.port in ports:
                counts[pid] += 1
                counts[ports[connection.raddr.port]] += 1
    return list(counts.values())
