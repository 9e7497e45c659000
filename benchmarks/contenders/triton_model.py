"""The model.py of every model on Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from contenders.engine import Tensors, open_engine


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._engine = open_engine(parameters["path"]["string_value"])
        self._has_free_batch = parameters["has_free_batch"]["string_value"] == "True"

    def execute(self, requests: list[Any]) -> list[Any]:
        # These are views of Triton's shared memory.
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        joins = self._has_free_batch and len(inputs) > 1
        return [
            backend.InferenceResponse([backend.Tensor(name, array) for name, array in answer.items()])
            for answer in (self._joined(inputs) if joins else map(self._engine, inputs))
        ]

    def _joined(self, inputs: list[Tensors]) -> list[Tensors]:
        """Triton's batcher hands this backend a list of requests, and leaves the joining to the model."""
        outputs = self._engine({name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]})
        answers, start = [], 0
        for each in inputs:
            end = start + len(next(iter(each.values())))
            answers.append({name: array[start:end] for name, array in outputs.items()})
            start = end
        return answers
