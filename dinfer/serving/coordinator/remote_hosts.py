"""Workers as the hosts of a model in this process, with no gateway between."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from dinfer import _core
from dinfer.runtime.partition import Degradation
from dinfer.runtime.peers import ask
from dinfer.runtime.profiling import Probe
from dinfer.runtime.telemetry.recording import Worker
from dinfer.runtime.telemetry_client import TelemetryClient
from dinfer.runtime.wire.generated.workload_pb2 import WorkerInfo
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wiring import Wiring
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.gateway.routing import Routing
from dinfer.serving.gateway.table import RoutingTable


class RemoteDriver:
    """This process's links to a deployment's workers. It needs no port."""

    def __init__(self, token: str, tls: Tls | None = None) -> None:
        self._token, self._tls = token, tls
        self.mesh = _core.Mesh(token, tls)
        self.executor = _core.Executor(self.mesh.id, self.mesh.links)
        self.routing = Routing(self.executor)
        self.mesh.start()

    def publish(self, table: RoutingTable) -> None:
        for worker, address in table.workers.items():
            self.link(worker, address)
        self.routing.update(table)

    def link(self, worker: str, address: str) -> None:
        if worker not in self.mesh.links:
            self.mesh.dial(address).result()

    def route_alone(self, wiring: Wiring, worker: str) -> _core.Plan:
        """For a plan of one stage that is in no table."""
        self.executor.route(routed := self.executor.plan(wiring), [[worker]])
        return routed

    def describe(self, worker: str) -> WorkerInfo:
        info: WorkerInfo = run_on_loop(ask(self.mesh, self.routing.table.workers[worker], "Describe"))
        return info

    def telemetry(self, worker: str) -> TelemetryClient:
        return TelemetryClient(self.routing.table.workers[worker], self._token, self._tls)

    def close(self) -> None:
        self.mesh.close()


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
