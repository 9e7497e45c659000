"""What a coordinator is started with, once it has been checked."""

from dataclasses import dataclass, field

from dinfer.options.model import SelectionOptions
from dinfer.options.server import CoordinatorOptions
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.placement.resources import Resources
from dinfer.serving.gateway.catalogue import Policy
from dinfer.serving.gateway.settings import GatewaySettings


@dataclass(frozen=True, kw_only=True)
class ServerSettings(CoordinatorOptions, SelectionOptions):
    load: LoadSettings
    policy: Policy
    gateway: GatewaySettings
    gateway_needs: Resources
    workers: WorkerSettings
    remote_token: str | None = field(repr=False)
