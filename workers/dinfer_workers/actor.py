"""A worker as a Ray actor. Ray only starts and stops it: requests come by gRPC."""

import ray

from dinfer.backend.registry import BackendChoice
from dinfer.runtime.settings import WorkerSettings
from dinfer_workers.worker import Worker


class WorkerActor:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def start(self, choice: BackendChoice, token: str, settings: WorkerSettings) -> str:
        self._worker = Worker(choice, ray.util.get_node_ip_address(), 0, token, settings)
        return self._worker.address

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.close()
