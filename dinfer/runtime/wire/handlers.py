"""Python's handlers for the gRPC calls that the core does not answer itself. They take grpc.aio's form."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from dinfer import _core
from dinfer.errors import Error, InputError, UnimplementedError, as_error, from_code, is_out_of_room
from dinfer.runtime.wire.loop import Tasks
from dinfer.runtime.wire.pool import POOL
from dinfer.runtime.wire.rpc import arity, serialize

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

PATIENCE_SECONDS = 60.0
"""How long a greeting, a request or an answer may stand still, and an HTTP connection be idle."""


class _Details(NamedTuple):
    method: str


class Handlers:
    """It is made on an event loop, where the handlers run. The core calls it with each call."""

    def __init__(self) -> None:
        self._loop, self._tasks = asyncio.get_running_loop(), Tasks()
        self._handlers: dict[str, Any] = {}
        self._routers: list[Any] = []

    def add_service(self, service: str, implementation: object) -> None:
        """Serves each method `DoThis` by the coroutine `implementation.do_this(request, context)`, if any.

        Where requests stream, it reads them from the context.
        """
        for method in POOL.FindServiceByName(service).methods:
            if handler := getattr(implementation, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower(), None):
                parse = message_factory.GetMessageClass(method.input_type).FromString
                make = getattr(grpc, f"{arity(method)}_rpc_method_handler")
                self._handlers[f"/{service}/{method.name}"] = make(handler, parse, serialize)

    def add_unimplemented(self, service: str, sentences: Mapping[str, str]) -> None:
        self._handlers |= {f"/{service}/{name}": sentence for name, sentence in sentences.items()}

    def add_generic_rpc_handlers(self, routers: Sequence[grpc.GenericRpcHandler]) -> None:
        """For grpcio's generated code, as is the next."""
        self._routers += routers

    def add_registered_method_handlers(self, _service: str, _handlers: object) -> None:
        pass

    def __call__(self, call: _core.Call) -> None:
        self._loop.call_soon_threadsafe(self._tasks.spawn, self._serve(call))

    async def _serve(self, call: _core.Call) -> None:
        task = asyncio.current_task()
        assert task is not None
        asyncio.wrap_future(call.ended()).add_done_callback(lambda _: task.cancel())
        try:
            await _Context(call, self._find(call.method)).run()
            call.finish(None)
        except DecodeError:
            call.finish(InputError("The request is not a valid message for this call."))
        except Error as error:
            call.finish(error)
        except Exception as error:
            if not is_out_of_room(error):
                logger.exception("%s failed", call.method)
            call.finish(as_error(error))

    def _find(self, method: str) -> Any:
        generated = (router.service(_Details(method)) for router in self._routers)
        found = self._handlers.get(method) or next(filter(None, generated), "Method not found!")
        if isinstance(found, str):
            raise UnimplementedError(found)
        return found


class _Context:
    def __init__(self, call: _core.Call, handler: Any) -> None:
        self._call, self._handler = call, handler

    async def run(self) -> None:
        handler = self._handler
        request = self._requests() if handler.request_streaming else await self.read(only=True)
        behave = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        if hasattr(running := behave(request, self), "__aiter__"):
            async for message in running:
                await self.write(message)
        elif handler.response_streaming:
            await running
        else:
            await self.write(await running)

    async def read(self, only: bool = False) -> Any:
        data = await _unless_ended(self._call.read(only))
        return grpc.aio.EOF if data is None else self._handler.request_deserializer(data)

    async def write(self, message: Any) -> None:
        await _unless_ended(self._call.write(self._handler.response_serializer(message)))

    async def abort(self, code: grpc.StatusCode, details: str = "") -> NoReturn:
        raise from_code(code.name, details)

    async def _requests(self) -> AsyncIterator[Any]:
        while (message := await self.read()) is not grpc.aio.EOF:
            yield message


async def _unless_ended(future: Future[Result]) -> Result:
    try:
        return await asyncio.wrap_future(future)
    except Error as error:
        if error.code == "CANCELLED":
            raise asyncio.CancelledError from None
        raise
