"""A gateway's listening sockets. One that leaves passes them to its successor, so they never close."""

import contextlib
import hashlib
import os
import socket
import struct
from collections.abc import Callable

from dinfer.runtime.wire.address import bind, join_address

_MOST_SOCKETS = 3  # gRPC, HTTP and metrics
_ANSWER_SECONDS = 2.0
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group


class ListeningSockets:
    def __init__(self, host: str, token: str) -> None:
        """Only a gateway with the same `token` can be the successor."""
        self._host, self._token = host, token
        self._by_port: dict[int, socket.socket] = {}

    def __contains__(self, port: int) -> bool:
        return port in self._by_port

    def listen(self, port: int, serve: Callable[[int], None]) -> str:
        """`serve` is given the socket's descriptor."""
        listener = self._by_port.get(port) or bind(self._host, port)
        port = listener.getsockname()[1]
        self._by_port[port] = listener
        serve(listener.fileno())
        return join_address(self._host, port)

    def take_over(self, grpc_port: int) -> None:
        """From the gateway that has this port, if there is one and it is leaving."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(_ANSWER_SECONDS)
            peer.connect(self._meeting_point(grpc_port))
            if _is_of_this_user(peer):
                for descriptor in socket.recv_fds(peer, 1, _MOST_SOCKETS)[1]:
                    listener = socket.socket(fileno=descriptor)
                    self._by_port[listener.getsockname()[1]] = listener

    def hand_over(self, grpc_port: int, seconds: float, on_offer: Callable[[], None]) -> None:
        """Waits this long for a successor, which may be started once `on_offer` is called."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as offer:
            offer.bind(self._meeting_point(grpc_port))
            offer.listen()
            offer.settimeout(seconds)
            on_offer()
            with offer.accept()[0] as peer:
                if _is_of_this_user(peer):
                    socket.send_fds(peer, [b"\0"], [each.fileno() for each in self._by_port.values()])

    def close(self) -> None:
        """A port stays open for as long as the core or a successor has its own descriptor."""
        while self._by_port:
            self._by_port.popitem()[1].close()

    def _meeting_point(self, grpc_port: int) -> str:
        """An abstract address: like a port, it belongs to the network namespace and ends with its process."""
        key = f"{self._token} {self._host} {grpc_port}"
        return f"\0dinfer-gateway-{hashlib.sha256(key.encode()).hexdigest()}"


def _is_of_this_user(peer: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return bool(user == os.geteuid())
