"""Gives each sentence a vector of length 1: the direction of the mean of its tokens, less the padding."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        tokens = pb_utils.get_input_tensor_by_name(request, "tokens").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "mask").as_numpy()
        sums = tokens.sum(axis=1, where=mask[..., np.newaxis] == 1)
        embedding = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
