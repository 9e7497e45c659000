"""The core's ports, with small handlers behind them and no model. As a program it prints their addresses."""

import asyncio
import sys
from types import SimpleNamespace

import grpc

from dinfer import _core
from dinfer.runtime.wire.address import listen
from dinfer.runtime.wire.handlers import Handlers
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.serving.gateway.http import Response, Route, Routes

LIMIT = 4 << 20
_LOOPBACK = "127.0.0.1", 0
_KINDS = {
    "unary_unary": "echo wait fail crash time_left",
    "unary_stream": "spell endless",
    "stream_unary": "join lag",
    "stream_stream": "chat",
}


class Listener:
    """Each handler is the gRPC method `/t/NAME`. Over HTTP, `/echo` gives its body back."""

    def __init__(self, *, tls=None, token=None, patience=60, max_age=None):
        self.running = self.written = 0
        self._gate = asyncio.Event()
        self._server = _core.Server(token, None, LIMIT, patience)
        self.leave = self._server.leave
        if max_age:
            self._server.limit_age(max_age)
        self.address, self.http_address = run_on_loop(self._listen(tls))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(0).result()

    def stop(self, grace):
        return self._server.stop(grace)

    def open_gate(self):
        async def open_it():
            self._gate.set()

        run_on_loop(open_it())

    async def _listen(self, tls):
        methods = {
            name: getattr(grpc, f"{kind}_rpc_method_handler")(getattr(self, name), bytes, bytes)
            for kind, names in _KINDS.items()
            for name in names.split()
        }
        handlers = Handlers()
        handlers.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])

        def on_call(call):
            self._seconds_left = call.seconds_left
            handlers(call)

        async def echo(request):
            return Response(request.body, "text/plain")

        limits = dict.fromkeys(["max_request_bytes", "max_queue", "max_queue_bytes"], LIMIT)
        settings = SimpleNamespace(**limits, allow_client_shm=False, log_requests=False, sampling=None)
        gateway = _core.Gateway(_core.Executor("0", _core.Links()), settings)
        routes = Routes([Route("*", "/echo", "Echo", echo)])
        return (
            listen(*_LOOPBACK, lambda at: self._server.serve_clients(at, tls, on_call, None)),
            listen(*_LOOPBACK, lambda at: self._server.serve_http(at, tls, routes, gateway, routes.table)),
        )

    async def echo(self, request, _context):
        return request

    async def wait(self, request, _context):
        self.running += 1
        try:
            await self._gate.wait()
            return request
        finally:
            self.running -= 1

    async def fail(self, request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, request.decode())

    async def crash(self, _request, _context):
        raise KeyError

    async def time_left(self, _request, _context):
        return str(self._seconds_left).encode()

    async def spell(self, request, _context):
        for byte in request:
            yield bytes([byte])

    async def endless(self, request, _context):
        while True:
            self.written += 1
            yield request

    async def join(self, requests, _context):
        return b"".join([request async for request in requests])

    async def lag(self, requests, context):
        await self.wait(b"", context)
        return b"%d" % sum([len(request) async for request in requests])

    async def chat(self, requests, _context):
        async for request in requests:
            yield request


if __name__ == "__main__":
    with Listener() as listener:
        print(listener.address, listener.http_address, flush=True)
        sys.stdin.read()
