"""The Open Inference Protocol's calls, with Triton's extensions. The REST routes call these too."""

import time
from functools import partial
from importlib.metadata import version
from typing import Any

from dinfer.errors import Error, ForbiddenError, UnimplementedError, listing
from dinfer.gateway.catalogue import Absence
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.forms import read_submission
from dinfer.gateway.inference import Inference
from dinfer.gateway.metadata import model_config, model_metadata
from dinfer.gateway.models import Models
from dinfer.gateway.outbox import Outbox
from dinfer.gateway.regions import Regions, Status
from dinfer.gateway.streaming import Streams
from dinfer.wire.generated import inference_pb2 as pb

_EXTENSIONS = (
    "binary_tensor_data classification model_configuration schedule_policy sequence statistics".split()
)

UNIMPLEMENTED = {
    **dict.fromkeys(
        ("CudaSharedMemoryStatus", "CudaSharedMemoryRegister"),
        "This server has no CUDA shared memory; use system shared memory, or send the tensors.",
    ),
    "TraceSetting": "Traces are set up with OpenTelemetry's environment variables when the server starts.",
    "LogSettings": "Logging is set up with --log-format and --log-requests when the server starts.",
}
"""Triton's other calls, and what each is told."""


class InferenceService:
    def __init__(
        self,
        models: Models,
        dispatcher: Dispatcher,
        inference: Inference,
        regions: Regions,
        coordinator: Outbox | None,
    ) -> None:
        """Without `coordinator`, clients may not load or unload models."""
        self.streams = Streams()
        self._models, self._dispatcher, self._inference = models, dispatcher, inference
        self._regions, self._coordinator = regions, coordinator
        extensions = [*_EXTENSIONS]
        extensions += ["model_repository"] if coordinator else []
        extensions += ["system_shared_memory"] if regions.allowed else []
        self._about = pb.ServerMetadataResponse(
            name="dinfer", version=version("dinfer"), extensions=sorted(extensions)
        )

    @property
    def ready(self) -> bool:
        """One model in trouble does not take the others out of service. With none, it is ready for some."""
        states = [self._dispatcher.is_ready(served.wiring) for served in self._models]
        return self._models.loaded and (any(states) or not states)

    async def server_live(self, _request: pb.ServerLiveRequest, _context: Any) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def server_ready(self, _request: pb.ServerReadyRequest, _context: Any) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.ready)

    async def model_ready(self, request: pb.ModelReadyRequest, _context: Any) -> pb.ModelReadyResponse:
        """As with Triton, an unknown model is simply not ready, so that a client can poll for it."""
        try:
            served = self._models.find(request.name, request.version)
        except Error:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=self._dispatcher.is_ready(served.wiring))

    async def server_metadata(
        self, _request: pb.ServerMetadataRequest, _context: Any
    ) -> pb.ServerMetadataResponse:
        return self._about

    async def model_metadata(
        self, request: pb.ModelMetadataRequest, _context: Any
    ) -> pb.ModelMetadataResponse:
        served = self._models.find(request.name, request.version)
        versions = (
            [request.version] if request.version else reversed(list(self._models.versions(request.name)))
        )
        return model_metadata(served, versions)

    async def model_config(self, request: pb.ModelConfigRequest, _context: Any) -> pb.ModelConfigResponse:
        served = self._models.find(request.name, request.version)
        return pb.ModelConfigResponse(config=model_config(served))

    async def model_infer(self, data: bytes, context: Any) -> bytes:
        reply = await self._inference.infer(
            read_submission(data), _deadline(context), context.invocation_metadata
        )
        return reply.serialized()

    async def model_stream_infer(self, _requests: Any, context: Any) -> None:
        deadline, headers = _deadline(context), context.invocation_metadata
        await self.streams.serve(context, partial(self._inference.infer, deadline=deadline, headers=headers))

    async def model_statistics(
        self, request: pb.ModelStatisticsRequest, _context: Any
    ) -> pb.ModelStatisticsResponse:
        chosen = list(self._models.versions(request.name).values() if request.name else self._models)
        if request.name and request.version:
            chosen = [self._models.find(request.name, request.version)]
        return pb.ModelStatisticsResponse(
            model_stats=[each.statistics.describe(each.wiring.name, each.wiring.version) for each in chosen]
        )

    async def repository_index(
        self, request: pb.RepositoryIndexRequest, _context: Any
    ) -> pb.RepositoryIndexResponse:
        entries = list(self._models.absences)
        for model in (served.wiring for served in self._models):
            problem = self._dispatcher.problem_with(model) or "A worker is being replaced."
            entries.append(
                Absence(model.name, model.version, "" if self._dispatcher.is_ready(model) else problem)
            )
        response = pb.RepositoryIndexResponse()
        for name, number, reason in sorted(entries, key=lambda entry: (entry.name, int(entry.version or 0))):
            if not reason or not request.ready:
                response.models.add(
                    name=name, version=number, state="UNAVAILABLE" if reason else "READY", reason=reason
                )
        return response

    async def repository_model_load(
        self, request: pb.RepositoryModelLoadRequest, _context: Any
    ) -> pb.RepositoryModelLoadResponse:
        coordinator = self._control()
        if request.parameters:
            raise UnimplementedError(
                f"A model is loaded only from the repository's own files, "
                f"so not with {listing(request.parameters, 3)}."
            )
        await coordinator.ask("load", request.model_name)
        return pb.RepositoryModelLoadResponse()

    async def repository_model_unload(
        self, request: pb.RepositoryModelUnloadRequest, _context: Any
    ) -> pb.RepositoryModelUnloadResponse:
        await self._control().ask("unload", request.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def system_shared_memory_status(
        self, request: pb.SystemSharedMemoryStatusRequest, _context: Any
    ) -> pb.SystemSharedMemoryStatusResponse:
        return pb.SystemSharedMemoryStatusResponse(
            regions={region.name: region for region in self._regions.status(request.name)}
        )

    async def system_shared_memory_register(
        self, request: pb.SystemSharedMemoryRegisterRequest, _context: Any
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(
            Status(name=request.name, key=request.key, offset=request.offset, byte_size=request.byte_size)
        )
        return pb.SystemSharedMemoryRegisterResponse()

    async def system_shared_memory_unregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, _context: Any
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def cuda_shared_memory_unregister(
        self, _request: pb.CudaSharedMemoryUnregisterRequest, _context: Any
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()

    def _control(self) -> Outbox:
        if self._coordinator is None:
            raise ForbiddenError(
                "Loading and unloading are off; start the server with --allow-model-control."
            )
        return self._coordinator


def _deadline(context: Any) -> float | None:
    seconds_left = context.time_remaining()
    return None if seconds_left is None else time.monotonic() + seconds_left
