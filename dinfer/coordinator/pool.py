"""Starts workers, and ends every one that it started."""

import threading
from collections.abc import Sequence
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator.backends import Remotes
from dinfer.coordinator.launchers import Launcher
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import UnavailableError


class WorkerPool:
    def __init__(self, remotes: Remotes, launcher: Launcher) -> None:
        self.remotes = remotes
        self._launcher = launcher
        self._lock = threading.Lock()
        self._closed = False
        self._handles: list[Any] = []
        self._clients: dict[WorkerClient, Any] = {}  # each with its handle, or None if it stands alone

    def start(self, choices: Sequence[BackendChoice]) -> list[WorkerClient]:
        """All of them, or none."""
        handles: list[Any] = []
        clients: list[WorkerClient] = []
        try:
            with self._lock:
                if self._closed:
                    raise UnavailableError("The server is stopping.")
                for choice in choices:
                    handles.append(self._launcher.launch(choice, self.remotes.token))
                    self._handles.append(handles[-1])
            for handle in handles:
                clients.append(self._connect(self._launcher.address_of(handle), handle))
        except Exception:
            for client in clients:
                self.discard(client)
            self._stop(handles[len(clients) :], gently=False)
            raise
        return clients

    def successor(self, lost: WorkerClient, choice: BackendChoice) -> WorkerClient:
        """A new worker; or for a standalone one, whatever answers at its address now."""
        if not lost.standalone:
            self.discard(lost)
            return self.start([choice])[0]
        if lost.is_still_there():
            return lost
        client = self._connect(lost.address, None)
        if client.info.backend != lost.info.backend:
            self.discard(client)
            raise UnavailableError(f"it now hosts {client.info.backend!r}, not {lost.info.backend!r}")
        return client

    def discard(self, client: WorkerClient, gently: bool = False) -> None:
        with self._lock:
            if client not in self._clients:
                return
            handle = self._clients.pop(client)
        client.close()
        if handle is not None:
            self._stop([handle], gently)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            clients, self._clients = list(self._clients), {}
        for client in clients:
            client.close()
        self._stop(list(self._handles), gently=True)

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
