"""Describes its inputs, of which the server makes four."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        arrays = {each.name(): each.as_numpy() for each in request.inputs()}
        seen = {name: [str(array.dtype), array.tolist()] for name, array in arrays.items()}
        seen |= {"id": request.correlation_id(), "flags": request.flags()}
        text = np.array([[json.dumps(seen, sort_keys=True)]], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", text)])
