"""The port, and the handler for each call that comes to it."""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import grpc

from dinfer.errors import Error, UnimplementedError
from dinfer.wire.address import bound_socket, join_address
from dinfer.wire.http2.call import Heading
from dinfer.wire.http2.connection import Connection
from dinfer.wire.http2.headers import Fields
from dinfer.wire.rpc import refusing
from dinfer.wire.tls import Tls, server_context

_SCRATCH_BYTES = 64 << 10
_BACKLOG = 4096
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_UNIT_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


class _Details(NamedTuple):
    method: str
    invocation_metadata: Fields


class Server:
    """It takes handlers as grpcio's does, and asks for one only once for the same headers."""

    def __init__(self, max_message_bytes: int) -> None:
        self._limit = max_message_bytes
        self._routers: list[Any] = []
        self._connections: set[Connection] = set()

    def add_generic_rpc_handlers(self, routers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._routers += routers

    def add_registered_method_handlers(self, _service: str, _handlers: object) -> None:
        """Generated code adds its handlers both ways."""

    async def start(self, host: str, port: int, tls: Tls | None = None) -> str:
        """Gives the address that it got."""
        context, scratch = server_context(tls) if tls else None, memoryview(bytearray(_SCRATCH_BYTES))
        if context:
            context.set_alpn_protocols(["h2"])
        listener = bound_socket(host, port)
        self._listening = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._interpret, scratch, self._connections),
            sock=listener,
            ssl=context,
            backlog=_BACKLOG,
        )
        return join_address(host, listener.getsockname()[1])

    async def stop(self, grace_seconds: float) -> None:
        self._listening.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while connections := list(self._connections):  # a TLS handshake may have added one
                    for connection in connections:
                        connection.go_away()
                    for connection in connections:
                        await connection.lost.wait()
        for connection in list(self._connections):
            connection.abort()

    def _interpret(self, fields: Fields) -> Heading:
        named = dict(fields)
        metadata = tuple(field for field in fields if not field[0].startswith(":"))
        timeout = _TIMEOUT.fullmatch(named.get("grpc-timeout", ""))
        if named.get(":method") != "POST" or not named.get("content-type", "").startswith("application/grpc"):
            handler = refusing(Error("This port takes only gRPC calls."))
        else:
            details = _Details(named.get(":path", ""), metadata)
            found = (router.service(details) for router in self._routers)
            handler = next(filter(None, found), None) or refusing(UnimplementedError("Method not found!"))
        seconds = timeout and int(timeout[1]) * _UNIT_SECONDS[timeout[2]]
        return Heading(handler, metadata, seconds, named.get("grpc-encoding", ""), self._limit)
