"""The protocol's REST routes. Each is named after its gRPC twin, which does the work."""

from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import web
from google.protobuf.message import Message

from dinfer.errors import InputError, UnimplementedError
from dinfer.gateway.forms import Submission
from dinfer.gateway.http import Handler, Route, read_body
from dinfer.gateway.inference import Inference
from dinfer.gateway.rest_tensors import (
    MAX_JSON_BYTES,
    decode_raw_request,
    decode_request,
    encode_response,
    expect,
    parse_object,
)
from dinfer.gateway.service import UNIMPLEMENTED, InferenceService
from dinfer.wire.generated import inference_pb2 as pb

_JSON_LENGTH = "Inference-Header-Content-Length"
_MODEL = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REGIONS = ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{name}")
_MOST_OPTION_BYTES = 1 << 16
# Only for a client that asks for just one. HTTP libraries offer a list unasked, and tensors compress slowly.
_CODINGS = {"gzip": web.ContentCoding.gzip, "deflate": web.ContentCoding.deflate}


class Rest:
    def __init__(self, service: InferenceService, inference: Inference, max_body_bytes: int) -> None:
        self._service, self._inference, self._max_body_bytes = service, inference, max_body_bytes

    def routes(self) -> Iterator[Route]:
        yield Route("GET", "/v2", "ServerMetadata", self._server_metadata)
        yield Route("GET", "/v2/health/live", "ServerLive", self._server_live)
        yield Route("GET", "/v2/health/ready", "ServerReady", self._server_ready)
        yield Route("GET", "/v2/models/stats", "ModelStatistics", self._statistics)
        for model in _MODEL:
            yield Route("POST", f"{model}/infer", "ModelInfer", self._infer)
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
            ("/v2/cudasharedmemory/{rest:.*}", "CudaSharedMemoryStatus"),
            ("/v2/trace/setting", "TraceSetting"),
            ("/v2/models/{name}/trace/setting", "TraceSetting"),
            ("/v2/logging", "LogSettings"),
        ):
            yield Route("*", path, call, _unimplemented(UNIMPLEMENTED[call]))

    async def _infer(self, http: web.Request) -> web.Response:
        request, is_binary = await self._read_request(http)
        request.model_name, request.model_version = _model(http).values()
        head, blobs = encode_response(
            await self._inference.infer(Submission.of(request), None, http.headers.items),
            is_binary,
        )
        if blobs:
            response = web.Response(body=b"".join([head, *blobs]), headers={_JSON_LENGTH: str(len(head))})
        else:
            response = web.Response(body=head, content_type="application/json")
        if coding := _CODINGS.get(http.headers.get("Accept-Encoding", "")):
            response.enable_compression(coding)
        return response

    async def _read_request(self, http: web.Request) -> tuple[pb.ModelInferRequest, Callable[[str], bool]]:
        length, any_nesting = http.headers.get(_JSON_LENGTH), self._inference.has_contract(**_model(http))
        if length is None:
            body = await read_body(http, min(self._max_body_bytes, MAX_JSON_BYTES), "JSON")
            return decode_request(body, len(body), any_nesting)
        body = await read_body(http, self._max_body_bytes, "binary data")
        if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(body)):
            raise InputError(f"{_JSON_LENGTH} is {length[:40]!r}, but the body has {len(body)} bytes.")
        if int(length):
            return decode_request(body, int(length), any_nesting)
        described = await self._service.model_config(pb.ModelConfigRequest(**_model(http)), None)
        return decode_raw_request(body, described.config), lambda _output: True

    async def _server_live(self, _http: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _server_ready(self, _http: web.Request) -> web.Response:
        return _readiness(self._service.ready)

    async def _model_ready(self, http: web.Request) -> web.Response:
        return _readiness((await self._service.model_ready(pb.ModelReadyRequest(**_model(http)), None)).ready)

    async def _server_metadata(self, _http: web.Request) -> web.Response:
        return _json(await self._service.server_metadata(pb.ServerMetadataRequest(), None))

    async def _model_metadata(self, http: web.Request) -> web.Response:
        return _json(await self._service.model_metadata(pb.ModelMetadataRequest(**_model(http)), None))

    async def _model_config(self, http: web.Request) -> web.Response:
        return _json((await self._service.model_config(pb.ModelConfigRequest(**_model(http)), None)).config)

    async def _statistics(self, http: web.Request) -> web.Response:
        return _json(await self._service.model_statistics(pb.ModelStatisticsRequest(**_model(http)), None))

    async def _index(self, http: web.Request) -> web.Response:
        ready = expect((await _options(http)).get("ready", False), bool, "'ready'")
        return _json(
            *(await self._service.repository_index(pb.RepositoryIndexRequest(ready=ready), None)).models,
            many=True,
        )

    async def _load(self, http: web.Request) -> web.Response:
        request = pb.RepositoryModelLoadRequest(model_name=_model(http)["name"])
        for key in expect((await _options(http)).get("parameters") or {}, dict, "'parameters'"):
            request.parameters.get_or_create(expect(key, str, "A key"))
        return _json(await self._service.repository_model_load(request, None))

    async def _unload(self, http: web.Request) -> web.Response:
        request = pb.RepositoryModelUnloadRequest(model_name=_model(http)["name"])
        return _json(await self._service.repository_model_unload(request, None))

    async def _regions(self, http: web.Request) -> web.Response:
        request = pb.SystemSharedMemoryStatusRequest(name=_model(http)["name"])
        return _json(
            *(await self._service.system_shared_memory_status(request, None)).regions.values(), many=True
        )

    async def _register(self, http: web.Request) -> web.Response:
        options = {"offset": 0} | await _options(http)
        offset, size = (expect(options.get(key), int, repr(key)) for key in ("offset", "byte_size"))
        if not 0 <= min(offset, size) <= max(offset, size) < 2**63:
            raise InputError("'offset' and 'byte_size' must be 0 or more, and fit 63 bits.")
        request = pb.SystemSharedMemoryRegisterRequest(
            name=_model(http)["name"],
            key=expect(options.get("key"), str, "'key'"),
            offset=offset,
            byte_size=size,
        )
        return _json(await self._service.system_shared_memory_register(request, None))

    async def _unregister(self, http: web.Request) -> web.Response:
        request = pb.SystemSharedMemoryUnregisterRequest(name=_model(http)["name"])
        return _json(await self._service.system_shared_memory_unregister(request, None))


def _model(http: web.Request) -> dict[str, str]:
    return {key: expect(http.match_info.get(key, ""), str, "The path") for key in ("name", "version")}


async def _options(http: web.Request) -> dict[str, Any]:
    return parse_object(await read_body(http, _MOST_OPTION_BYTES, "options") or b"{}")


async def _do_nothing(_http: web.Request) -> web.Response:
    return web.json_response({})


def _unimplemented(sentence: str) -> Handler:
    async def refuse(_http: web.Request) -> web.Response:
        raise UnimplementedError(sentence)

    return refuse


def _readiness(ready: bool) -> web.Response:
    return web.json_response({"ready": ready}, status=200 if ready else 400)


def _json(*messages: Message, many: bool = False) -> web.Response:
    return web.json_response(list(map(_plain, messages)) if many else _plain(messages[0]))


def _plain(message: Message) -> dict[str, Any]:
    """As Triton writes it. Protobuf's own JSON has 64-bit numbers as strings, and leaves zeros out."""

    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            return _plain(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    plain: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            items = field.message_type.fields_by_name["value"]
            plain |= {field.name: {key: convert(items, value[key]) for key in sorted(value)}} if value else {}
        elif field.is_repeated:
            plain[field.name] = [convert(field, item) for item in value]
        elif not field.message_type or message.HasField(field.name):
            plain[field.name] = convert(field, value)
    return plain
