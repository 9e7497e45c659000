"""The Open Inference Protocol's calls."""

import time
from importlib.metadata import version
from typing import Any

from dinfer.errors import Error, UnimplementedError
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.metadata import model_config, model_metadata
from dinfer.gateway.table import RoutingTable
from dinfer.gateway.tensors import decode_inputs, encode_outputs
from dinfer.runtime.driver import Job
from dinfer.wire.generated import inference_pb2 as pb


class InferenceService:
    def __init__(self, dispatcher: Dispatcher, max_request_bytes: int) -> None:
        self._dispatcher = dispatcher
        self._max_request_bytes = max_request_bytes
        self._version = version("dinfer")

    @property
    def table(self) -> RoutingTable:
        return self._dispatcher.table

    @property
    def ready(self) -> bool:
        """One model in trouble does not take the others out of service."""
        return any(map(self._dispatcher.is_ready, self.table.models.values()))

    async def server_live(self, _request: pb.ServerLiveRequest, _context: Any) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def server_ready(self, _request: pb.ServerReadyRequest, _context: Any) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.ready)

    async def model_ready(self, request: pb.ModelReadyRequest, _context: Any) -> pb.ModelReadyResponse:
        """As with Triton, an unknown model is simply not ready, so that a client can poll for it."""
        try:
            routes = self.table.find(request.name, request.version)
        except Error:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=self._dispatcher.is_ready(routes))

    async def server_metadata(
        self, _request: pb.ServerMetadataRequest, _context: Any
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(
            name="dinfer", version=self._version, extensions=["model_configuration"]
        )

    async def model_metadata(
        self, request: pb.ModelMetadataRequest, _context: Any
    ) -> pb.ModelMetadataResponse:
        return model_metadata(self.table.find(request.name, request.version).wiring)

    async def model_config(self, request: pb.ModelConfigRequest, _context: Any) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(
            config=model_config(self.table.find(request.name, request.version).wiring)
        )

    async def model_infer(self, request: pb.ModelInferRequest, context: Any) -> pb.ModelInferResponse:
        routes = self.table.find(request.model_name, request.model_version)
        model = routes.wiring
        if model.stateful and _names_a_sequence(request):
            raise UnimplementedError(
                f"This server keeps no sequences: {model.name!r} starts fresh at each request."
            )
        inputs = decode_inputs(request, model.signature, self._max_request_bytes)
        wanted = model.signature.check_outputs([output.name for output in request.outputs])
        seconds_left = context.time_remaining()
        deadline = None if seconds_left is None else time.monotonic() + seconds_left
        outcome = await self._dispatcher.run(routes, Job(model, inputs, tuple(wanted.values()), deadline))
        response = pb.ModelInferResponse(model_name=model.name, model_version=model.version, id=request.id)
        encode_outputs(response, wanted, outcome)
        return response


def _names_a_sequence(request: pb.ModelInferRequest) -> bool:
    parameter = request.parameters.get("sequence_id")
    return parameter is not None and bool(
        parameter.int64_param or parameter.uint64_param or parameter.string_param
    )
