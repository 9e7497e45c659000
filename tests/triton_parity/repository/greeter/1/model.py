"""Its config says how it greets, or that it cannot start."""

import importlib
import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        if "needs" in parameters:
            importlib.import_module(parameters["needs"]["string_value"])
        self.greeting = parameters["greeting"]["string_value"]

    def execute(self, requests):
        (request,) = requests
        name = pb_utils.get_input_tensor_by_name(request, "name").as_numpy()[0].decode()
        text = np.array([f"{self.greeting}, {name}"], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("text", text)])]
