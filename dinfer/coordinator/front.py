"""The coordinator's calls to its gateway, which is a Ray actor."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from dinfer.coordinator import actors
from dinfer.errors import Error
from dinfer.gateway.catalogue import Catalogue
from dinfer.gateway.outbox import Command
from dinfer.gateway.settings import Addresses, GatewaySettings
from dinfer.gateway.table import RoutingTable, Traffic
from dinfer.runtime.settings import DRAIN_SECONDS

_POLL_SECONDS = 1.0


class Front:
    def __init__(self, settings: GatewaySettings) -> None:
        """The gateway starts while the first model is planned."""
        self._gateway = actors.launch(actors.GATEWAY, on_this_node=True)
        self._starting = self._gateway.start.remote(settings)

    @cached_property
    def addresses(self) -> Addresses:
        found: Addresses = actors.result(self._starting, "the gateway")
        return found

    def publish(self, table: RoutingTable) -> None:
        self._call("publish", table)

    def offer(self, catalogue: Catalogue) -> None:
        self._call("offer", catalogue)

    def warm(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> None:
        self._call("warm", plan_id, shapes)

    def batching_problem(self, plan_id: str, shapes: Mapping[str, Sequence[int]], most: int) -> str:
        return str(self._call("batching_problem", plan_id, shapes, most))

    def drained(self, plan_ids: Sequence[str]) -> list[str]:
        return list(self._call("drained", plan_ids))

    def traffic(self) -> dict[str, Traffic]:
        return dict(self._call("traffic"))

    def take_outbox(self) -> list[Command | logging.LogRecord]:
        return list(self._call("take_outbox", _POLL_SECONDS))

    def answer(self, command: Command, error: Error | None) -> None:
        self._call("answer", command.number, error)

    def is_alive(self) -> bool:
        return actors.is_alive(self._gateway)

    def close(self) -> None:
        actors.stop([self._gateway], DRAIN_SECONDS + 2)

    def _call(self, method: str, *arguments: Any) -> Any:
        return actors.call(self._gateway, method, arguments, f"The gateway at {self.addresses.grpc}")
