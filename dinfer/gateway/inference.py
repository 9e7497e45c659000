"""The Open Inference Protocol's calls."""

import asyncio
import time
from importlib.metadata import version
from typing import Any

from dinfer.errors import Error, UnimplementedError, from_code
from dinfer.gateway.metadata import model_config, model_metadata
from dinfer.gateway.table import RoutingTable
from dinfer.gateway.tensors import decode_inputs, encode_outputs
from dinfer.runtime.caller import Outcome
from dinfer.runtime.driver import Driver
from dinfer.wire.generated import inference_pb2 as pb


class InferenceService:
    def __init__(self, driver: Driver, max_request_bytes: int) -> None:
        self.table = RoutingTable()
        self._driver = driver
        self._max_request_bytes = max_request_bytes
        self._version = version("dinfer")

    @property
    def ready(self) -> bool:
        models = self.table.models.values()
        return bool(self.table.version) and all(self._driver.can_route(routes.replicas) for routes in models)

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
        return pb.ModelReadyResponse(ready=self._driver.can_route(routes.replicas))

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

        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def finish(outcome: Outcome) -> None:  # on this loop, as is all that a gateway's driver does
            if not answer.done():
                answer.set_result(outcome)

        request_id = self._driver.submit(
            model, routes.replicas, inputs, tuple(wanted.values()), finish, deadline
        )
        try:
            outcome = await answer
        except asyncio.CancelledError:  # the client gave up, or its deadline passed
            self._driver.cancel(request_id)
            raise
        if isinstance(outcome, Error):
            raise from_code(
                outcome.code, str(outcome)
            )  # a copy: raising the original ties this frame in a cycle
        response = pb.ModelInferResponse(model_name=model.name, model_version=model.version, id=request.id)
        encode_outputs(response, wanted, outcome)
        return response


def _names_a_sequence(request: pb.ModelInferRequest) -> bool:
    parameter = request.parameters.get("sequence_id")
    return parameter is not None and bool(
        parameter.int64_param or parameter.uint64_param or parameter.string_param
    )
