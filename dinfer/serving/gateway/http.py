"""Python's handlers for the HTTP routes that the core does not answer itself."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from dinfer import _core
from dinfer.errors import Error, brief
from dinfer.runtime.wire.loop import Tasks

logger = logging.getLogger(__name__)

JSON = "application/json; charset=utf-8"


class Request(NamedTuple):
    body: bytes
    name: str = ""
    """From the path, as is the version."""
    version: str = ""


class Response(NamedTuple):
    body: bytes
    content_type: str
    status: int = 200
    headers: Mapping[str, str] = {}


Handler = Callable[[Request], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    """With "*" it takes any."""
    path: str
    """It may have the parts `{name}` and `{version}`, in that order, and a last part `*`."""
    call: str
    """The gRPC method whose token it needs."""
    handler: Handler | None
    """None for an inference."""


def json_response(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value).encode(), JSON, status)


class Routes:
    """It is made on an event loop, where the handlers run. The core calls it with each request."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self._loop, self._tasks, self._routes = asyncio.get_running_loop(), Tasks(), list(routes)
        self.table = [(route.method, route.path, route.call) for route in self._routes]

    def __call__(self, call: _core.HttpCall) -> None:
        self._loop.call_soon_threadsafe(self._tasks.spawn, self._serve(call))

    async def _serve(self, call: _core.HttpCall) -> None:
        route = self._routes[call.route]
        assert route.handler is not None
        try:
            body, content_type, status, headers = await route.handler(Request(call.body, *call.arguments))
            call.respond(status, [("Content-Type", content_type), *headers.items()], body)
        except Error as error:
            call.fail(error)
        except Exception as error:
            logger.exception("%s failed", route.call)
            call.fail(Error(brief(repr(error))))
