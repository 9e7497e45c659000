"""Makes the call that its input describes in JSON, and describes the responses."""

import asyncio
import json
import re

import numpy as np
import triton_python_backend_utils as pb_utils


def tensor(name, value):
    array = np.array([value], object) if isinstance(value, str) else np.array(value, np.float32)
    return pb_utils.Tensor(name, array)


def described(response):
    if response.has_error():
        return {"error": re.findall("<<.*?>>", response.error().message())}
    arrays = {each.name(): each.as_numpy() for each in response.output_tensors()}
    return {name: [str(array.dtype), array.shape, str(array.tolist())] for name, array in arrays.items()}


async def responses(how, inputs, outputs=(), **arguments):
    def request():
        tensors = [tensor(*each) for each in inputs.items()]
        return pb_utils.InferenceRequest(inputs=tensors, requested_output_names=list(outputs), **arguments)

    match how:
        case "exec":
            return [request().exec()]
        case "async_exec":
            return [await request().async_exec()]
        case "four_at_once":
            return await asyncio.gather(*(request().async_exec() for _ in range(4)))
        case "parts":
            return list(request().exec(decoupled=True))
        case "async_parts":
            return list(await request().async_exec(decoupled=True))


class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        call = json.loads(pb_utils.get_input_tensor_by_name(request, "call").as_numpy()[0])
        seen = [described(response) for response in await responses(**call)]
        return [pb_utils.InferenceResponse([tensor("text", json.dumps(seen, sort_keys=True))])]
