"""Workers as the hosts of a model in this process, with no gateway between."""

from collections.abc import Mapping

from dinfer.coordinator.deployment import Deployment
from dinfer.errors import Error
from dinfer.gateway.table import RoutingTable
from dinfer.graph import Array
from dinfer.runtime.caller import Caller
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.mesh import Mesh
from dinfer.runtime.wiring import Wiring
from dinfer.wire.generated.workload_pb2 import WorkerInfo
from dinfer.wire.loop import run_on_loop


class RemoteDriver:
    """This process's links to a deployment's workers. It needs no port."""

    def __init__(self, token: str) -> None:
        self.table = RoutingTable()
        run_on_loop(self._start(token))

    async def _start(self, token: str) -> None:
        self.mesh = Mesh(token)
        self.driver = Driver(self.mesh.id, self.mesh.links)
        self.mesh.start(self.driver)

    def publish(self, table: RoutingTable) -> None:
        for worker, address in table.workers.items():
            if worker not in self.mesh.links:
                run_on_loop(self.mesh.dial(address))
        self.table = table

    def describe(self, worker: str) -> WorkerInfo:
        info: WorkerInfo = run_on_loop(self.mesh.call(self.table.workers[worker], "Describe"))
        return info

    def close(self) -> None:
        run_on_loop(self.mesh.close())


class RemoteHosts:
    def __init__(self, wiring: Wiring, deployment: Deployment, remote: RemoteDriver) -> None:
        self.wiring = wiring
        self._deployment, self._remote = deployment, remote

    @property
    def _route(self) -> list[tuple[str]]:
        """Always the first replica of each stage, where a sequence finds its state."""
        return [(hosts[0],) for hosts in self._remote.table.plans[self.wiring.plan_id].replicas]

    def degraded(self) -> Mapping[int, Degradation]:
        return {
            partition.key.index: Degradation(partition.degraded_to, partition.reason)
            for (worker,) in self._route
            for partition in self._remote.describe(worker).partitions
            if partition.degraded_to and partition.key.plan_id == self.wiring.plan_id
        }

    def run(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, str], sequence: str
    ) -> Mapping[str, Array]:
        driver = self._remote.driver
        caller, job = Caller(), Job(self.wiring, inputs, tuple(outputs.values()), sequence=sequence)
        driver.submit(job, self._route, caller.finish)
        try:
            outcome = caller.wait()
        except BaseException:
            driver.cancel(job)
            raise
        if isinstance(outcome, Error):
            raise outcome
        return {name: array.copy() for name, array in outcome.items()}  # out of leased memory

    def end_sequence(self, sequence: str) -> None:
        self._remote.driver.end_sequence(sequence, [worker for (worker,) in self._route])

    def close(self) -> None:
        self._deployment.remove(self.wiring.plan_id)
