"""The port, from its opening until its last connection has closed."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterable

import grpc

from dinfer.wire.address import bound_socket, join_address
from dinfer.wire.http2.budget import Budget
from dinfer.wire.http2.connection import Connection, Port
from dinfer.wire.http2.routing import Routing
from dinfer.wire.tls import Tls, server_context

SPARE_BYTES = 2 << 30
"""A connection's budget is this and one message of the largest size."""

_SCRATCH_BYTES = 64 << 10
_BACKLOG = 4096
# The system finds a client that has vanished in two minutes. Left alone, it would take over two hours.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 120_000}


class Server:
    """It takes handlers as grpcio's does, and asks for one only once for the same headers."""

    def __init__(self, max_message_bytes: int) -> None:
        self._limit, self._routing = max_message_bytes, Routing(max_message_bytes)
        self._port = Port(self._routing.interpret, memoryview(bytearray(_SCRATCH_BYTES)))
        self._listening: asyncio.Server | None = None

    def add_generic_rpc_handlers(self, routers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._routing.add(routers)

    def add_registered_method_handlers(self, _service: str, _handlers: object) -> None:
        """Generated code adds its handlers both ways."""

    async def start(self, host: str, port: int, tls: Tls | None = None) -> str:
        """Gives the address that it got."""
        if context := server_context(tls) if tls else None:
            context.set_alpn_protocols(["h2"])
            context.options |= ssl.OP_NO_RENEGOTIATION  # as HTTP/2 demands
        listener = bound_socket(host, port)
        _keep_alive(listener)
        self._listening = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._port, Budget(self._limit + SPARE_BYTES)),
            sock=listener,
            ssl=context,
            backlog=_BACKLOG,
        )
        return join_address(host, listener.getsockname()[1])

    async def stop(self, grace_seconds: float) -> None:
        self._port.is_open = False
        if self._listening:
            self._listening.close()
        connections = list(self._port.connections)
        for connection in connections:
            connection.go_away()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                for connection in connections:
                    await connection.lost.wait()
        for connection in list(self._port.connections):
            connection.abort()


def _keep_alive(listener: socket.socket) -> None:
    """Its connections inherit this."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
