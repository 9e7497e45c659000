"""Every Python model of pipelines.py. It calls the models that its config names, in turn, and adds one."""

import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.callees = json.loads(args["model_config"])["parameters"]["calls"]["string_value"].split()

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        for name in self.callees:
            inputs = [pb_utils.Tensor("x", x)]
            call = pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=["y"])
            x = pb_utils.get_output_tensor_by_name(call.exec(), "y").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)])
