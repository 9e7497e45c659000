"""Gives back a tensor of any type. It has no config.pbtxt."""

import triton_python_backend_utils as pb_utils

TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING".split()


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for name in TYPES:
            tensor = {"data_type": f"TYPE_{name}", "dims": [-1]}
            config.add_input({"name": name, "optional": True, **tensor})
            config.add_output({"name": f"same_{name}", **tensor})
        config.set_max_batch_size(3)
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor(f"same_{each.name()}", each.as_numpy()) for each in request.inputs()]
            )
            for request in requests
        ]
