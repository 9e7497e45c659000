"""A deployment's workers, by backend. Ray actors are started as they are first needed."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.coordinator import actors
from dinfer.coordinator.backends import Backends
from dinfer.coordinator.worker_client import WorkerClient

logger = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._started: dict[str, list[WorkerClient]] = {}
        self._actors: dict[WorkerClient, Any] = {}
        self._starting: list[Any] = []

    def any_worker(self, backend: str) -> WorkerClient:
        if not self.workers(backend):
            self._start([backend])
        return self.workers(backend)[0]

    def workers(self, backend: str) -> Sequence[WorkerClient]:
        return self._backends.standalone.get(backend) or self._started.get(backend, ())

    def resize(self, counts: Mapping[str, int]) -> None:
        """Leaves each backend that has no standalone workers with exactly this many."""
        for backend, clients in self._started.items():
            kept = counts.get(backend, 0)
            self._stop(clients[kept:])
            del clients[kept:]
        own = [backend for backend in counts if backend not in self._backends.standalone]
        self._start([backend for backend in own for _ in range(counts[backend] - len(self.workers(backend)))])

    def close(self) -> None:
        actors.stop(self._starting)
        self._stop(list(self._actors))

    def _start(self, backends: Sequence[str]) -> None:
        if not backends:
            return
        logger.info("Starting %d %s", len(backends), "worker" if len(backends) == 1 else "workers")
        token = self._backends.token
        self._starting = [actors.launch(actors.WORKER) for _ in backends]
        starts = [
            (backend, actor, actor.start.remote(self._backends.choices[backend], token))
            for backend, actor in zip(backends, self._starting, strict=True)
        ]
        for backend, actor, call in starts:
            client = WorkerClient(actors.result(call, f"a worker for {backend!r}"), token, standalone=False)
            self._started.setdefault(backend, []).append(client)
            self._actors[client] = actor
            self._starting.remove(actor)

    def _stop(self, clients: Sequence[WorkerClient]) -> None:
        for client in clients:
            client.close()
        actors.stop([self._actors.pop(client) for client in clients])
