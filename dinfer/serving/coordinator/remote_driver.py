"""Links from this process to a deployment's workers, for runs with no gateway between."""

from dinfer import _core
from dinfer.runtime.peers import ask
from dinfer.runtime.telemetry_client import TelemetryClient
from dinfer.runtime.wire.generated.workload_pb2 import WorkerInfo
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wiring import Wiring
from dinfer.serving.gateway.routing import Routing


class RemoteDriver:
    """This process's links to a deployment's workers. It needs no port."""

    def __init__(self, token: str, tls: Tls | None = None) -> None:
        self._token, self._tls = token, tls
        self.mesh = _core.Mesh(token, tls)
        self.executor = _core.Executor(self.mesh.id, self.mesh.links)
        self.routing = Routing(self.executor, self.mesh)
        self.mesh.start()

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
