"""HOST:PORT addresses."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterator

from dinfer.errors import UnavailableError, UsageError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise UsageError(f"{address!r} is not an address; expected HOST:PORT, such as 127.0.0.1:8001.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


class UsualPort(int):
    """One that nobody asked for. If it is taken, any free one will do."""


def check_port_is_free(host: str, port: int) -> None:
    with _listening(host, port) as (ip, _):
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        socket.create_server((ip, int(port)), family=family, dualstack_ipv6=ip == "::").close()


def listen(host: str, port: int, serve: Callable[[tuple[str, int]], int]) -> str:
    """`serve` binds an IP address and a port, and gives the port that it got."""
    with _listening(host, port) as address:
        return join_address(host, serve(address))


@contextlib.contextmanager
def _listening(host: str, port: int) -> Iterator[tuple[str, int]]:
    if not 0 <= port <= 65535:
        raise UsageError(f"A port is a number from 0 to 65535, not {port}.")
    try:
        yield str(socket.getaddrinfo(host, int(port), type=socket.SOCK_STREAM)[0][4][0]), int(port)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (")[0].lower()
        raise UnavailableError(
            f"Cannot listen on {join_address(host, port)}: {reason}. "
            f"Choose another port, or 0 for any free one."
        ) from None
