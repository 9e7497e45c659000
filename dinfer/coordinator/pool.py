"""A deployment's workers, by backend. Ray actors are started as they are first needed."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.coordinator import actors
from dinfer.coordinator.backends import Backends
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import UnavailableError
from dinfer.runtime.settings import WorkerSettings

logger = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, backends: Backends, settings: WorkerSettings) -> None:
        self._backends, self._settings = backends, settings
        self._first: dict[
            str, list[WorkerClient]
        ] = {}  # those of the first deployment, before any is replaced
        self._lock = threading.Lock()
        self._closed = False
        self._actors: list[Any] = []
        self._clients: dict[WorkerClient, Any] = {}  # each with its actor, or None if it stands alone

    def drop_dead(self) -> bool:
        """Before the first deployment is up. Gives whether there were any."""
        dead = [
            client for clients in self._first.values() for client in clients if not client.is_still_there()
        ]
        for client in dead:
            self._first[client.info.backend].remove(client)
            self.discard(client)
        return bool(dead)

    def any_worker(self, backend: str) -> WorkerClient:
        self.drop_dead()
        if not self.workers(backend):
            self._grow([backend])
        return self.workers(backend)[0]

    def workers(self, backend: str) -> Sequence[WorkerClient]:
        return self._backends.standalone.get(backend) or self._first.get(backend, ())

    def resize(self, counts: Mapping[str, int]) -> None:
        """Leaves each backend that has no standalone workers with exactly this many."""
        for backend, clients in self._first.items():
            while len(clients) > counts.get(backend, 0):
                self.discard(clients.pop(), gently=True)
        own = [backend for backend in counts if backend not in self._backends.standalone]
        self._grow([backend for backend in own for _ in range(counts[backend] - len(self.workers(backend)))])

    def successor(self, lost: WorkerClient) -> WorkerClient:
        """A new actor; or for a standalone worker, whatever answers at its address now."""
        if not lost.standalone:
            self.discard(lost)
            return self._start([lost.info.backend])[0]
        if lost.is_still_there():
            return lost
        client = WorkerClient(lost.address, self._backends.token, standalone=True)
        if client.info.backend != lost.info.backend:
            client.close()
            raise UnavailableError(f"it now hosts {client.info.backend!r}, not {lost.info.backend!r}")
        self._clients[client] = None
        return client

    def discard(self, client: WorkerClient, gently: bool = False) -> None:
        with self._lock:
            if client not in self._clients:
                return
            actor = self._clients.pop(client)
            if actor is not None:
                self._actors.remove(actor)
        client.close()
        if actor is not None:
            actors.stop([actor]) if gently else actors.kill(actor)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            clients, running = list(self._clients), self._actors
            self._clients, self._actors = {}, []
        for client in clients:
            client.close()
        actors.stop(running)

    def _grow(self, backends: Sequence[str]) -> None:
        if backends:
            logger.info("Starting %d %s", len(backends), "worker" if len(backends) == 1 else "workers")
        for backend, client in zip(backends, self._start(backends), strict=True):
            self._first.setdefault(backend, []).append(client)

    def _start(self, backends: Sequence[str]) -> list[WorkerClient]:
        token, choices = self._backends.token, self._backends.choices
        with self._lock:
            if self._closed:
                raise UnavailableError("The server is stopping.")
            launched = [actors.launch(actors.WORKER) for _ in backends]
            self._actors += launched
            pairs = zip(backends, launched, strict=True)
            starts = [(b, actor, actor.start.remote(choices[b], token, self._settings)) for b, actor in pairs]
        clients = []
        try:
            for backend, actor, call in starts:
                clients.append(
                    WorkerClient(actors.result(call, f"a worker for {backend!r}"), token, standalone=False)
                )
                self._clients[clients[-1]] = actor
        except Exception:
            for actor in launched[len(clients) :]:
                actors.kill(actor)
            with self._lock:
                self._actors = [actor for actor in self._actors if actor not in launched[len(clients) :]]
            raise
        return clients
