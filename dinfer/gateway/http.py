"""An HTTP port: its tokens, its limits, and dinfer's errors as statuses."""

import base64
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from aiohttp import http_exceptions, web

from dinfer.errors import Error, ForbiddenError, InputError, NotFoundError, TokenError, TooLargeError, brief
from dinfer.gateway.settings import GatewaySettings
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.wire.address import bound_socket, join_address
from dinfer.wire.tls import server_context

logger = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.Response]]

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class Route(NamedTuple):
    method: str
    path: str
    call: str
    """What `Access` knows it as."""
    handler: Handler


class HttpPort:
    def __init__(self, settings: GatewaySettings, routes: Iterable[Route]) -> None:
        self._settings = settings
        application = web.Application()
        for route in (*routes, Route("*", "/{path:.*}", "", _no_route)):
            # aiohttp's own pattern for a part leaves out braces, which a model's name may have.
            path = route.path.replace("{name}", "{name:[^/]+}")
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                application.router.add_route(method, path, self._guarded(route))
        quiet = logging.Logger("aiohttp")  # it would log each malformed request, which may hold a token
        quiet.addHandler(logging.NullHandler())
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=quiet,
            handler_cancellation=True,
            shutdown_timeout=DRAIN_SECONDS,
        )

    async def start(self, port: int) -> str:
        host, tls = self._settings.host, self._settings.tls
        listener = bound_socket(host, port)
        await self._runner.setup()
        await web.SockSite(
            self._runner, listener, ssl_context=server_context(tls) if tls else None, backlog=1024
        ).start()
        return join_address(host, listener.getsockname()[1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    def _guarded(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                if refusal := self._settings.access.refusal(route.call, _authorization(request)):
                    raise refusal
                _check_origin(request)
                return await route.handler(request)
            except Exception as error:
                if not isinstance(error, Error):
                    logger.exception("%s failed", route.call)
                return _failure(error if isinstance(error, Error) else Error(brief(repr(error))))

        return handle


async def read_body(request: web.Request, limit: int, content: str) -> bytes:
    """Memory is taken only for what has really come. The limit is on the body once it is decompressed."""
    chunks: list[bytes] = []
    size = 0
    try:
        while max(size, request.content_length or 0) <= limit:
            if not (chunk := await request.content.readany()):
                return b"".join(chunks)
            chunks.append(chunk)
            size += len(chunk)
    except (web.RequestPayloadError, http_exceptions.HttpProcessingError, ConnectionError):
        raise InputError("The body is cut short, or is not encoded as its headers say.") from None
    raise TooLargeError(f"The body is over this server's limit of {limit} bytes for {content}.")


def _authorization(request: web.Request) -> str:
    """A browser can only send a password. It then does so unasked, so that counts only for reading."""
    header = request.headers.get("Authorization", "")
    if header.startswith("Basic ") and request.method in ("GET", "HEAD"):
        with contextlib.suppress(ValueError):
            return "Bearer " + base64.b64decode(header.removeprefix("Basic ")).decode().partition(":")[2]
    return header


def _check_origin(request: web.Request) -> None:
    """Or any web page that its user opens could post to a server on their own machine."""
    if (origin := request.headers.get("Origin")) is not None and origin.partition("://")[2] != request.host:
        raise ForbiddenError("This server takes no requests from the pages of other sites.")


async def _no_route(request: web.Request) -> web.Response:
    raise NotFoundError(f"There is no route {request.method} {request.raw_path[:200]}.")


def _failure(error: Error) -> web.Response:
    status = 413 if isinstance(error, TooLargeError) else _STATUSES.get(error.code, 500)
    response = web.json_response({"error": brief(error)}, status=status)
    if isinstance(error, TokenError):
        response.headers.extend(
            [("WWW-Authenticate", 'Bearer realm="dinfer"'), ("WWW-Authenticate", 'Basic realm="dinfer"')]
        )
    return response
