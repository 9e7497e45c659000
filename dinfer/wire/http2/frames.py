"""HTTP/2's frames, as in RFC 9113."""

import struct
from collections.abc import Iterable
from enum import IntEnum

from hpack import Encoder, NeverIndexedHeaderTuple

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Plain numbers, since these are compared for every frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    range(10)
)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20

HEAD = struct.Struct(">IBI")
"""The length and the type in one word, the flags, and the stream."""
SETTING = struct.Struct(">HI")
WORD = struct.Struct(">I")
PRIORITY_BYTES, PING_BYTES = 5, 8
LAST_STREAM = 2**31 - 1

FIRST_WINDOW, LARGEST_WINDOW = 2**16 - 1, 2**31 - 1
FIRST_FRAME_LIMIT, LARGEST_FRAME = 2**14, 2**24 - 1


class Setting(IntEnum):
    HEADER_TABLE_SIZE = 1
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """Of the protocol, by the peer. It ends the connection."""

    def __init__(self, reason: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def header_block(fields: Iterable[tuple[str, str]]) -> bytes:
    """It leaves the peer's table alone, so it suits any connection at any time."""
    return Encoder().encode([NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


def padding_of(payload: memoryview, length: int) -> int:
    """Of a padded frame of that length, from the start of its payload."""
    if not length or payload[0] >= length:
        raise Violation("a frame is shorter than its padding")
    return payload[0]


def fragment_of(payload: memoryview, flags: int) -> bytes:
    """The part of a HEADERS frame that is headers."""
    if flags & PADDED:
        payload = payload[1 : len(payload) - padding_of(payload, len(payload))]
    if flags & HAS_PRIORITY:
        check_length(payload[:PRIORITY_BYTES], PRIORITY_BYTES)
        payload = payload[PRIORITY_BYTES:]
    return payload.tobytes()


def settings_of(payload: memoryview) -> dict[int, int]:
    check_length(payload, len(payload) - len(payload) % SETTING.size)
    settings = list(SETTING.iter_unpack(payload))
    for name, value in settings:
        if name == Setting.INITIAL_WINDOW_SIZE:
            check_window(value)
        elif (name == Setting.ENABLE_PUSH and value > 1) or (
            name == Setting.MAX_FRAME_SIZE and not FIRST_FRAME_LIMIT <= value <= LARGEST_FRAME
        ):
            raise Violation("a setting is out of range")
    return dict(settings)


def check_window(size: int) -> None:
    if size > LARGEST_WINDOW:
        raise Violation("a window is too wide", Code.FLOW_CONTROL_ERROR)


def check_length(payload: memoryview, length: int) -> None:
    if len(payload) != length:
        raise Violation(f"a frame has {len(payload)} bytes, not {length}", Code.FRAME_SIZE_ERROR)
