"""`dinfer stop`: removes a deployment, whether or not it has a coordinator."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dinfer.errors import Error, NotFoundError, UsageError, listing
from dinfer.runtime.settings import DRAIN_SECONDS
from dinfer.serving.coordinator.estate import Holdings, find_holdings
from dinfer.serving.coordinator.ray import actors
from dinfer.serving.coordinator.ray.actors import COORDINATOR, GATEWAY, WORKER
from dinfer.serving.coordinator.ray.directory import LEASE, answers, deployments, members
from dinfer.serving.coordinator.worker_client import WorkerClient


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
    for lease in filter(answers, members(name, LEASE)):
        actors.submit(lease, "revoke")
        deadline = time.monotonic() + DRAIN_SECONDS + 15
        while members(name, LEASE) and time.monotonic() < deadline:
            time.sleep(0.1)
    for actor in members(name, COORDINATOR) + members(name, LEASE):
        actors.kill(actor)
    holdings = find_holdings(gateways := members(name, GATEWAY))
    actors.stop(gateways, DRAIN_SECONDS + 2)
    if holdings is not None:
        with ThreadPoolExecutor() as executor:
            list(executor.map(partial(_unload, holdings), holdings.table.workers.values()))
    actors.stop(members(name, WORKER))
    return name


def _unload(holdings: Holdings, address: str) -> None:
    """A standalone worker outlives the deployment, and would keep its partitions."""
    with (
        contextlib.suppress(Error),
        contextlib.closing(WorkerClient(address, holdings.token, True, holdings.tls)) as worker,
    ):
        for plan_id in holdings.table.plans:
            worker.unload(plan_id)
