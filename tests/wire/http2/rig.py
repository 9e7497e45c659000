"""A server with small handlers, and a client that sends whatever it is told to."""

import asyncio
import socket
import struct
import time
from collections import defaultdict
from dataclasses import dataclass, field

import grpc
import h2.config
import h2.connection
import h2.events
import hpack
from hyperframe.frame import Frame, GoAwayFrame, HeadersFrame, RstStreamFrame

from dinfer.errors import TokenError
from dinfer.wire import http2, rpc
from dinfer.wire.loop import run_on_loop
from tests.support.certificates import client_context

LIMIT = 4 << 20
PATIENCE = 10
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WIDEN, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED = 1, 4, 8


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def let_it_read():
    """Loopback delivers at once, so after two turns of its loop the server has seen what was sent."""
    run_on_loop(asyncio.sleep(0))


class Served:
    def __init__(self, tls=None):
        self.tls = tls
        self.begun = self.running = 0
        self.gate = asyncio.Event()
        self.server = http2.Server(LIMIT)
        rpc.add_guard(self.server, self._refusal)
        kinds = {
            "unary_unary": "echo wait fail crash tell fill",
            "unary_stream": "spell",
            "stream_unary": "join lag",
            "stream_stream": "chat aside",
        }
        handlers = {
            name: getattr(grpc, f"{kind}_rpc_method_handler")(getattr(self, name))
            for kind, names in kinds.items()
            for name in names.split()
        }
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", handlers)])
        self.address = run_on_loop(self.server.start("127.0.0.1", 0, tls))

    @property
    def connections(self):
        return list(self.server._port.connections)

    @property
    def held(self):
        return sum(each._budget._size - each._budget.left for each in self.connections)

    @property
    def calls(self):
        return sum(len(each._calls) for each in self.connections)

    def open_gate(self):
        async def open_it():
            self.gate.set()

        run_on_loop(open_it())

    def begin_to_stop(self, grace):
        async def begin():
            return asyncio.create_task(self.server.stop(grace))

        return run_on_loop(begin())

    def _refusal(self, _method, authorization):
        if authorization == "crash":
            raise KeyError
        return TokenError("Wrong.") if authorization == "wrong" else None

    async def echo(self, request, _context):
        return bytes(request)

    async def wait(self, request, _context):
        self.begun, self.running = self.begun + 1, self.running + 1
        try:
            await self.gate.wait()
            return bytes(request)
        finally:
            self.running -= 1

    async def fail(self, request, context):
        context.set_trailing_metadata([("hint", "none")])
        await context.abort(grpc.StatusCode.ABORTED, bytes(request).decode(errors="surrogateescape"))

    async def crash(self, _request, _context):
        raise ValueError("a secret")

    async def tell(self, request, context):
        told = {**dict(context.invocation_metadata()), "left": context.time_remaining()}
        return str(told.get(request.decode())).encode()

    async def fill(self, request, _context):
        return bytes(int(request))

    async def spell(self, request, _context):
        for byte in request:
            yield bytes([byte])

    async def join(self, requests, _context):
        return b"".join([request async for request in requests])

    async def lag(self, requests, _context):
        await self.gate.wait()
        return b"%d" % sum([len(request) async for request in requests])

    async def chat(self, requests, _context):
        async for request in requests:
            yield bytes(request)

    async def aside(self, _requests, context):
        """Reads in a task that it does not cancel."""
        self.reading = asyncio.create_task(context.read())
        await self.wait(b"", context)


def headers(method, *more):
    start = [(":method", "POST"), (":scheme", "http"), (":path", f"/t/{method}"), (":authority", "here")]
    return [*start, ("content-type", "application/grpc"), ("te", "trailers"), *more]


def message(body, flag=0, length=None):
    return struct.pack(">BI", flag, len(body) if length is None else length) + body


def frame(kind, flags=0, stream=0, payload=b"", length=None):
    return (
        struct.pack(">IBI", (len(payload) if length is None else length) << 8 | kind, flags, stream) + payload
    )


def block(fields):
    """One that leaves the table alone."""
    return hpack.Encoder().encode([(*field, True) for field in fields], huffman=False)


def opening(stream, method, *more):
    return frame(HEADERS, END_HEADERS, stream, block(headers(method, *more)))


def call(stream, method, body=b"", *more):
    return opening(stream, method, *more) + frame(DATA, END_STREAM, stream, message(body))


def setting(name, value):
    return frame(SETTINGS, payload=struct.pack(">HI", name, value))


def widen(stream, increment):
    return frame(WIDEN, 0, stream, struct.pack(">I", increment))


def reset(stream):
    return frame(RESET, 0, stream, struct.pack(">I", 8))


GREETING = PREFACE + frame(SETTINGS)
WIDE_OPEN = setting(4, 1 << 30) + widen(0, 1 << 30)


@dataclass
class Answer:
    fields: dict = field(default_factory=dict)
    data: bytearray = field(default_factory=bytearray)
    reset: int | None = None
    ended: bool = False

    @property
    def status(self):
        return {str(code.value[0]): code.name for code in grpc.StatusCode}.get(self.fields.get("grpc-status"))


class Peer:
    def __init__(self, served):
        self.answers = defaultdict(Answer)
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.connect(("127.0.0.1", int(served.address.rpartition(":")[2])))

    def secure(self, tls):
        self.socket = client_context(tls).wrap_socket(self.socket, server_hostname="127.0.0.1")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def answer(self, stream):
        while not self.answers[stream].ended:
            assert self.receive(), "The server hung up."
        return self.answers[stream]


class Raw(Peer):
    """It sends bytes, and reads frames by hyperframe."""

    def __init__(self, served, greeting=GREETING):
        super().__init__(served)
        self.frames, self._unread, self._decoder = [], b"", hpack.Decoder()
        if served.tls and greeting:
            self.secure(served.tls)
        self.send(greeting)

    def send(self, *parts):
        self.socket.sendall(b"".join(parts))

    def receive(self):
        data = self.socket.recv(1 << 20)
        rest = memoryview(self._unread + data)
        while len(rest) >= 9 and len(rest) >= 9 + int.from_bytes(rest[:3]):
            parsed, length = Frame.parse_frame_header(rest[:9])
            parsed.parse_body(rest[9 : 9 + length])
            rest, answer = rest[9 + length :], self.answers[parsed.stream_id]
            self.frames.append(parsed)
            if isinstance(parsed, HeadersFrame):
                answer.fields.update(self._decoder.decode(parsed.data))
                answer.ended = "END_STREAM" in parsed.flags
            elif isinstance(parsed, RstStreamFrame):
                answer.reset, answer.ended = parsed.error_code, True
            elif parsed.type == DATA:
                answer.data += parsed.data
        self._unread = bytes(rest)
        return data

    def next(self, kind):
        while not (found := [each for each in self.frames if each.type == kind]):
            assert self.receive(), "The server hung up."
        self.frames.remove(found[0])
        return found[0]

    def goodbyes(self):
        """When the server has hung up."""
        while self.receive():
            pass
        return [each for each in self.frames if isinstance(each, GoAwayFrame)]


class Strict(Peer):
    """It speaks by h2, which raises if the server breaks a rule."""

    def __init__(self, served):
        super().__init__(served)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()
        self.acknowledges = True
        self.settle()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def settle(self):
        """Waits until the server has dealt with all that was sent."""
        self.h2.ping(b"settled?")
        self._settled = False
        while not self._settled:
            assert self.receive()

    def open(self, method, *more):
        self.h2.send_headers(stream := self.h2.get_next_available_stream_id(), headers(method, *more))
        return stream

    def ask(self, method, body, *more):
        self.h2.send_data(stream := self.open(method, *more), message(body), end_stream=True)
        return stream

    def receive(self):
        self.flush()
        for event in self.h2.receive_data(data := self.socket.recv(1 << 20)):
            answer = self.answers[getattr(event, "stream_id", 0)]
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                answer.fields.update(event.headers)
            elif isinstance(event, h2.events.DataReceived):
                answer.data += event.data
                if self.acknowledges:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            answer.ended |= isinstance(event, h2.events.StreamEnded | h2.events.StreamReset)
            self._settled |= isinstance(event, h2.events.PingAckReceived)
        return data
