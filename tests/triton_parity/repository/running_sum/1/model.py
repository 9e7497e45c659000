"""The sum of a sequence so far, negated at its end. dinfer is given an ONNX model with state instead."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x, sign = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "END"))
        starts = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        total = self.sums[request.correlation_id()] = x + (
            0 if starts else self.sums[request.correlation_id()]
        )
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", total * sign)])
