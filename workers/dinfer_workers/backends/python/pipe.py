"""Calls in both directions between a worker and its child, over a socket that only those two have."""

import contextlib
import itertools
import pickle
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from dinfer.errors import as_error

# Threads are made as they are needed. Calls wait for each other, so a small pool could deadlock.
_MOST_THREADS = 4096


class PipeClosed(Exception):
    """The other process has ended."""


class Pipe:
    """The other side's calls go to the methods of `handler`, each on a thread of its own."""

    def __init__(self, connected: socket.socket, handler: object) -> None:
        self.closed = threading.Event()
        self._socket, self._handler = connected, handler
        self._connection = Connection(connected.dup().detach())
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "dinfer-pipe")

    def start(self) -> None:
        for job in (self._read, self._write):
            threading.Thread(target=job, name="dinfer-pipe", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.begin(method, *arguments).result()

    def begin(self, method: str, *arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        reply = self._waiting[number] = Future()
        self._send(number, method, arguments)
        if self.closed.is_set():
            self._abandon()
        return reply

    def tell(self, method: str, *arguments: Any) -> None:
        """It takes no lock and does not wait, so the garbage collector may call it."""
        self._send(0, method, arguments)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, number: int, method: str, content: Any) -> None:
        if not self.closed.is_set():
            self._outgoing.put(pickle.dumps((number, method, content)))

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._outgoing.get():
                self._connection.send_bytes(message)
        self.closed.wait()
        self._connection.close()
        self._socket.close()

    def _read(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._take(*self._connection.recv())
        finally:
            self.closed.set()
            self._outgoing.put(None)
            self._threads.shutdown(wait=False)
            self._abandon()

    def _take(self, number: int, method: str, content: Any) -> None:
        if method:
            self._threads.submit(self._handle, number, method, content)
        elif isinstance(content, Exception):
            self._waiting.pop(number).set_exception(content)
        else:
            self._waiting.pop(number).set_result(content)

    def _handle(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(self._handler, method)(*arguments)
        except Exception as problem:
            result = as_error(problem)
        if number:
            self._send(number, "", result)

    def _abandon(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._waiting.popitem()[1].set_exception(PipeClosed())
