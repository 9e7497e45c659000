"""TLS, for the public ports and between workers."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dinfer.errors import UsageError

if TYPE_CHECKING:
    import grpc

WORKER_NAME = "dinfer-worker"
"""What a worker's certificate must name. Ray chooses its address, so no certificate could name that."""

File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The PEM files of one end of a connection."""

    cert: File = None
    """Its own certificate chain. A client needs one only for mutual TLS."""
    key: File = None
    ca: File = None
    """Whom it trusts. With this a server demands a certificate. Without, a client trusts the system's."""

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise UsageError("A TLS certificate and its key go together; give both.")
        for name in ("cert", "key", "ca"):  # each process reads the files itself, from wherever it runs
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(path).absolute())


def worker_tls(folder: File = None) -> Tls | None:
    """From the files in `folder`, or in the environment's, named as in a Kubernetes TLS Secret."""
    if not (folder := folder or os.environ.get("DINFER_WORKER_TLS")):
        return None
    tls = Tls(cert=Path(folder, "tls.crt"), key=Path(folder, "tls.key"), ca=Path(folder, "ca.crt"))
    server_context(tls)
    return tls


def server_context(tls: Tls) -> ssl.SSLContext:
    if tls.cert is None:
        raise UsageError("A server needs a certificate and its key for TLS.")
    context = _context(tls, ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_NONE if tls.ca is None else ssl.CERT_REQUIRED
    return context


def channel_credentials(tls: Tls) -> "grpc.ChannelCredentials":
    import grpc

    _context(tls, ssl.PROTOCOL_TLS_CLIENT)
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def _context(tls: Tls, protocol: int) -> ssl.SSLContext:
    """It also checks the files for gRPC, which would say only that it cannot connect."""

    def no_password() -> NoReturn:
        raise UsageError(f"The key {tls.key} is encrypted; decrypt it with `openssl pkey`.")

    for path in (tls.cert, tls.key, tls.ca):
        _read(path)
    context = ssl.SSLContext(protocol)
    try:
        if tls.cert is not None:
            context.load_cert_chain(tls.cert, tls.key, no_password)
    except ssl.SSLError:
        raise UsageError(
            f"{tls.cert} and {tls.key} are not a certificate and its key, in PEM form."
        ) from None
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
    except ssl.SSLError:
        raise UsageError(f"{tls.ca} holds no certificate in PEM form.") from None
    return context


def _read(path: File) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
