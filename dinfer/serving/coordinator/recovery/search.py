"""Finds what an earlier coordinator has left running, as its actors tell it."""

import logging
from collections.abc import Sequence

from dinfer.errors import UnavailableError
from dinfer.formatting import counted
from dinfer.runtime.settings import WorkerSettings
from dinfer.serving.coordinator.ray.actors import GATEWAY, WORKER
from dinfer.serving.coordinator.ray.gateways import RayGateways
from dinfer.serving.coordinator.ray.launcher import WorkerHandle
from dinfer.serving.coordinator.ray.namespace import Namespace
from dinfer.serving.coordinator.ray.records import Found, Mismatch, read_records
from dinfer.serving.coordinator.recovery.snapshot import Snapshot
from dinfer.serving.coordinator.settings import ServerSettings

logger = logging.getLogger(__name__)


def find_actors(namespace: Namespace, settings: ServerSettings, token: str | None) -> list[Found]:
    """They must have been started as this coordinator would. With no `token`, theirs is taken."""
    found, name = [], namespace.name
    try:
        for each in read_records(namespace.members(WORKER) + namespace.members(GATEWAY)):
            record = each.record
            if record.settings not in (settings.workers, settings.gateway) or token not in (
                None,
                record.token,
            ):
                raise Mismatch("other ports, tokens, limits or permissions")
            found.append(each)
            token = record.token
    except Mismatch as what:
        raise UnavailableError(
            f"The deployment {name!r} has lost its coordinator, but is still running with {what}. "
            f"Start it as it was, remove it with `dinfer stop {name}`, or give another name to --deployment."
        ) from None
    return found


def take_snapshot(name: str | None, found: Sequence[Found], gateways: RayGateways) -> Snapshot:
    snapshot = Snapshot()
    for actor, (settings, _, place), state in found:
        if isinstance(settings, WorkerSettings):
            address, node = state
            snapshot.workers.append((WorkerHandle(actor, None, place, node), place, address, node))
            continue
        client = gateways.client(actor, place)
        snapshot.gateways.append((client, client.as_known(state.addresses), place))
        if state.table.version > snapshot.table.version:
            snapshot.table, snapshot.catalogue = state.table, state.catalogue
    if snapshot:
        counts = counted(len(snapshot.workers), "worker"), counted(len(snapshot.gateways), "gateway")
        logger.warning("Adopting %s and %s of the deployment %r.", *counts, name)
    return snapshot
