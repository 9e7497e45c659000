"""A worker as a Ray actor. Ray only starts and stops it: requests come by gRPC."""

import os
import pickle

import psutil
import ray

from dinfer.backend.registry import BackendChoice, load_class
from dinfer.ir.dialects.python import PYTHON
from dinfer.runtime.notice import Notice
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.ray.leaving import leave_on_notice
from dinfer_workers.environment.process import WorkerProcess
from dinfer_workers.worker import Worker


class WorkerActor:
    def __init__(self) -> None:
        self._worker: Worker | WorkerProcess | None = None
        self._snapshot: object = None
        leave_on_notice(self._leave)

    def traits(self, kind: str) -> tuple[dict[str, float], int]:
        backend_class = load_class(kind)
        return dict(backend_class.resources), backend_class.concurrency

    def start(
        self, choice: BackendChoice, token: str, settings: WorkerSettings, record: object
    ) -> tuple[str, str]:
        """Gives its address and node. One in another environment is a child, and is reached directly too."""
        arguments = choice, ray.util.get_node_ip_address(), 0, token, settings
        python = choice.interpreter()
        if choice.kind == PYTHON:
            _free_threads()
        self._worker = WorkerProcess(python, *arguments) if python else Worker(*arguments, owns_process=True)
        place = self._worker.address, ray.get_runtime_context().get_node_id()
        self._snapshot = record, pickle.dumps(place)
        return place

    def snapshot(self) -> object:
        """For a new coordinator. None until it has started."""
        return self._snapshot

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _leave(self, notice: Notice) -> None:
        if self._worker is not None:
            self._worker.leave(notice)


def _free_threads() -> None:
    """Ray holds an actor that asks for no CPU to one thread, and a model's PyTorch would keep to that."""
    is_chosen = "OMP_NUM_THREADS" in psutil.Process().environ()  # as it was when the process started
    if not is_chosen and not ray.get_runtime_context().get_assigned_resources().get("CPU"):
        os.environ.pop("OMP_NUM_THREADS", None)
