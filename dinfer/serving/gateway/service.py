"""The Open Inference Protocol's calls but for inferences, with Triton's extensions. REST calls these too."""

import re
from importlib.metadata import version
from typing import Any

from dinfer import _core
from dinfer.client.messages import DEFAULT
from dinfer.errors import Error, ForbiddenError, InputError, UnimplementedError, listing
from dinfer.options.kinds import COUNT_OR_RANGE, Unsuited
from dinfer.runtime.wire.generated import inference_pb2 as pb
from dinfer.serving.gateway.catalogue import Absence, Replicas
from dinfer.serving.gateway.metadata import model_config, model_metadata
from dinfer.serving.gateway.models import Models
from dinfer.serving.gateway.outbox import Outbox

_EXTENSIONS = (
    "binary_tensor_data classification model_configuration schedule_policy sequence statistics".split()
)
_LONGEST_CONFIG = 1 << 20
_MOST_REPLICAS = 1024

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
        self, models: Models, core: _core.Gateway, allow_client_shm: bool, coordinator: Outbox | None
    ) -> None:
        """Without `coordinator`, clients may not load or unload models."""
        self._models, self._core, self._coordinator = models, core, coordinator
        self.is_leaving = False
        extensions = [*_EXTENSIONS]
        extensions += ["model_repository", "model_repository(unload_dependents)"] if coordinator else []
        extensions += ["system_shared_memory"] if allow_client_shm else []
        self._about = pb.ServerMetadataResponse(
            name="dinfer", version=version("dinfer"), extensions=sorted(extensions)
        )

    @property
    def ready(self) -> bool:
        if self.is_leaving:
            return False
        return self._models.are_ready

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
        return pb.ModelReadyResponse(ready=self._models.readiness(served)[0])

    async def server_metadata(
        self, _request: pb.ServerMetadataRequest, _context: Any
    ) -> pb.ServerMetadataResponse:
        return self._about

    async def model_metadata(
        self, request: pb.ModelMetadataRequest, _context: Any
    ) -> pb.ModelMetadataResponse:
        served = self._models.find(request.name, request.version)
        offered = [served] if request.version else reversed(self._models.versions(request.name))
        versions = [each.wiring.version for each in offered]
        return model_metadata(served, versions)

    async def model_config(self, request: pb.ModelConfigRequest, _context: Any) -> pb.ModelConfigResponse:
        served = self._models.find(request.name, request.version)
        return pb.ModelConfigResponse(config=model_config(served))

    async def model_statistics(
        self, request: pb.ModelStatisticsRequest, _context: Any
    ) -> pb.ModelStatisticsResponse:
        chosen = list(self._models.versions(request.name) if request.name else self._models)
        if request.name and request.version:
            chosen = [self._models.find(request.name, request.version)]
        return pb.ModelStatisticsResponse(
            model_stats=[each.statistics.describe(each.wiring.name, each.wiring.version) for each in chosen]
        )

    async def repository_index(
        self, request: pb.RepositoryIndexRequest, _context: Any
    ) -> pb.RepositoryIndexResponse:
        entries = list(self._models.absences)
        for served in self._models:
            is_ready, problem = self._models.readiness(served)
            reason = "" if is_ready else problem or "A worker is being replaced."
            entries.append(Absence(served.wiring.name, served.wiring.version, reason))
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
        if others := sorted(request.parameters.keys() - {"config", *_PINS}):
            raise UnimplementedError(
                f"A model is loaded only from the repository's own files, so not with {listing(others, 3)}."
            )
        config = request.parameters["config"]
        if config.WhichOneof("parameter_choice") not in (None, "string_param"):
            raise InputError("The parameter 'config' must be a string.")
        if len(config.string_param) > _LONGEST_CONFIG:
            raise InputError(f"The parameter 'config' may have at most {_LONGEST_CONFIG} characters.")
        pins = {
            key: None if (text := _text_of(key, request.parameters[key])) == DEFAULT else read(text)
            for key, read in _PINS.items()
            if key in request.parameters
        }
        await coordinator.ask("load", request.model_name, config=config.string_param, pins=pins)
        return pb.RepositoryModelLoadResponse()

    async def repository_model_unload(
        self, request: pb.RepositoryModelUnloadRequest, _context: Any
    ) -> pb.RepositoryModelUnloadResponse:
        with_steps = request.parameters["unload_dependents"].bool_param
        await self._control().ask("unload", request.model_name, with_steps=with_steps)
        return pb.RepositoryModelUnloadResponse()

    async def system_shared_memory_status(
        self, request: pb.SystemSharedMemoryStatusRequest, _context: Any
    ) -> pb.SystemSharedMemoryStatusResponse:
        response = pb.SystemSharedMemoryStatusResponse()
        for name, key, offset, byte_size in self._core.regions(request.name):
            response.regions[name].CopyFrom(
                response.RegionStatus(name=name, key=key, offset=offset, byte_size=byte_size)
            )
        return response

    async def system_shared_memory_register(
        self, request: pb.SystemSharedMemoryRegisterRequest, _context: Any
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._core.register_region(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def system_shared_memory_unregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, _context: Any
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._core.unregister_region(request.name)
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


def _text_of(key: str, parameter: pb.ModelRepositoryParameter) -> str:
    if (kind := parameter.WhichOneof("parameter_choice")) not in ("int64_param", "string_param"):
        raise InputError(f"The parameter {key!r} must be a whole number or a string.")
    return str(getattr(parameter, kind))


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"A version is a whole number, or {DEFAULT}; not {text[:80]!r}.")
    return str(int(text))


def _replicas(text: str) -> Replicas:
    try:
        given = COUNT_OR_RANGE.check(COUNT_OR_RANGE.from_flag(text))
        replicas = Replicas(*given) if isinstance(given, tuple) else Replicas(given, given)
    except Unsuited:
        raise InputError(f"Replicas are N or MIN:MAX, from 1 up, or {DEFAULT}; not {text[:80]!r}.") from None
    if replicas.most < replicas.least:
        raise InputError(f"The most replicas, {replicas.most}, are fewer than the least, {replicas.least}.")
    if replicas.most > _MOST_REPLICAS:
        raise InputError(f"A load may ask for at most {_MOST_REPLICAS} replicas, not {replicas.most}.")
    return replicas


_PINS = {"version": _version, "replicas": _replicas}
