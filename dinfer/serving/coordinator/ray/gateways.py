"""Gateways as Ray actors. On a cluster each has its own node."""

import logging
import threading
import time
from collections.abc import Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

from dinfer import timers
from dinfer.errors import Error, UnavailableError
from dinfer.formatting import counted
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.runtime.wire.address import is_wildcard, split_address
from dinfer.serving.coordinator.control.observed import Verdict
from dinfer.serving.coordinator.placement.resources import (
    CPU,
    GPU,
    MEMORY,
    Resources,
    barred_in_words,
    in_words,
    with_resources,
)
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.namespace import Namespace
from dinfer.serving.coordinator.ray.node_probe import GATEWAY, NodeProbe
from dinfer.serving.coordinator.ray.records import Record
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.changes import Announcement, Changes
from dinfer.serving.gateway.outbox import Command, Commands
from dinfer.serving.gateway.settings import Addresses, GatewaySettings
from dinfer.serving.gateway.table import Report, RoutingTable

logger = logging.getLogger(__name__)

_LOG_SECONDS = 0.05  # lines gather meanwhile, as each call costs the gateway a millisecond
_SMALL_AMOUNT = 0.001  # not 0, so that an autoscaler sees the node in use


class RayGateways:
    def __init__(
        self, namespace: Namespace, settings: GatewaySettings, token: str, count: int, needs: Resources
    ) -> None:
        """`token` is the workers'."""
        self.commands: Commands = SimpleQueue()
        self._namespace, self._settings, self._token = namespace, settings, token
        self._count, self._needs = count, needs

    def nodes(self) -> list[str]:
        return self._suited(patient=False)[0]

    def check_room(self, taken: set[str]) -> None:
        """At the start. `taken` are the nodes of adopted ones, which need their repairs in any case."""
        if len(taken) >= self._count:
            return
        nodes, unfit, may_grow = self._suited(patient=True)
        if len(usable := {*nodes, *taken}) < self._count:
            having = f" with {in_words(self._needs)}" if self._needs else ""
            problem = (
                f"There is a need for {counted(self._count, 'gateway')}, each on its own node{having}, "
                f"but this Ray has {len(usable)} that will do."
            )
            if not (taken or (may_grow and usable)):
                raise UnavailableError(" ".join([problem, *unfit]))
            logger.warning("%s The rest will start when it has more.", problem)
        for sentence in unfit:
            logger.warning("%s", sentence)

    def launch(self, node: str, ports: Addresses | None) -> "GatewayClient":
        """On the node of an earlier one it takes the same ports, which clients know."""
        actor = self._namespace.launch(actors.GATEWAY, GATEWAY, _reservation(self._needs), node)
        client = self.client(actor, node)
        record = Record(self._settings, self._token, node).packed() if self._namespace.name else None
        client.start(self._settings.on_ports_of(ports) if ports else self._settings, self._token, record)
        return client

    def client(self, actor: Any, node: str) -> "GatewayClient":
        """One of several, or on another node, is known by that node's address."""
        is_known = not is_wildcard(self._settings.host) or (self._count == 1 and node == actors.own_node())
        return GatewayClient(actor, node, not is_known, self._namespace.nodes, self.commands)

    def _suited(self, patient: bool) -> tuple[list[str], list[str], bool]:
        """The nodes, with this one first; why others will not do; and whether more may come."""
        own, anywhere = actors.own_node(), self._count > 1 or self._needs
        cluster = self._namespace.nodes.cluster([GATEWAY], patient, only="" if anywhere else own)
        suited, barred = with_resources(cluster, self._needs), cluster.barred.get(GATEWAY.name, {})
        nodes = sorted((key for key in suited if key not in barred), key=own.__ne__)
        return nodes, barred_in_words(cluster, GATEWAY.name, suited), cluster.may_grow


class GatewayClient:
    def __init__(
        self, actor: Any, node: str, goes_by_node: bool, nodes: NodeProbe, commands: Commands
    ) -> None:
        self._actor, self._node, self._nodes, self._commands = actor, node, nodes, commands
        self._raylet = actors.cluster().nodes[node].address
        self._host = split_address(self._raylet)[0] if goes_by_node else None
        self._killed = threading.Event()
        self._polling: Any = None
        # What it is known to have. After a failure that is nothing, so all is sent again.
        self._sent: Announcement = RoutingTable(), None
        self._was_quiet = True

    def start(self, *arguments: object) -> None:
        self._starting = actors.submit(self._actor, "start", *arguments)

    def wait_for(self, cancelled: threading.Event) -> Addresses:
        check = self._nodes.watch(self._node)
        return self.as_known(actors.result(self._starting, "a gateway", cancelled=cancelled, also=check))

    def as_known(self, addresses: Addresses) -> Addresses:
        return addresses.on_host(self._host) if self._host else addresses

    def update(
        self, table: RoutingTable, catalogue: Catalogue | None, cancelled: threading.Event
    ) -> Mapping[str, Error]:
        old, self._sent = self._sent, (RoutingTable(), None)
        changes = Changes.between(old, (table, catalogue))
        unreachable: Mapping[str, Error] = self.call("update", changes, cancelled=cancelled)
        if not cancelled.is_set():
            self._sent = table, catalogue
        return unreachable

    def poll(self, seconds: float, cancelled: threading.Event) -> Report:
        """Passes on its log and its clients' commands. A poll that was given up is taken up by the next."""
        self._polling = self._polling or actors.submit(self._actor, "poll", seconds)
        try:
            items, report = actors.answer(
                self._polling, "The gateway", partial(self._check, cancelled), self._was_quiet
            )
        except Error:
            self._polling = self._polling if cancelled.is_set() else None
            raise
        self._polling, self._was_quiet = None, not items
        for item in items:
            if isinstance(item, Command):
                self._commands.put((item, partial(self.call, "answer", item.number)))
            else:
                log_again(item)
        if any(isinstance(item, logging.LogRecord) for item in items):
            time.sleep(_LOG_SECONDS)
        assert isinstance(report, Report)
        return report

    def probe(self) -> Verdict:
        if (verdict := self._nodes.reach(self._raylet, self._node)) is not Verdict.ALIVE:
            return verdict
        try:
            actors.result(actors.submit(self._actor, "report"), "a gateway", timers.GATEWAY_PROBE.seconds)
        except Error:
            return Verdict.SILENT
        return Verdict.ALIVE

    def drain(self) -> None:
        actors.result(actors.submit(self._actor, "stop"), "a gateway", DRAIN_SECONDS + 2)

    def kill(self) -> None:
        self._killed.set()
        actors.kill(self._actor)

    def call(self, method: str, *arguments: Any, cancelled: threading.Event | None = None) -> Any:
        call = actors.submit(self._actor, method, *arguments)
        return actors.answer(call, "The gateway", partial(self._check, cancelled))

    def _check(self, cancelled: threading.Event | None) -> None:
        if self._killed.is_set() or (cancelled is not None and cancelled.is_set()):
            raise actors.ActorLost("The gateway does not answer.")


def _reservation(needs: Resources) -> Resources:
    """A custom resource only chooses the node. Holding all of it would leave none for a successor."""
    return {
        name: amount if name in (CPU, GPU, MEMORY) else min(amount, _SMALL_AMOUNT)
        for name, amount in needs.items()
    }


def log_again(record: logging.LogRecord) -> None:
    """For one from another process."""
    if (destination := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        destination.handle(record)
