"""Workers as the hosts of a model in this process, with no gateway between."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

from dinfer.errors import Error
from dinfer.runtime.partition import Degradation
from dinfer.runtime.profiling import Probe
from dinfer.runtime.telemetry.recording import Worker
from dinfer.runtime.wiring import Wiring
from dinfer.serving.coordinator.control.observed import Verdict
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.remote_driver import RemoteDriver
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Report, RoutingTable


class OwnGateway:
    """Stands for a deployment's gateway, so that this process is given the routes."""

    def __init__(self, remote: RemoteDriver) -> None:
        self._remote = remote

    def nodes(self) -> Sequence[str]:
        return [""]

    def launch(self, node: str, ports: Addresses | None) -> "OwnGateway":
        return self

    def wait_for(self, cancelled: threading.Event) -> Addresses:
        return Addresses("", None, None)

    def update(
        self, table: RoutingTable, catalogue: Catalogue | None, cancelled: threading.Event
    ) -> Mapping[str, Error]:
        self._remote.routing.update(table)
        failures = {}
        for worker, address in table.workers.items():
            try:
                self._remote.link(worker, address)
            except Error as error:
                failures[worker] = error
        routed = (
            (key, worker)
            for key, routes in table.plans.items()
            for stage in routes.replicas
            for worker in stage
        )
        return {key: failures[worker] for key, worker in routed if worker in failures}

    def poll(self, seconds: float, cancelled: threading.Event) -> Report:
        cancelled.wait(seconds)
        return Report(self._remote.routing.table.version)

    def probe(self) -> Verdict:
        return Verdict.ALIVE

    def drain(self) -> None:
        pass

    def kill(self) -> None:
        pass


class RemoteHosts:
    def __init__(self, wiring: Wiring, deployment: Deployment, remote: RemoteDriver) -> None:
        self.wiring, self.driver_id = wiring, remote.mesh.id
        self.executor, self.routed = remote.executor, remote.routing.plans[wiring.plan_id]
        self._deployment, self._remote = deployment, remote

    @property
    def _route(self) -> list[str]:
        """Runs go to the first replica of each stage."""
        return [hosts[0] for hosts in self._remote.routing.table.plans[self.wiring.plan_id].replicas]

    def degraded(self) -> Mapping[int, Degradation]:
        return {
            partition.key.index: Degradation(partition.degraded_to, partition.reason)
            for worker in self._route
            for partition in self._remote.describe(worker).partitions
            if partition.degraded_to and partition.key.plan_id == self.wiring.plan_id
        }

    @contextlib.contextmanager
    def open_probes(self) -> Iterator[Sequence[Probe]]:
        route, probes = self._route, []
        with contextlib.ExitStack() as cleanup:
            for peer in dict.fromkeys(route):
                client = cleanup.enter_context(contextlib.closing(self._remote.telemetry(peer)))
                info = self._remote.describe(peer)
                stages = ", ".join(str(stage) for stage, worker in enumerate(route) if worker == peer)
                name = f"stage {stages}: {info.backend}"
                worker = Worker(peer, name, info.host, info.pid, client.clock_offset_ns())
                probes.append(Probe(worker, client.counters, client.capture))
            yield probes

    def close(self) -> None:
        self._deployment.remove(self.wiring.plan_id)
