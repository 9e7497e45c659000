"""From a model or a folder of them to a gateway that answers."""

import atexit
import contextlib
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from dinfer import timers
from dinfer.compiler.network import ModelSource
from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.place import size_for_one_machine
from dinfer.errors import UnavailableError
from dinfer.machine import available_cores, available_memory
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.commands import ModelControl
from dinfer.serving.coordinator.models.manager import ModelManager
from dinfer.serving.coordinator.models.sources import named_models, open_repository, stem_of
from dinfer.serving.coordinator.models.versions import Defaults
from dinfer.serving.coordinator.processes import Processes
from dinfer.serving.coordinator.ray.embedded import import_ray
from dinfer.serving.coordinator.ray.session import EMBEDDED, is_running, ray_address, ray_session
from dinfer.serving.coordinator.settings import ServerSettings
from dinfer.serving.coordinator.standalone import open_remotes
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.repository import Repository, SingleModel

logger = logging.getLogger(__name__)


class Server:
    """What `dinfer.serve` returns. It serves until it is closed, or the program ends."""

    def __init__(
        self, deployment: Deployment, name: str | None, manager: ModelManager, cleanup: contextlib.ExitStack
    ) -> None:
        self._addresses = deployment.addresses
        self.address, self.http_address, self.metrics_address = self._addresses[0]
        """Each is a HOST:PORT of the first gateway. The first is for gRPC."""
        self.deployment = name
        """Its name on a cluster, for `dinfer stop`. With none, it ends with this process."""
        self._deployment, self._manager, self._cleanup = deployment, manager, cleanup.pop_all()
        self._closing, self._closed = threading.Lock(), threading.Event()
        atexit.register(self.close)

    @property
    def gateways(self) -> list[str]:
        """The gRPC address of each gateway that there is now."""
        with contextlib.suppress(UnavailableError):  # it has been closed
            self._addresses = self._deployment.addresses
        return [addresses.grpc for addresses in self._addresses]

    @property
    def plans(self) -> Mapping[str, Plan]:
        """The plan of each model's newest version, by the name that it is served under."""
        return self._manager.plans

    def wait(self) -> None:
        """Blocks until the server is closed. Raises an Error if it loses its gateway for good."""
        seen = time.monotonic()
        while not self._closed.wait(1):
            seen = time.monotonic() if self.deployment or self.gateways else seen
            is_lost = time.monotonic() - seen > timers.NO_GATEWAY.seconds or not is_running()
            if is_lost and not self._closed.is_set():
                raise UnavailableError(f"The gateway at {self.address} has died, or its Ray has.")

    def close(self) -> None:
        """Lets requests under way finish, then stops the workers, and Ray too if dinfer started it."""
        self._closed.set()
        with self._closing:
            self._cleanup.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_server(model: ModelSource, settings: ServerSettings) -> Server:
    gateway, changes = settings.gateway, settings.watch or settings.gateway.allow_model_control
    joins = ray_address(settings.ray) not in (None, EMBEDDED)
    with contextlib.ExitStack() as cleanup:
        remotes = cleanup.enter_context(
            open_remotes(settings.remote, settings.remote_token, settings.workers.tls)
        )
        named = named_models(settings.load_model)
        required = () if settings.watch else named or ()  # or they may come later
        repository = open_repository(
            model, settings.name, settings.signature, settings.plan, settings.load, remotes, changes, required
        )
        # Left until now, Ray is imported after a wrong file is reported, and while an embedded one starts.
        import_ray()
        from dinfer.serving.coordinator.ray.actors import import_classes
        from dinfer.serving.coordinator.ray.directory import deployment_name, left_running
        from dinfer.serving.coordinator.ray.gateways import RayGateways
        from dinfer.serving.coordinator.ray.launcher import RayLauncher
        from dinfer.serving.coordinator.ray.namespace import Namespace
        from dinfer.serving.coordinator.ray.node_probe import NodeProbe
        from dinfer.serving.coordinator.recovery.search import find_actors, take_snapshot

        import_classes()
        embedded = cleanup.enter_context(ray_session(settings.ray))
        is_named = joins or settings.deployment is not None or settings.gateways > 1
        name = deployment_name(settings.deployment, settings.name or stem_of(model)) if is_named else None
        namespace = Namespace(NodeProbe(embedded, "otel" if gateway.trace_variables else ""), name)
        cleanup.enter_context(namespace.owned())
        found = find_actors(namespace, settings, remotes.token if remotes.workers else None)
        remotes = replace(remotes, token=found[0].record.token) if found else remotes
        gateways = RayGateways(namespace, gateway, remotes.token, settings.gateways, settings.gateway_needs)
        snapshot = take_snapshot(name, found, gateways)
        gateways.check_room({node for _, _, node in snapshot.gateways})

        launcher = RayLauncher(
            namespace, settings.workers, _first_workers(repository, settings) if embedded else 1
        )
        processes = Processes(remotes, launcher, gateways)
        deployment = Deployment(processes, snapshot if is_named else None, settings.gateways, not embedded)
        namespace.on_stop = cleanup.callback(deployment.close)
        defaults = Defaults(settings.load, settings.policy, settings.signature, settings.plan, embedded)
        manager = ModelManager(repository, deployment, defaults, named, settings.watch)
        try:
            namespace.check_wanted()
            earlier = snapshot.catalogue or Catalogue()
            manager.load_all(isinstance(repository, SingleModel) or not changes, earlier)
        except BaseException:
            if deployment.is_left_running and not namespace.is_stopped:
                logger.warning("%s", left_running(name))
            raise
        launcher.dismiss_probes()
        if changes:
            control = ModelControl(manager, repository, deployment)
            in_background("models", lambda: control.keep_up(gateways.commands))
            cleanup.callback(gateways.commands.put, None)
        server = Server(deployment, name, manager, cleanup)
        namespace.on_stop = server.close
        if namespace.is_stopped:
            server.close()
            namespace.check_wanted()
        return server


def _first_workers(repository: Repository, settings: ServerSettings) -> int:
    """Those that one model will get on this machine, as far as that is known before it is planned."""
    load, cores = settings.load, available_cores()
    if (
        not isinstance(repository, SingleModel)
        or load.backends
        or load.resources
        or settings.remote
        or settings.plan
    ):
        return 1
    stages = load.stages or 1
    replicas = size_for_one_machine(stages, cores, load.replicas or int(load.generate), load.threads).replicas
    weight_bytes = sum(weight.length for graph in repository.graphs.values() for weight in graph.weights())
    # Where memory may be short, the plan has fewer. And more than this would start no sooner.
    return 1 if 4 * replicas * weight_bytes > available_memory() else min(stages * replicas, 2 * cores)
