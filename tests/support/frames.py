"""A gRPC client that sends whatever HTTP/2 frames it is told to."""

import socket
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import grpc
import hpack
from hyperframe.frame import Frame

from dinfer.runtime.wire.address import split_address

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
STREAMS = range(1, 2**31, 2)
_STATUSES = {str(code.value[0]): code.name for code in grpc.StatusCode}


def connect(address):
    return socket.create_connection(split_address(address), timeout=30)


def frame(kind, flags=0, stream=0, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def message(body, flag=0, length=None):
    return struct.pack(">BI", flag, len(body) if length is None else length) + body


def opening(stream, method, headers=None):
    fields = {":method": "POST", ":scheme": "http", ":path": f"/t/{method}", ":authority": "here"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **(headers or {})}
    block = hpack.Encoder().encode([(*each, True) for each in fields.items()], huffman=False)  # not indexed
    return frame(HEADERS, END_HEADERS, stream, block)


def call(stream, method, body=b"", headers=None):
    return opening(stream, method, headers) + frame(DATA, END_STREAM, stream, message(body))


def reset(stream):
    return frame(RESET, 0, stream, struct.pack(">I", 8))


def stream_windows(size):
    return frame(SETTINGS, payload=struct.pack(">HI", 4, size))


def widen(stream, increment):
    return frame(WINDOW_UPDATE, 0, stream, struct.pack(">I", increment))


@dataclass
class Answer:
    headers: dict = field(default_factory=dict)
    data: bytes = b""
    is_reset: bool = False
    has_ended: bool = False

    @property
    def status(self):
        return _STATUSES.get(self.headers.get("grpc-status"))


class RawClient:
    def __init__(self, address):
        self.socket, self.answers = connect(address), defaultdict(Answer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file, self._decoder = self.socket.makefile("rb"), hpack.Decoder()
        self.send(PREFACE, frame(SETTINGS))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(frames))

    def answer(self, stream):
        while not self.answers[stream].has_ended:
            self._receive()
        return self.answers[stream]

    def settle(self):
        """Waits until the server has read all that was sent."""
        self.send(frame(PING, payload=bytes(8)))
        while self._receive().type != PING:
            pass

    def _receive(self):
        header = self._file.read(9)
        assert header, "The server hung up."
        received, length = Frame.parse_frame_header(memoryview(header))
        received.parse_body(memoryview(self._file.read(length)))
        assert received.type != GOAWAY, f"The server ended the connection: {received}"
        answer = self.answers[received.stream_id]
        if received.type == HEADERS:
            answer.headers.update(self._decoder.decode(received.data))
        elif received.type == DATA:
            answer.data += received.data
        elif received.type == SETTINGS and "ACK" not in received.flags:
            self.send(frame(SETTINGS, 1))
        answer.is_reset |= received.type == RESET
        answer.has_ended |= answer.is_reset or "END_STREAM" in received.flags
        return received
