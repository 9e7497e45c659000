"""How a gateway is to behave."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GatewaySettings:
    host: str
    grpc_port: int
    metrics_port: int | None
    max_request_bytes: int
    max_queue: int
    max_queue_bytes: int
    allow_fault_injection: bool
