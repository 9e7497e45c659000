"""Starts workers, and ends every one that it started."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error, UnavailableError
from dinfer.serving.coordinator.launchers import Launcher
from dinfer.serving.coordinator.placement.resources import Cluster, Order, Traits
from dinfer.serving.coordinator.standalone import Remotes
from dinfer.serving.coordinator.worker_client import WorkerClient


class WorkerPool:
    def __init__(self, remotes: Remotes, launcher: Launcher) -> None:
        self.remotes = remotes
        self._launcher = launcher
        self._lock = threading.Lock()
        self._closed = False
        self._handles: list[Any] = []
        self._clients: dict[WorkerClient, Any] = {}  # each with its handle, or None if it stands alone
        self._yielding: dict[threading.Event, set[str]] = {}  # each with the resources that it waits for

    def traits(self, choice: BackendChoice) -> Traits:
        self._check_open()
        return self._launcher.traits(choice)

    def cluster(self, choices: Sequence[BackendChoice] = (), patient: bool = True) -> Cluster | None:
        return self._launcher.cluster(choices, patient)

    def adopt(self) -> list[tuple[Order, WorkerClient, str]]:
        """The workers that an earlier coordinator left and that still answer, each with its node."""
        adopted = []
        for handle, order, (address, node) in self._launcher.left_running():
            self._handles.append(handle)
            try:
                adopted.append((order, self._connect(address, handle), node))
            except Error:
                self._stop([handle], gently=False)
        return adopted

    def start(
        self, orders: Sequence[Order], cancelled: threading.Event | None = None, yielding: bool = False
    ) -> list[tuple[WorkerClient, str]]:
        """All of them, or none. Each comes with its node.

        With `yielding` they are cancelled for any others that need the same resources, which might
        otherwise wait behind them for good.
        """
        cancelled = cancelled or threading.Event()
        wanted = {name for order in orders for name in order.resources}
        handles: list[Any] = []
        started: list[tuple[WorkerClient, str]] = []
        try:
            with self._lock:
                self._check_open()
                if yielding:
                    self._yielding[cancelled] = wanted
                else:
                    for rival in (event for event, names in self._yielding.items() if names & wanted):
                        rival.set()
                for order in orders:
                    handles.append(self._launcher.launch(order, self.remotes.token))
                    self._handles.append(handles[-1])
            for handle in handles:
                address, node = self._launcher.wait_for(handle, cancelled)
                started.append((self._connect(address, handle), node))
        except Exception:
            for client, _ in started:
                self.discard(client)
            self._stop(handles[len(started) :], gently=False)
            raise
        finally:
            with self._lock:
                self._yielding.pop(cancelled, None)
        return started

    def successor(
        self, lost: WorkerClient, order: Callable[[], Order], cancelled: threading.Event
    ) -> tuple[WorkerClient, str]:
        """A new worker; or for a standalone one, whatever answers at its address now."""
        if not lost.standalone:
            self.discard(lost)
            return self.start([order()], cancelled)[0]
        if lost.is_still_there():
            return lost, ""
        client = self._connect(lost.address, None)
        if client.info.backend != lost.info.backend:
            self.discard(client)
            raise UnavailableError(f"it now hosts {client.info.backend!r}, not {lost.info.backend!r}")
        return client, ""

    def discard(self, client: WorkerClient, gently: bool = False) -> None:
        with self._lock:
            if client not in self._clients:
                return
            handle = self._clients.pop(client)
        client.close(unload=False)  # whatever answers at its address now may be its successor
        if handle is not None:
            self._stop([handle], gently)

    def close(self, leave_running: bool = False) -> None:
        """Those that are still starting are never left running."""
        with self._lock:
            self._closed = True
            ending = [h for h in self._handles if not (leave_running and h in self._clients.values())]
            self._handles = ending
            clients, self._clients = list(self._clients), {}
        for client in itertools.chain(clients, *self.remotes.workers.values()):
            client.close(unload=not leave_running)
        self._launcher.close()
        self._stop(ending, gently=True)

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("The server is stopping.")

    def _connect(self, address: str, handle: Any) -> WorkerClient:
        client = WorkerClient(address, self.remotes.token, handle is None, self.remotes.tls)
        with self._lock:
            self._clients[client] = handle
        return client

    def _stop(self, handles: Sequence[Any], gently: bool) -> None:
        with self._lock:
            running = [handle for handle in handles if handle in self._handles]
            self._handles = [handle for handle in self._handles if handle not in running]
        self._launcher.stop(running, gently)
