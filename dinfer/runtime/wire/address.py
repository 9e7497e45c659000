"""HOST:PORT addresses."""

import ipaddress
import socket
from collections.abc import Callable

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
    bind(host, port).close()


def listen(host: str, port: int, serve: Callable[[int], None]) -> str:
    """`serve` is given the socket's descriptor."""
    with bind(host, port) as listener:
        serve(listener.fileno())
        return join_address(host, listener.getsockname()[1])


def bind(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"A port is a number from 0 to 65535, not {port}.")
    try:
        family, *_, address = socket.getaddrinfo(host, int(port), type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        reason = str(error.strerror or error).partition(" (")[0].lower()
        raise UnavailableError(
            f"Cannot listen on {join_address(host, port)}: {reason}. "
            f"Choose another port, or 0 for any free one."
        ) from None
