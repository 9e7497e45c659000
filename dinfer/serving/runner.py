"""Loads models for this process to run: here, or on workers."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.lineup import default_backends
from dinfer.ir.graph import Graph
from dinfer.loading import load_graph
from dinfer.machine import available_cores
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.model import Model


class Runner:
    """This one runs them here."""

    remote_backends: Sequence[str] = ()
    """Those that standalone workers host."""

    def default_backends(self, graph: Graph) -> list[str]:
        return default_backends(graph, self.remote_backends)

    def check_remotes_are_used(self, backends: str | Sequence[str] | None) -> None:
        """Raises if a standalone worker's backend is not among those given to `-c`."""

    def load(self, graph: Graph, name: str, settings: LoadSettings) -> Model:
        return load_graph(graph, name, settings)


class _WorkerRunner(Runner):
    """Its workers are kept from one model to the next. It imports gRPC and Ray only when it is made."""

    def __init__(
        self, remote: Sequence[str], ray: str | None, token_file: Path | None, cleanup: contextlib.ExitStack
    ) -> None:
        from dinfer.runtime.settings import WorkerSettings
        from dinfer.runtime.wire.tls import worker_tls
        from dinfer.runtime.wire.tokens import control_token
        from dinfer.serving.coordinator.deployment import Deployment
        from dinfer.serving.coordinator.launchers import Launcher, ThreadLauncher
        from dinfer.serving.coordinator.processes import Processes
        from dinfer.serving.coordinator.ray.session import ray_session
        from dinfer.serving.coordinator.remote_driver import RemoteDriver
        from dinfer.serving.coordinator.standalone import open_remotes
        from dinfer.serving.remote_hosts import OwnGateway

        remotes = cleanup.enter_context(open_remotes(remote, control_token(token_file), worker_tls()))
        launcher: Launcher = ThreadLauncher(remotes.tls)
        if ray is not None:
            embedded = cleanup.enter_context(ray_session(ray))
            from dinfer.serving.coordinator.ray.launcher import RayLauncher
            from dinfer.serving.coordinator.ray.namespace import Namespace
            from dinfer.serving.coordinator.ray.node_probe import NodeProbe

            launcher = RayLauncher(Namespace(NodeProbe(embedded)), WorkerSettings(tls=remotes.tls))
        self._remote = cleanup.enter_context(contextlib.closing(RemoteDriver(remotes.token, remotes.tls)))
        processes = Processes(remotes, launcher, OwnGateway(self._remote))
        self._deployment = cleanup.enter_context(contextlib.closing(Deployment(processes)))
        self.remote_backends = tuple(remotes.workers)

    def check_remotes_are_used(self, backends: str | Sequence[str] | None) -> None:
        self._deployment.remotes.check_all_used(backends)

    def plan_to_serve(self, graph: Graph, settings: LoadSettings) -> Plan:
        """As on this machine, with a prediction."""
        from dinfer.serving.coordinator.models.install import Planning

        with contextlib.closing(
            Planning(self._deployment, graph, settings, available_cores(), True)
        ) as planning:
            return planning.plan(predict=True)

    def load(self, graph: Graph, name: str, settings: LoadSettings) -> Model:
        from dinfer.serving.coordinator.models.install import install
        from dinfer.serving.remote_hosts import RemoteHosts

        plan, wiring = install(self._deployment, graph, name, "1", settings, None, None)
        return Model(plan, RemoteHosts(wiring, self._deployment, self._remote))


@contextlib.contextmanager
def open_planner(remote: Sequence[str] | None, token_file: Path | None) -> Iterator["_WorkerRunner"]:
    """It starts no Ray: the workers that it asks and times are threads of this process, or standalone."""
    with contextlib.ExitStack() as cleanup:
        yield _WorkerRunner(remote or (), None, token_file, cleanup)


@contextlib.contextmanager
def open_runner(
    remote: Sequence[str] | None = None, ray: str | None = None, token_file: Path | None = None
) -> Iterator[Runner]:
    """With `remote` and no `ray`, the backends that no standalone worker hosts run in this process."""
    with contextlib.ExitStack() as cleanup:
        yield _WorkerRunner(remote or (), ray, token_file, cleanup) if remote or ray else Runner()
