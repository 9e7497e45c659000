"""A deployment's gateways, as one. On a cluster each has its own node, and one that is lost is replaced."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from dinfer.errors import Error, UnavailableError, brief
from dinfer.formatting import counted
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.runtime.wire.address import is_wildcard, split_address
from dinfer.serving.coordinator.estate import Estate, deed
from dinfer.serving.coordinator.gateway_client import GatewayClient
from dinfer.serving.coordinator.placement.resources import (
    Resources,
    barred_in_words,
    in_words,
    with_resources,
)
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray import namespace as site
from dinfer.serving.coordinator.ray.node_probe import GATEWAY
from dinfer.serving.gateway.catalogue import Catalogue, Offer
from dinfer.serving.gateway.changes import changes
from dinfer.serving.gateway.outbox import Command
from dinfer.serving.gateway.settings import Addresses, GatewaySettings
from dinfer.serving.gateway.table import Routes, RoutingTable, Traffic

logger = logging.getLogger(__name__)

_CHECK_SECONDS, _RETRY_SECONDS = 0.5, 2.0

Errand = tuple[Command, Callable[[Error | None], None]]
"""A client's command, and the way to answer it."""


class Front:
    def __init__(
        self,
        place: site.Site,
        settings: GatewaySettings,
        token: str,
        count: int,
        needs: Resources,
        left: Estate,
    ) -> None:
        """`token` is the workers'."""
        self.errands: SimpleQueue[Errand | None] = SimpleQueue()
        self._site, self._settings, self._token, self._count, self._needs = (
            place,
            settings,
            token,
            count,
            needs,
        )
        self._table, self._catalogue = left.table, left.catalogue
        # What every gateway is known to have. After a failure that is nothing, so all is sent again.
        self._shared_plans: Mapping[str, Routes] = {}
        self._shared_offers: Mapping[str, Offer] = {}
        self._lock = threading.Lock()  # so that a new gateway misses no change
        self._closed = threading.Event()
        self._all = [
            self._client(each.actor, each.node, partial(Addresses, *each.addresses)) for each in left.gateways
        ]

    def start(self) -> None:
        """With no name, the gateway starts while the first model is planned."""
        for node in self._vacant_nodes(at_start=True):
            self._all.append(self._launch(node))
        for gateway in self._all:
            gateway.relay(self._take_command)
        if self._site.name is not None:
            for gateway in self._all:
                self._catch_up(gateway)
            threading.Thread(target=self._keep, name="dinfer-gateways", daemon=True).start()

    def stop_surplus(self) -> None:
        """Of those that were adopted. The one on this node stays."""
        own = actors.own_node()
        with self._lock:
            ranked = sorted(self._all, key=lambda gateway: gateway.node != own)
            self._all, surplus = ranked[: self._count], ranked[self._count :]
        actors.stop([gateway.actor for gateway in surplus], DRAIN_SECONDS + 2)

    @property
    def addresses(self) -> list[Addresses]:
        return [gateway.addresses for gateway in self._all]

    def publish(self, table: RoutingTable) -> None:
        with self._lock:
            self._table, shared, self._shared_plans = table, self._shared_plans, {}
            self._each("publish", replace(table, plans={}), changes(shared, table.plans))
            self._shared_plans = table.plans

    def offer(self, catalogue: Catalogue) -> None:
        offers = {offer.plan_id: offer for offer in catalogue.offers}
        with self._lock:
            self._catalogue, shared, self._shared_offers = catalogue, self._shared_offers, {}
            self._each("offer", replace(catalogue, offers=()), changes(shared, offers))
            self._shared_offers = offers

    def warm(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> None:
        self._any("warm", plan_id, shapes)

    def batching_problem(self, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> str:
        return str(self._any("batching_problem", plan_id, shapes))

    def drained(self, plan_ids: Sequence[str]) -> list[str]:
        return list(set(plan_ids).intersection(*self._each("drained", plan_ids)))

    def traffic(self) -> dict[str, Traffic]:
        total: dict[str, Traffic] = {}
        for found in self._each("traffic"):
            for plan_id, each in found.items():
                so_far = total.get(plan_id, Traffic(0, ()))
                total[plan_id] = Traffic(so_far.requests + each.requests, {*so_far.workers, *each.workers})
        return total

    def is_alive(self) -> bool:
        """Whether there is a gateway, or may be one again."""
        return actors.is_running() and (self._site.name is not None or bool(self._live))

    def close(self, leave_running: bool = False) -> None:
        self._closed.set()
        with self._lock:  # so that one that is starting is either among these, or given up
            gateways = self._all
        if not leave_running:
            actors.stop([gateway.actor for gateway in self._live], DRAIN_SECONDS + 2)
        for gateway in gateways:
            if not leave_running:
                actors.kill(gateway.actor)
            gateway.lost.set()

    @property
    def _live(self) -> list[GatewayClient]:
        return [gateway for gateway in self._all if not gateway.lost.is_set()]

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        """One that will be replaced is left out. One that fails does not keep the call from the others."""
        replies, failures = [], []
        for gateway in self._all if self._site.name is None else self._live:
            try:
                replies.append(gateway.call(method, *arguments))
            except Error as error:
                if self._site.name is None or not gateway.lost.is_set():
                    failures.append(error)
        if failures:
            raise failures[0]
        return replies

    def _any(self, method: str, *arguments: Any) -> Any:
        for gateway in self._live:
            return gateway.call(method, *arguments)
        raise UnavailableError("No gateway is running.")

    def _take_command(self, gateway: GatewayClient, command: Command) -> None:
        self.errands.put((command, partial(gateway.call, "answer", command.number)))

    def _vacant_nodes(self, at_start: bool) -> list[str]:
        """For the gateways that are wanting: this node first, unless another has the resources."""
        wanting, own = self._count - len(self._all), actors.own_node()
        if wanting <= 0:
            return []
        anywhere = self._count > 1 or self._needs
        cluster = self._site.survey.cluster([GATEWAY], patient=at_start, only="" if anywhere else own)
        barred, taken = cluster.barred.get(GATEWAY.name, {}), {gateway.node for gateway in self._all}
        suited = with_resources(cluster, self._needs)
        vacant = sorted((key for key in suited if key not in barred and key not in taken), key=own.__ne__)
        unfit = barred_in_words(cluster, GATEWAY.name, suited)
        if at_start and len(vacant) < wanting:
            having = f" with {in_words(self._needs)}" if self._needs else ""
            problem = (
                f"There is a need for {counted(self._count, 'gateway')}, each on its own node{having}, "
                f"but this Ray has {len(vacant) + len(taken)} that will do."
            )
            if not (taken or (cluster.may_grow and vacant)):  # what is adopted needs its repairs
                raise UnavailableError(" ".join([problem, *unfit]))
            logger.warning("%s The rest will start when it has more.", problem)
        for sentence in unfit if at_start else ():
            logger.warning("%s", sentence)
        return vacant[:wanting]

    def _launch(self, node: str, settings: GatewaySettings | None = None) -> GatewayClient:
        actor = self._site.launch(actors.GATEWAY, GATEWAY, self._needs, node)
        kept = deed(self._settings, self._token, node) if self._site.name else None
        starting = actors.submit(actor, "start", settings or self._settings, self._token, kept)
        return self._client(
            actor,
            node,
            partial(
                actors.result,
                starting,
                "a gateway",
                cancelled=self._closed,
                also=self._site.survey.watch(node),
            ),
        )

    def _client(self, actor: Any, node: str, started: Callable[[], Addresses]) -> GatewayClient:
        def reachable() -> Addresses:
            """One of several, or on another node, is known by that node's address."""
            found = started()
            if not is_wildcard(self._settings.host) or (self._count == 1 and node == actors.own_node()):
                return found
            return found.on_host(host)

        host = split_address(actors.cluster().nodes[node].address)[0]
        return GatewayClient(actor, node, self._site.survey, reachable)

    def _catch_up(self, gateway: GatewayClient) -> None:
        """It keeps routes to workers that are away, which must not keep it from serving the rest."""
        gateway.addresses  # noqa: B018 (a failure to start is not to be passed over)
        try:
            gateway.call("publish", self._table or RoutingTable())
        except Error:
            self._shared_plans = {}
            if gateway.lost.is_set():
                raise
        if self._catalogue is not None:
            gateway.call("offer", self._catalogue)

    def _keep(self) -> None:
        reported, ports = "", {}
        while not self._closed.wait(_RETRY_SECONDS if reported else _CHECK_SECONDS):
            try:
                for lost in [gateway for gateway in self._all if gateway.lost.is_set()]:
                    if not self._closed.is_set():
                        logger.warning("Lost the gateway at %s.", lost.addresses.grpc)
                        with self._lock:
                            self._all = [gateway for gateway in self._all if gateway is not lost]
                        ports[lost.node] = lost.addresses
                        self._site.survey.suspect(lost.node)
                        actors.kill(lost.actor)
                for node in self._vacant_nodes(at_start=False):
                    self._replace(node, ports.get(node))
                reported = ""
            except Exception as error:
                if not self._closed.is_set() and brief(error) != reported:
                    logger.warning("Cannot start a gateway yet: %s", reported := brief(error))

    def _replace(self, node: str, earlier: Addresses | None) -> None:
        """On the node of an earlier one it takes the same ports, which clients know."""
        gateway = self._launch(node, self._settings.on_ports_of(earlier) if earlier else None)
        try:
            address = gateway.addresses.grpc
            with self._lock:
                if self._closed.is_set():
                    raise UnavailableError("The server is stopping.")
                self._catch_up(gateway)
                self._all = [*self._all, gateway]
        except Error:
            actors.kill(gateway.actor)
            raise
        gateway.relay(self._take_command)
        logger.warning("The gateway at %s has taken over.", address)
