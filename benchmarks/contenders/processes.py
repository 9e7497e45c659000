"""Starts a contender's processes, accounts for them, and ends every one."""

import contextlib
import ipaddress
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NoReturn

import psutil

LOOPBACK = "127.0.0.1"
_BENCHMARKS = Path(__file__).resolve().parents[1]
# With these a server would join another Ray, ask for a token, or compile its modules at every start.
_NOT_INHERITED = ("RAY_ADDRESS", "DINFER_TOKEN", "PYTHONDONTWRITEBYTECODE")
_ANSWER_SECONDS, _EXIT_SECONDS = 180, 15


class Program:
    """A process and its descendants."""

    def __init__(self, process: psutil.Popen, log: IO[str]) -> None:
        self._process, self._log = process, log

    def tree(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def cpu_seconds(self) -> float:
        """With that of children that have ended, so that it never falls."""
        total = 0.0
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def write_line(self, line: object) -> None:
        print(line, file=self._process.stdin, flush=True)

    def read_line(self, seconds: float = _ANSWER_SECONDS) -> str:
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self.fail(f"said nothing for {seconds:.0f} s")
        return self._process.stdout.readline().strip() or self.fail("ended")

    def check_running(self) -> None:
        if self._process.poll() is not None:
            self.fail("ended")

    def check_on_loopback(self) -> None:
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in process.net_connections("tcp"):
                    host = ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
                    if each.status == psutil.CONN_LISTEN and not host.is_loopback:
                        self.fail(f"listens on {host}, port {each.laddr.port}, and not only on loopback")

    def fail(self, what: str) -> NoReturn:
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-4000:]}\n`{' '.join(self._process.args)}` {what}.")


@contextlib.contextmanager
def running(
    command: Sequence[object], variables: Mapping[str, str] | None = None, in_order: bool = True
) -> Iterator[Program]:
    """One that leaves nothing behind need not be ended `in_order`, which can take seconds."""
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**inherited, "PYTHONPATH": str(_BENCHMARKS), **(variables or {})},
        ) as process,
    ):
        program = Program(process, log)
        try:
            yield program
        finally:
            tree = program.tree()
            if in_order:
                with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    process.terminate()
                    process.wait(_EXIT_SECONDS)
            _kill(tree)


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Of their living threads, from the scheduler. The usual account has ticks of 10 ms."""
    files = (file for process in processes for file in Path(f"/proc/{process.pid}").glob("task/*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]
