"""A short cut for frames between processes that share memory: a datagram socket in the receiver's folder.

A gRPC message passes through several threads at each end, which costs far more than the message. Only the
folder's owner can reach the socket, and it never loses a datagram: one that does not fit goes by gRPC.
"""

import contextlib
import socket
from pathlib import Path

from dinfer.transport.shared_memory import folder_of

MAX_DATAGRAM_BYTES = 128 << 10


def _path(owner: str) -> Path:
    folder = folder_of(owner)
    if folder is None:
        raise FileNotFoundError
    return folder / "mailbox"


def _new_socket() -> socket.socket:
    created = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    created.setblocking(False)
    return created


class Mailbox:
    def __init__(self, owner: str) -> None:
        self.socket = _new_socket()
        self._buffer = memoryview(bytearray(MAX_DATAGRAM_BYTES))
        with contextlib.suppress(OSError):  # with no shared memory, nothing ever arrives
            self.socket.bind(str(_path(owner)))

    def take(self) -> bytes:
        """The next datagram, or nothing."""
        try:
            return bytes(self._buffer[: self.socket.recv_into(self._buffer)])
        except OSError:  # it is empty, or closed
            return b""


class MailSlot:
    """The way into one peer's mailbox."""

    def __init__(self, owner: str) -> None:
        self._socket = _new_socket()
        with contextlib.suppress(OSError):
            self._socket.connect(str(_path(owner)))

    def post(self, data: bytes) -> bool:
        """False if the mailbox is full or absent, or `data` is too large for it."""
        try:
            return len(data) <= MAX_DATAGRAM_BYTES and self._socket.send(data) > 0
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()
