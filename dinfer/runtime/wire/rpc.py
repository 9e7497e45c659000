"""gRPC servers and stubs made from service descriptors, with dinfer's errors as statuses."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor

from dinfer.errors import (
    DeadlineError,
    Error,
    LimitError,
    TokenError,
    TransientError,
    UnavailableError,
    UnimplementedError,
    brief,
    from_code,
)
from dinfer.runtime.wire.pool import POOL
from dinfer.runtime.wire.tls import WORKER_NAME, Tls, channel_credentials

WORKLOAD_SERVICE = "dinfer.v1.WorkloadService"
CONTROL_SERVICE = "dinfer.v1.ControlService"
INFERENCE_SERVICE = "inference.GRPCInferenceService"

CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 2**31 - 2**20  # protobuf stops at 2 GiB

CLIENT_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),  # the default grows to two minutes
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits an old one's back-off
    # With no policy, gRPC repeats only calls that the server never saw, as when that retires a connection.
    ("grpc.per_rpc_retry_buffer_size", 2**31 - 1),
    ("grpc.service_config_disable_resolution", 1),  # DNS must not bring in a policy
    # Each of these features costs every call some time.
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),  # a fixed, wide window in its place
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
)
# gRPC's own threads answer pings, so a peer that is frozen or cut off is told from one that is only busy.
_KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2500),
    ("grpc.http2.ping_timeout_ms", 2500),
    ("grpc.http2.max_pings_without_data", 0),
)
WORKER_CLIENT_OPTIONS = (
    *CLIENT_OPTIONS,
    *_KEEPALIVE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)

_TRANSIENT = ("dinfer-error-kind", "transient")

Metadata = tuple[tuple[str, str], ...]


def bearer(token: str | None) -> Metadata:
    return (("authorization", f"Bearer {token}"),) if token else ()


class Stub:
    """A service's methods as attributes. They take messages or bytes, and give bytes if `raw` names them."""

    def __init__(
        self, channel: grpc.Channel | grpc.aio.Channel, service: str, raw: Sequence[str] = ()
    ) -> None:
        for method in POOL.FindServiceByName(service).methods:
            parse = message_factory.GetMessageClass(method.output_type).FromString
            call = getattr(channel, arity(method))(
                f"/{service}/{method.name}",
                request_serializer=serialize,
                response_deserializer=None if method.name in raw else parse,
            )
            setattr(self, method.name, call)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # only here to tell type checkers that the attributes are dynamic


def to_error(failure: grpc.RpcError, address: str) -> Error:
    code, details = failure.code(), failure.details() or ""
    if _TRANSIENT in [tuple(entry) for entry in failure.trailing_metadata() or ()]:  # type: ignore[arg-type]
        return TransientError(details)
    if code == grpc.StatusCode.UNAVAILABLE and re.search(
        "failed to connect|resolv|socket closed", details, re.I
    ):
        cause = brief(re.split(r": (?=[A-Z])|OPENSSL_internal:", details.removesuffix(": OK"))[-1], 160)
        cause = "it answers without TLS" if cause == "WRONG_VERSION_NUMBER" else cause.rstrip(".")
        if re.search("ssl|tls|handshake|certificate|hostname verif", details, re.I):
            return UnavailableError(
                f"TLS with {address} failed ({cause}); do both ends use it, and trust each other?"
            )
        # TLS 1.3 refuses a client's certificate after the handshake, which gRPC reports as corruption.
        hung_up = re.search("closed|end of|reset|broken pipe|TSI_DATA_CORRUPTED", cause, re.I)
        hint = ", and does it want TLS or a certificate" if hung_up else ""
        return UnavailableError(f"Cannot reach {address} ({cause}); is it running there{hint}?")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return TokenError(
            f"{address} refused the token; set DINFER_TOKEN (for a worker, DINFER_CONTROL_TOKEN) "
            "to the one that it was given."
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineError(f"{address} did not answer within the timeout.")
    if code == grpc.StatusCode.UNIMPLEMENTED and details.startswith("Method not found"):
        return UnimplementedError(
            f"{address} lacks this call; is it a worker's port and not a server's, or the reverse?"
        )
    if code == grpc.StatusCode.UNIMPLEMENTED and not details:
        return UnimplementedError(
            f"{address} lacks this call; is it Triton or another server, and not dinfer?"
        )
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return LimitError(f"The request is over the size limit of {address}, which --max-request-size sets.")
    return from_code(code.name, details or f"The call to {address} ended with {code.name}.")


@contextlib.contextmanager
def calling(address: str) -> Iterator[None]:
    """Turns a failed call into a dinfer error."""
    try:
        yield
    except grpc.RpcError as failure:
        raise to_error(failure, address) from None


def worker_channel(address: str, tls: Tls | None, api: Any = grpc) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls is None:
        return api.insecure_channel(address, WORKER_CLIENT_OPTIONS)
    options = (*WORKER_CLIENT_OPTIONS, ("grpc.ssl_target_name_override", WORKER_NAME))
    return api.secure_channel(address, channel_credentials(tls), options)


def arity(method: MethodDescriptor) -> str:
    return "_".join(
        "stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming)
    )


def serialize(message: Any) -> bytes:
    return message if isinstance(message, bytes) else b"" if message is None else message.SerializeToString()
