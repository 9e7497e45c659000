"""Does what the input `case` names, rightly or wrongly."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


def text(*values, name="text"):
    return pb_utils.Tensor(name, np.array(values, object))


def y(values=(1.5, 2.1), dtype=np.float32):
    return pb_utils.Tensor("y", np.array(values, dtype))


def answer(*tensors):
    return pb_utils.InferenceResponse(output_tensors=list(tensors))


def described(array):
    values = [each.decode() for each in array.flat] if array.dtype == object else array.ravel().tolist()
    return [str(array.dtype), array.shape, values]


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.config = args, json.loads(args["model_config"])

    def execute(self, requests):
        (request,) = requests
        case, *arguments = pb_utils.get_input_tensor_by_name(request, "case").as_numpy()[0].decode().split()
        return [] if case == "no_response" else [getattr(self, case)(request, *arguments)]

    def plain(self, request):
        return self.says(request, "hello")

    def says(self, request, word):
        return answer(text(word), y())

    def request(self, request):
        seen = {
            "inputs": {each.name(): described(each.as_numpy()) for each in request.inputs()},
            "lacks_x": pb_utils.get_input_tensor_by_name(request, "x") is None,
            "outputs": sorted(request.requested_output_names()),
            "parameters": json.loads(request.parameters()),
            "id": request.request_id(),
            "sequence": [request.correlation_id(), request.flags()],
            "timeout": request.timeout(),
            "is_cancelled": request.is_cancelled(),
        }
        return answer(text(json.dumps(seen, sort_keys=True)), y())

    def setting(self, request):
        folder, output = Path(self.args["model_repository"]), pb_utils.get_output_config_by_name
        seen = {
            "args": {
                key: value for key, value in self.args.items() if key.endswith(("name", "version", "kind"))
            },
            "keys": sorted(self.args),
            "version_folder": str(Path(pb_utils.get_model_dir()).relative_to(folder)),
            "has_script": (folder / "1" / "model.py").exists(),
            "config": {key: self.config[key] for key in ("name", "backend", "max_batch_size", "parameters")},
            "input": pb_utils.get_input_config_by_name(self.config, "matrix"),
            "output": output(self.config, "y"),
            "no_output": output(self.config, "other"),
            "type": np.dtype(pb_utils.triton_string_to_numpy(output(self.config, "text")["data_type"])).name,
            "is_decoupled": pb_utils.using_decoupled_model_transaction_policy(self.config),
        }
        return answer(text(json.dumps(seen, sort_keys=True)))

    def reversed_outputs(self, request):
        return answer(y(), text("hello"))

    def only_text(self, request):
        return answer(text("hello"))

    def no_outputs(self, request):
        return answer()

    def unlisted_output(self, request):
        return answer(text("hello"), text("more", name="other"))

    def other_type(self, request):
        return answer(y([1, 2], np.int32))

    def other_shape(self, request):
        return answer(y([[1, 2, 3], [4, 5, 6]]))

    def one_element(self, request):
        return answer(y([3]), text("a", "b"))

    def no_elements(self, request):
        return answer(y([]), text())

    def strided(self, request):
        return answer(pb_utils.Tensor("y", np.arange(4, dtype=np.float32)[::2]))

    def objects(self, request):
        return answer(text("é", b"\xff\x00", 5, ""))

    def fixed_width_bytes(self, request):
        return answer(pb_utils.Tensor("text", np.array([b"a", b"bcd"])))

    def in_place(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        x += 1
        return answer(pb_utils.Tensor("y", x))

    def dlpack(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "x")
        assert x.is_cpu()
        return answer(pb_utils.Tensor.from_dlpack("y", x.to_dlpack()), text(str(list(x.shape()))))

    def by_sender(self, request):
        request.get_response_sender().send(self.plain(request), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def logs(self, request):
        pb_utils.Logger.log_info("a line for the log")
        pb_utils.Logger.log("and another", pb_utils.Logger.VERBOSE)
        return self.plain(request)

    def raises(self, request):
        raise ValueError("<<it broke>>")

    def raises_its_own(self, request):
        raise pb_utils.TritonModelException("<<it gave up>>")

    def not_a_response(self, request):
        return 5

    def error(self, request, code=None):
        codes = [getattr(pb_utils.TritonError, code)] if code else []
        return pb_utils.InferenceResponse([text("unseen")], pb_utils.TritonError("<<it says no>>", *codes))
