"""The protocol's REST routes. Each is named after its gRPC twin, which does the work."""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from dinfer.errors import InputError, UnimplementedError
from dinfer.runtime.wire.generated import inference_pb2 as pb
from dinfer.serving.gateway.http import Handler, Request, Response, Route, json_response
from dinfer.serving.gateway.service import UNIMPLEMENTED, InferenceService
from dinfer.serving.gateway.triton_json import as_json

Value = TypeVar("Value")

_MODEL = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REGIONS = ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{name}")
_KINDS = {dict: "an object", str: "a string", int: "a whole number", bool: "true or false"}


class Rest:
    def __init__(self, service: InferenceService) -> None:
        self._service = service

    def routes(self) -> Iterator[Route]:
        yield Route("GET", "/v2", "ServerMetadata", self._server_metadata)
        yield Route("GET", "/v2/health/live", "ServerLive", self._server_live)
        yield Route("GET", "/v2/health/ready", "ServerReady", self._server_ready)
        yield Route("GET", "/v2/models/stats", "ModelStatistics", self._statistics)
        for model in _MODEL:
            yield Route("POST", f"{model}/infer", "ModelInfer", None)
            yield Route("POST", f"{model}/generate", "Generate", None)
            yield Route("POST", f"{model}/generate_stream", "GenerateStream", None)
            yield Route("GET", model, "ModelMetadata", self._model_metadata)
            yield Route("GET", f"{model}/ready", "ModelReady", self._model_ready)
            yield Route("GET", f"{model}/config", "ModelConfig", self._model_config)
            yield Route("GET", f"{model}/stats", "ModelStatistics", self._statistics)
        yield Route("POST", "/v2/repository/index", "RepositoryIndex", self._index)
        yield Route("POST", "/v2/repository/models/{name}/load", "RepositoryModelLoad", self._load)
        yield Route("POST", "/v2/repository/models/{name}/unload", "RepositoryModelUnload", self._unload)
        yield Route("POST", f"{_REGIONS[1]}/register", "SystemSharedMemoryRegister", self._register)
        for regions in _REGIONS:
            yield Route("GET", f"{regions}/status", "SystemSharedMemoryStatus", self._regions)
            yield Route("POST", f"{regions}/unregister", "SystemSharedMemoryUnregister", self._unregister)
            cuda_regions = regions.replace("system", "cuda")
            yield Route("POST", f"{cuda_regions}/unregister", "CudaSharedMemoryUnregister", _do_nothing)
        for path, call in (
            ("/v2/cudasharedmemory/*", "CudaSharedMemoryStatus"),
            ("/v2/trace/setting", "TraceSetting"),
            ("/v2/models/{name}/trace/setting", "TraceSetting"),
            ("/v2/logging", "LogSettings"),
        ):
            yield Route("*", path, call, _unimplemented(UNIMPLEMENTED[call]))

    async def _server_live(self, _http: Request) -> Response:
        return json_response({"live": True})

    async def _server_ready(self, _http: Request) -> Response:
        return _readiness(self._service.ready)

    async def _model_ready(self, http: Request) -> Response:
        return _readiness((await self._service.model_ready(pb.ModelReadyRequest(**_model(http)), None)).ready)

    async def _server_metadata(self, _http: Request) -> Response:
        return _json(await self._service.server_metadata(pb.ServerMetadataRequest(), None))

    async def _model_metadata(self, http: Request) -> Response:
        metadata = as_json(await self._service.model_metadata(pb.ModelMetadataRequest(**_model(http)), None))
        return json_response({key: value for key, value in metadata.items() if value != {}})

    async def _model_config(self, http: Request) -> Response:
        return _json((await self._service.model_config(pb.ModelConfigRequest(**_model(http)), None)).config)

    async def _statistics(self, http: Request) -> Response:
        return _json(await self._service.model_statistics(pb.ModelStatisticsRequest(**_model(http)), None))

    async def _index(self, http: Request) -> Response:
        ready = _expect(_options(http).get("ready", False), bool, "'ready'")
        return _json(
            *(await self._service.repository_index(pb.RepositoryIndexRequest(ready=ready), None)).models,
            many=True,
        )

    async def _load(self, http: Request) -> Response:
        request = pb.RepositoryModelLoadRequest(model_name=http.name)
        for key, value in _parameters(http).items():
            parameter = request.parameters[_expect(key, str, "A key")]
            if key == "config":
                parameter.string_param = _expect(value, str, "'config'")
            elif type(value) in (int, str):
                parameter.string_param = _expect(str(value), str, repr(key[:80]))
        return _json(await self._service.repository_model_load(request, None))

    async def _unload(self, http: Request) -> Response:
        request = pb.RepositoryModelUnloadRequest(model_name=http.name)
        wanted = _parameters(http).get("unload_dependents", False)
        request.parameters["unload_dependents"].bool_param = _expect(wanted, bool, "'unload_dependents'")
        return _json(await self._service.repository_model_unload(request, None))

    async def _regions(self, http: Request) -> Response:
        request = pb.SystemSharedMemoryStatusRequest(name=http.name)
        return _json(
            *(await self._service.system_shared_memory_status(request, None)).regions.values(), many=True
        )

    async def _register(self, http: Request) -> Response:
        options = {"offset": 0} | _options(http)
        offset, size = (_expect(options.get(key), int, repr(key)) for key in ("offset", "byte_size"))
        if not 0 <= min(offset, size) <= max(offset, size) < 2**63:
            raise InputError("'offset' and 'byte_size' must be 0 or more, and fit 63 bits.")
        request = pb.SystemSharedMemoryRegisterRequest(
            name=http.name,
            key=_expect(options.get("key"), str, "'key'"),
            offset=offset,
            byte_size=size,
        )
        return _json(await self._service.system_shared_memory_register(request, None))

    async def _unregister(self, http: Request) -> Response:
        request = pb.SystemSharedMemoryUnregisterRequest(name=http.name)
        return _json(await self._service.system_shared_memory_unregister(request, None))


def _model(http: Request) -> dict[str, str]:
    return {"name": http.name, "version": http.version}


def _options(http: Request) -> dict[str, Any]:
    try:
        return _expect(json.loads(http.body or b"{}"), dict, "The body")
    except RecursionError:
        raise InputError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def _parameters(http: Request) -> dict[str, Any]:
    return _expect(_options(http).get("parameters") or {}, dict, "'parameters'")


def _expect(value: Any, kind: type[Value], what: str) -> Value:
    if type(value) is not kind:
        raise InputError(f"{what} must be {_KINDS[kind]}.")
    if isinstance(value, str) and value != value.encode(errors="replace").decode():
        raise InputError(f"{what} is not valid Unicode.")
    return value


async def _do_nothing(_http: Request) -> Response:
    return json_response({})


def _unimplemented(sentence: str) -> Handler:
    async def refuse(_http: Request) -> Response:
        raise UnimplementedError(sentence)

    return refuse


def _readiness(ready: bool) -> Response:
    return json_response({"ready": ready}, status=200 if ready else 400)


def _json(*messages: Message, many: bool = False) -> Response:
    return json_response(list(map(as_json, messages)) if many else as_json(messages[0]))
