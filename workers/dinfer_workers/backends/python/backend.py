"""The `python` backend, which gives each instance of a model a process of its own."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

from dinfer.backend import Backend, BackendError, Graph, Workload
from dinfer.backend.environments import interpreter_of
from dinfer.ir.dialects.python import PYTHON
from dinfer.runtime.wire.generated.workload_pb2 import ModelMetric
from dinfer_workers.backends.python.folder import ModelFolder
from dinfer_workers.backends.python.instance import Instance
from dinfer_workers.backends.python.relay import RelayedInstance


class PythonBackend(Backend):
    summary = "The Python models of a Triton repository (model.py)"
    defaults: ClassVar[Mapping[str, str]] = {"environment": ""}
    privileged = ("environment",)
    models_take_turns = False

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        self._python: str | None = None
        self._process_is_free, self._hang_seconds = False, 0.0
        self._instances: dict[ModelFolder, Instance | RelayedInstance] = {}

    def allow_code(self, owns_process: bool, hang_seconds: float) -> None:
        """Only a worker that was started for this backend calls it. Any other instance runs nothing."""
        self._python = interpreter_of(self.options["environment"]) or sys.executable
        self._process_is_free, self._hang_seconds = owns_process, hang_seconds

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        return {layer.name: "it runs only Python models" for layer in subgraph.layers}

    def compile(self, subgraph: Graph) -> Workload:
        if subgraph.dialect != PYTHON or self._python is None:
            raise BackendError("It runs only a repository's Python models, on a worker started for it.")
        folder = ModelFolder(subgraph)
        # What a model imports stays in its process, so this one can take only the first.
        is_here, self._process_is_free = self._process_is_free, False

        def forget() -> None:
            self._instances.pop(folder, None)
            folder.remove()

        instance: Instance | RelayedInstance
        try:
            if is_here:
                instance = Instance(folder.model, forget)
                instance.lend_thread()
            else:
                instance = RelayedInstance(folder.model, self._python, self._hang_seconds, forget)
        except BaseException:
            forget()
            raise
        self._instances[folder] = instance
        return instance

    def metrics(self) -> list[ModelMetric]:
        """It may wait briefly for other processes."""
        return [ModelMetric(**series) for each in list(self._instances.values()) for series in each.metrics()]
