"""Each version has its own module of one name, and both read a file of the model's."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from factor import FACTOR


class TritonPythonModel:
    def initialize(self, args):
        self.offset = float(Path(args["model_repository"], "offset.txt").read_text())

    def execute(self, requests):
        return [self.respond(request, len(requests)) for request in requests]

    def respond(self, request, count):
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        if np.isnan(x).any():
            raise ValueError("<<not a number>>")
        if (x < 0).any():
            error = pb_utils.TritonError("<<negative>>", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        counts = np.full((len(x), 1), count, np.int32)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("y", x * FACTOR + self.offset), pb_utils.Tensor("requests", counts)]
        )
