"""What a call's headers come to: its handler, or a refusal."""

import logging
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import grpc

from dinfer.errors import Error, LimitError, UnimplementedError
from dinfer.wire.http2.frames import header_block
from dinfer.wire.http2.headers import MAX_HEADER_BYTES, Fields
from dinfer.wire.http2.messages import ENCODINGS
from dinfer.wire.rpc import refusing

logger = logging.getLogger(__name__)

_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_UNIT_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_GRPC = re.compile(r"application/grpc($|[+;])")
_NAMES = re.compile(r"((?::(?:method|scheme|path|authority)\n)+)(?:[!-9;-@\[-~]+\n)*")
_OF_HTTP1 = frozenset(("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"))
_FIELD_BYTES = 32  # what HTTP/2 counts for each, besides its text
_KEPT_FIELD_BYTES = 160  # and what Python takes
_USUAL_BYTES = 8 << 10


def _opening(status: int, *more: tuple[str, str]) -> bytes:
    accepted = ("grpc-accept-encoding", ",".join(ENCODINGS))
    return header_block([(":status", str(status)), ("content-type", "application/grpc"), accepted, *more])


# With 200, a client of plain HTTP would take a refusal for a success.
_OK, _NOT_POST, _NOT_GRPC = _opening(200), _opening(405, ("allow", "POST")), _opening(415)


class Heading(NamedTuple):
    handler: Any
    """grpcio's RpcMethodHandler."""
    opening: bytes = _OK
    """The answer's headers."""
    limit: int = 0
    """For each message."""
    metadata: Fields = ()
    seconds: float | None = None
    encoding: str = ""
    weight: int = 0
    """The memory that its metadata take, if that is unusually much."""


class _Details(NamedTuple):
    method: str
    invocation_metadata: Fields


class Routing:
    def __init__(self, max_message_bytes: int) -> None:
        self._limit = max_message_bytes
        self._routers: list[Any] = []

    def add(self, routers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._routers += routers

    def interpret(self, fields: Fields) -> Heading | None:
        """None if they are malformed, by section 8 of RFC 9113."""
        named, text = dict(fields), "".join(map("".join, fields))
        names = _NAMES.fullmatch("\n".join([name for name, _ in fields]) + "\n")
        if not names or "\n" in text or "\r" in text or "\0" in text:
            return None
        pseudo = names[1].count("\n")
        if (
            not (named.get(":method") and named.get(":scheme") and named.get(":path"))
            or pseudo != 3 + (":authority" in named)
            or named.get("te", "trailers") != "trailers"
            or not _OF_HTTP1.isdisjoint(named)
        ):
            return None
        if len(text) + _FIELD_BYTES * len(fields) > MAX_HEADER_BYTES:
            return Heading(refusing(LimitError(f"The call's metadata take over {MAX_HEADER_BYTES} bytes.")))
        if named[":method"] != "POST" or not _GRPC.match(named.get("content-type", "")):
            opening = _NOT_GRPC if named[":method"] == "POST" else _NOT_POST
            return Heading(refusing(Error("This port takes only gRPC calls.")), opening)
        seconds = None
        if "grpc-timeout" in named:
            if not (timeout := _TIMEOUT.fullmatch(named["grpc-timeout"])):
                return Heading(refusing(Error("The call's grpc-timeout is malformed.")))
            seconds = int(timeout[1]) * _UNIT_SECONDS[timeout[2]]
        metadata = tuple(fields[pseudo:])
        weight = len(text) * (1 if text.isascii() else 4) + _KEPT_FIELD_BYTES * len(fields)
        handler, encoding = self._find(_Details(named[":path"], metadata)), named.get("grpc-encoding", "")
        return Heading(
            handler, _OK, self._limit, metadata, seconds, encoding, weight if weight > _USUAL_BYTES else 0
        )

    def _find(self, details: _Details) -> Any:
        try:
            for router in self._routers:
                if handler := router.service(details):
                    return handler
        except Exception as error:
            logger.exception("A call could not be routed")
            return refusing(Error(type(error).__name__))
        return refusing(UnimplementedError("Method not found!"))
