"""How a gateway is to behave."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dinfer.errors import UsageError
from dinfer.options.server import GatewayOptions
from dinfer.runtime.wire.address import (
    UsualPort,
    check_port_is_free,
    is_loopback,
    join_address,
    split_address,
)
from dinfer.runtime.wire.rpc import MAX_MESSAGE_BYTES
from dinfer.runtime.wire.tls import Tls, server_context
from dinfer.serving.gateway.access import Access
from dinfer.serving.gateway.monitoring.tracing import Sampling, sampling_of, trace_variables

ENVELOPE_BYTES = 1 << 19
"""Room in a request for what is not tensor data: names, shapes and parameters."""


class Addresses(NamedTuple):
    grpc: str
    http: str | None
    metrics: str | None

    def on_host(self, host: str) -> "Addresses":
        others = (each and join_address(host, split_address(each)[1]) for each in self[1:])
        return Addresses(join_address(host, split_address(self.grpc)[1]), *others)


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(GatewayOptions):
    allow_fault_injection: bool
    access: Access
    worker_tls: Tls | None
    shares_cores: bool = False
    """Whether the workers fill the cores of its machine."""
    trace_variables: Mapping[str, str] = field(default_factory=trace_variables, repr=False)
    """Those of the process that makes the settings. They may hold a collector's key."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_request_bytes > MAX_MESSAGE_BYTES:
            raise UsageError(
                f"The limit on a request can be at most {MAX_MESSAGE_BYTES} bytes, as protobuf allows."
            )
        ports = [port for port in (self.grpc_port, self.http_port, self.metrics_port) if port]
        if len(set(ports)) < len(ports):
            raise UsageError(f"gRPC, HTTP and metrics each need a port of their own, not {ports}.")

    @property
    def sampling(self) -> Sampling | None:
        return sampling_of(self.trace_variables) if self.trace_variables else None

    def check_can_listen(self, insecure: bool) -> None:
        if self.access.token is None and not insecure and not is_loopback(self.host):
            raise UsageError(
                f"Anyone who can reach {self.host} could send requests. "
                f"Set DINFER_TOKEN or give --token-file; or allow it with --insecure."
            )
        if self.tls is not None:
            server_context(self.tls)

    def check_ports_are_free(self) -> None:
        for port in (self.grpc_port, self.http_port, self.metrics_port):
            check_port_is_free(self.host, 0 if isinstance(port, UsualPort) else port or 0)

    def on_ports_of(self, earlier: Addresses) -> "GatewaySettings":
        http, metrics = (UsualPort(split_address(each)[1]) if each else None for each in earlier[1:])
        return replace(self, grpc_port=split_address(earlier.grpc)[1], http_port=http, metrics_port=metrics)
