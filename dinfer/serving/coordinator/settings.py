"""What a coordinator is started with, once it has been checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.tls import File
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.gateway.catalogue import Policy
from dinfer.serving.gateway.settings import GatewaySettings


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    name: str | None
    signature: str | None
    plan: File
    load: LoadSettings
    policy: Policy
    watch: bool
    gateway: GatewaySettings
    gateways: int
    gateway_needs: Resources
    workers: WorkerSettings
    remote: str | Sequence[str]
    remote_token: str | None = field(repr=False)
    ray: str | None
    deployment: str | None
