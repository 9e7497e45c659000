"""From a model or a folder of them to a gateway that answers."""

import atexit
import contextlib
import logging
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from dinfer.compiler.network import ModelSource
from dinfer.compiler.planner import Plan
from dinfer.errors import UnavailableError
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.manager import ModelManager
from dinfer.serving.coordinator.models.sources import open_repository, stem_of
from dinfer.serving.coordinator.models.versions import Defaults
from dinfer.serving.coordinator.pool import WorkerPool
from dinfer.serving.coordinator.ray.session import EMBEDDED, ray_address, ray_session
from dinfer.serving.coordinator.rebalancer import Rebalancer
from dinfer.serving.coordinator.scaling.autoscaler import Autoscaler
from dinfer.serving.coordinator.settings import ServerSettings
from dinfer.serving.coordinator.standalone import open_remotes
from dinfer.serving.coordinator.upkeep import Upkeep
from dinfer.serving.repository import SingleModel

if TYPE_CHECKING:
    from dinfer.serving.coordinator.front import Front
    from dinfer.serving.coordinator.ray.namespace import Site

logger = logging.getLogger(__name__)


class Server:
    """What `dinfer.serve` returns. It serves until it is closed, or the program ends."""

    def __init__(
        self, front: "Front", site: "Site", manager: ModelManager, cleanup: contextlib.ExitStack
    ) -> None:
        self.address, self.http_address, self.metrics_address = front.addresses[0]
        """Each is a HOST:PORT of the first gateway. The first is for gRPC."""
        self.deployment = site.name
        """Its name on a cluster, for `dinfer stop`. With none, it ends with this process."""
        self._front, self._manager, self._cleanup = front, manager, cleanup
        self._closing, self._closed = threading.Lock(), threading.Event()
        atexit.register(self.close)
        if site.name is not None:
            threading.Thread(
                target=self._close_when, args=(site.revoked,), name="dinfer-stop", daemon=True
            ).start()

    @property
    def gateways(self) -> list[str]:
        """The gRPC address of each gateway that there is now."""
        return [addresses.grpc for addresses in self._front.addresses]

    @property
    def plans(self) -> Mapping[str, Plan]:
        """The plan of each model's newest version, by the name that it is served under."""
        return self._manager.plans

    def wait(self) -> None:
        """Blocks until the server is closed. Raises an Error if it loses its gateway for good."""
        while not self._closed.wait(0.5):
            if not self._front.is_alive() and not self._closed.is_set():
                raise UnavailableError(f"The gateway at {self.address} has died, or its Ray has.")

    def close(self) -> None:
        """Lets requests under way finish, then stops the workers, and Ray too if dinfer started it."""
        self._closed.set()
        with self._closing:
            self._cleanup.close()
        atexit.unregister(self.close)

    def _close_when(self, revoked: threading.Event) -> None:
        while not self._closed.is_set():
            if revoked.wait(0.5):
                self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_server(model: ModelSource, given: ServerSettings) -> Server:
    name, signature, plan, load, policy, watch = (
        given.name,
        given.signature,
        given.plan,
        given.load,
        given.policy,
        given.watch,
    )
    settings, gateways, gateway_needs, workers = (
        given.gateway,
        given.gateways,
        given.gateway_needs,
        given.workers,
    )
    remote, remote_token, ray, deployment = given.remote, given.remote_token, given.ray, given.deployment
    joins, allow_model_control = ray_address(ray) not in (None, EMBEDDED), settings.allow_model_control
    changes = watch or allow_model_control

    with contextlib.ExitStack() as cleanup:
        remotes = cleanup.enter_context(open_remotes(remote, remote_token, workers.tls))
        repository = open_repository(model, name, signature, plan, load, remotes, changes)
        embedded = cleanup.enter_context(ray_session(ray))
        # Left until now, Ray is imported while an embedded one starts.
        from dinfer.serving.coordinator.estate import find_estate, left_running
        from dinfer.serving.coordinator.front import Front
        from dinfer.serving.coordinator.ray.directory import deployment_name
        from dinfer.serving.coordinator.ray.launcher import RayLauncher
        from dinfer.serving.coordinator.ray.namespace import Site
        from dinfer.serving.coordinator.ray.node_probe import Survey

        named = joins or deployment is not None or gateways > 1
        survey = Survey(embedded, "otel" if settings.trace_variables else "")
        site = Site(survey, deployment_name(deployment, name or stem_of(model)) if named else None)
        cleanup.enter_context(site.leased())
        estate = find_estate(site, settings, workers, remotes.token if remotes.workers else None)
        remotes = replace(remotes, token=estate.token or remotes.token)
        spared = bool(estate)  # a coordinator that fails to start leaves in service what it found so

        pool = WorkerPool(remotes, RayLauncher(site, workers, estate.workers))
        cleanup.callback(lambda: pool.close(leave_running=spared))
        repairs = cleanup.enter_context(contextlib.ExitStack())  # they go on while the gateways drain
        front = Front(site, settings, remotes.token, gateways, gateway_needs, estate)
        cleanup.callback(lambda: front.close(leave_running=spared))
        front.start()
        placed = repairs.enter_context(
            contextlib.closing(Deployment(pool, front.publish, estate.table, named))
        )
        manager = ModelManager(repository, placed, front, Defaults(load, policy, signature, plan, embedded))

        def give_up() -> None:
            placed.close()
            pool.close(leave_running=spared)

        try:
            with site.interruptible(give_up):
                manager.load_all(need_one=isinstance(repository, SingleModel) or not changes)
        except BaseException:
            if spared and not site.revoked.is_set():
                placed.trim(0)
                logger.warning("%s", left_running(site.name))
            raise
        spared = False
        front.stop_surplus()
        cleanup.enter_context(contextlib.closing(Upkeep(manager, front, watch, allow_model_control)))
        cleanup.enter_context(contextlib.closing(Autoscaler(placed, front.traffic, embedded)))
        if not embedded:
            cleanup.enter_context(contextlib.closing(Rebalancer(placed.replicas, front.traffic)))
        return Server(front, site, manager, cleanup.pop_all())
