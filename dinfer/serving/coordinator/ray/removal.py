"""`dinfer stop`: removes a deployment, whether or not it has a coordinator."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dinfer.errors import Error, NotFoundError, UsageError, listing
from dinfer.runtime.settings import DRAIN_SECONDS, FINALIZE_SECONDS
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.actors import COORDINATOR, GATEWAY, WORKER
from dinfer.serving.coordinator.ray.directory import NAME_LOCK, answers, deployments, members
from dinfer.serving.coordinator.ray.records import Found, read_records
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.serving.gateway.settings import GatewaySettings


def remove(name: str | None) -> str:
    """Lets the requests under way finish, and gives the name. Only one of several needs naming."""
    known = deployments()
    if name is None and len(known) > 1:
        raise UsageError(f"This Ray has the deployments {listing(known)}; name the one to stop.")
    if not known or name not in (None, *known):
        which = "" if name is None else f" {name[:120]!r}"
        raise NotFoundError(
            f"This Ray has no deployment{which}" + (f"; it has {listing(known)}." if known else ".")
        )
    name = name or known[0]
    for lock in filter(answers, members(name, NAME_LOCK)):
        actors.submit(lock, "revoke")
        deadline = time.monotonic() + DRAIN_SECONDS + 15
        while members(name, NAME_LOCK) and time.monotonic() < deadline:
            time.sleep(0.1)
    for actor in members(name, COORDINATOR) + members(name, NAME_LOCK):
        actors.kill(actor)
    gateways, found = members(name, GATEWAY), []
    with contextlib.suppress(Error):  # they are another dinfer's
        found = list(read_records(gateways))
    actors.stop(gateways, DRAIN_SECONDS + 2)
    for gateway in found[:1]:
        with ThreadPoolExecutor() as executor:
            list(executor.map(partial(_unload, gateway), gateway.state.table.workers.values()))
    actors.stop(members(name, WORKER), actors.STOP_SECONDS + FINALIZE_SECONDS)
    return name


def _unload(gateway: Found, address: str) -> None:
    """A standalone worker outlives the deployment, and would keep its partitions."""
    assert isinstance(gateway.record.settings, GatewaySettings)
    tls = gateway.record.settings.worker_tls
    with (
        contextlib.suppress(Error),
        contextlib.closing(WorkerClient(address, gateway.record.token, True, tls)) as worker,
    ):
        for plan_id in gateway.state.table.plans:
            worker.unload(plan_id)
