"""What an earlier coordinator has left running."""

from dataclasses import dataclass, field
from typing import Any

from dinfer.serving.coordinator.launchers import GatewayHandle
from dinfer.serving.coordinator.placement.resources import WorkerSpec
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import RoutingTable


@dataclass
class Snapshot:
    workers: list[tuple[Any, WorkerSpec, str, str]] = field(default_factory=list)
    """Each with its launcher's handle, its address and its node."""
    gateways: list[tuple[GatewayHandle, Addresses, str]] = field(default_factory=list)
    table: RoutingTable = field(default_factory=RoutingTable)
    """The newest that a gateway has."""
    catalogue: Catalogue | None = None

    def __bool__(self) -> bool:
        return bool(self.workers or self.gateways)
