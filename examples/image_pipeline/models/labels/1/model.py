"""Names the likeliest classes of each image: as many as config.pbtxt has room for."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        (self.count,) = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "labels")["dims"]
        self.labels = np.array(Path(pb_utils.get_model_dir(), "labels.txt").read_text().splitlines(), object)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        probabilities = pb_utils.get_input_tensor_by_name(request, "all").as_numpy()
        best = np.argsort(-probabilities)[:, : self.count]
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("labels", self.labels[best]),
                pb_utils.Tensor("probabilities", np.take_along_axis(probabilities, best, axis=1)),
            ]
        )
