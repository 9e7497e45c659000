"""What an earlier coordinator has left running, as its actors tell it."""

import contextlib
import logging
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from dinfer.errors import Error, UnavailableError
from dinfer.formatting import counted
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.tls import Tls
from dinfer.serving.coordinator.placement.resources import Order
from dinfer.serving.coordinator.ray.shipping import own_digest
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses, GatewaySettings
from dinfer.serving.gateway.table import RoutingTable

if TYPE_CHECKING:
    from dinfer.serving.coordinator.ray.namespace import Site

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 10.0


class LeftWorker(NamedTuple):
    actor: Any
    order: Order
    address: str
    node: str


class LeftGateway(NamedTuple):
    actor: Any
    addresses: Addresses
    node: str


@dataclass(frozen=True)
class Estate:
    workers: Sequence[LeftWorker] = ()
    gateways: Sequence[LeftGateway] = ()
    table: RoutingTable | None = None
    """The newest that a gateway has."""
    catalogue: Catalogue | None = None
    token: str | None = None
    """The workers'."""

    def __bool__(self) -> bool:
        return bool(self.workers or self.gateways)


class Holdings(NamedTuple):
    """What a deployment has loaded, and the way into its workers."""

    table: RoutingTable
    token: str
    tls: Tls | None


def deed(*terms: object) -> tuple[str, bytes]:
    """For an actor to keep. Only the same dinfer will unpack it."""
    return own_digest(), pickle.dumps(terms)


def find_estate(site: "Site", gateway: GatewaySettings, worker: WorkerSettings, token: str | None) -> Estate:
    """Actors that never started, or do not answer, are ended. Any `token` will do if it is None."""
    from dinfer.serving.coordinator.ray import actors
    from dinfer.serving.coordinator.ray.actors import GATEWAY, WORKER

    asked = [
        (role, each, actors.submit(each, "papers"))
        for role in (WORKER, GATEWAY)
        for each in site.members(role)
    ]
    estate, useless = Estate(token=token), []
    for role, actor, call in asked:
        try:
            papers = actors.result(call, f"a {role}", _ANSWER_SECONDS)
        except Error:
            papers = None
        if papers is None:
            useless.append(actor)
            continue
        (digest, terms), state = papers
        if digest != own_digest():
            raise _unlike(site, "another version of dinfer")
        settings, its_token, place = pickle.loads(terms)
        if settings != (worker if role == WORKER else gateway) or estate.token not in (None, its_token):
            raise _unlike(site, "other ports, tokens, limits or permissions")
        estate = replace(estate, token=its_token)
        if role == WORKER:
            estate = replace(estate, workers=(*estate.workers, LeftWorker(actor, place, *state)))
            continue
        addresses, table, catalogue = pickle.loads(state)
        estate = replace(estate, gateways=(*estate.gateways, LeftGateway(actor, addresses, place)))
        if estate.table is None or table.version > estate.table.version:
            estate = replace(estate, table=table, catalogue=catalogue)
    for actor in useless:
        actors.kill(actor)
    if estate:
        found = counted(len(estate.workers), "worker"), counted(len(estate.gateways), "gateway")
        logger.warning("Adopting %s and %s of the deployment %r.", *found, site.name)
    return estate


def find_holdings(gateways: Sequence[Any]) -> Holdings | None:
    """From the first that answers, if it runs this dinfer."""
    from dinfer.serving.coordinator.ray import actors

    for gateway in gateways:
        with contextlib.suppress(Error):
            if papers := actors.result(actors.submit(gateway, "papers"), "a gateway", _ANSWER_SECONDS):
                (digest, terms), state = papers
                if digest != own_digest():
                    return None
                settings, token, _ = pickle.loads(terms)
                return Holdings(pickle.loads(state)[1], token, settings.worker_tls)
    return None


def left_running(name: str | None) -> str:
    return f"The deployment {name!r} goes on with no coordinator. `dinfer stop {name}` removes it."


def _unlike(site: "Site", what: str) -> Error:
    return UnavailableError(
        f"The deployment {site.name!r} has lost its coordinator, but is still running with {what}. "
        f"Start it as it was, remove it with `dinfer stop {site.name}`, or give another name to --deployment."
    )
