"""`python -m contenders.ray_serve_app GRPC_PORT HTTP_PORT CORES`, in Ray Serve's environment.

It reads the models from a line of JSON, prints a line when they are served, and runs until its input ends.
"""

import json
import os
import sys
from typing import Any

import numpy as np
import ray
from ray import serve
from ray.serve.config import gRPCOptions
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from contenders.engine import open_engine

_QUIET = {"log_level": "ERROR", "enable_access_log": False}
REPLICAS_PER_CORE = 1  # the one proxy is the limit for small models, and the cores for large ones
# With room for the whole load, the router never has to back off and try again.
MAX_ONGOING_REQUESTS = 100


class Models:
    """Each replica has every model, since the idle replicas of other deployments would cost CPU time.

    The methods are coroutines so that they run on the replica's event loop, with no hand-over to a thread.
    """

    def __init__(self, models: dict[str, dict[str, Any]]) -> None:
        self._models = models
        self._engines = {name: open_engine(model["path"]) for name, model in models.items()}

    async def ServerMetadata(self, _: bytes) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name="ray-serve")

    async def ModelConfig(self, data: bytes) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(config={"name": pb.ModelConfigRequest.FromString(data).name})

    async def ModelMetadata(self, data: bytes) -> pb.ModelMetadataResponse:
        name = pb.ModelMetadataRequest.FromString(data).name
        model = self._models[name]
        return pb.ModelMetadataResponse(name=name, inputs=model["inputs"], outputs=model["outputs"])

    async def ModelInfer(self, data: bytes) -> pb.ModelInferResponse:
        request = pb.ModelInferRequest.FromString(data)
        inputs = {
            tensor.name: np.frombuffer(raw, triton_to_np_dtype(tensor.datatype)).reshape(tensor.shape)
            for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True)
        }
        response = pb.ModelInferResponse(model_name=request.model_name, id=request.id)
        for name, array in self._engines[request.model_name](inputs).items():
            response.outputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            response.raw_output_contents.append(array.tobytes())
        return response


def main(grpc_port: int, http_port: int, cores: int) -> None:
    from contenders.ray_serve_app import Models  # by its name, since its messages cannot be pickled

    models = json.loads(input())
    ready = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ray.init(
        "local",
        num_cpus=cores,
        include_dashboard=False,
        runtime_env={"worker_process_setup_hook": "contenders.ray_serve_proxy.listen_on_loopback"},
    )
    serve.start(
        http_options={"host": "127.0.0.1", "port": http_port},
        grpc_options=gRPCOptions(
            port=grpc_port,
            grpc_servicer_functions=["contenders.ray_serve_proxy.add_service"],
            enable_reflection=False,
        ),
        logging_config=_QUIET,
    )
    deployment = serve.deployment(
        Models,
        num_replicas=REPLICAS_PER_CORE * cores,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        logging_config=_QUIET,
        ray_actor_options={"num_cpus": 1 / REPLICAS_PER_CORE},
    )
    serve.run(deployment.bind(models))
    print("ready", file=ready, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
