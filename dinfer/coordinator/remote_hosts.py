"""Workers as the hosts of a model in this process, with no gateway between."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence

from dinfer.coordinator.deployment import Deployment
from dinfer.gateway.table import RoutingTable
from dinfer.graph import Array
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.mesh import Mesh
from dinfer.runtime.profiling import Probe, run_job
from dinfer.runtime.telemetry_client import TelemetryClient
from dinfer.runtime.wiring import Wiring
from dinfer.telemetry.profile import Recorder
from dinfer.telemetry.recording import Worker
from dinfer.wire.generated.workload_pb2 import WorkerInfo
from dinfer.wire.loop import run_on_loop
from dinfer.wire.tls import Tls


class RemoteDriver:
    """This process's links to a deployment's workers. It needs no port."""

    def __init__(self, token: str, tls: Tls | None = None) -> None:
        self.table = RoutingTable()
        self._token, self._tls = token, tls
        run_on_loop(self._start(token))

    async def _start(self, token: str) -> None:
        self.mesh = Mesh(token, self._tls)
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

    def telemetry(self, worker: str) -> TelemetryClient:
        return TelemetryClient(self.table.workers[worker], self._token, self._tls)

    def close(self) -> None:
        run_on_loop(self.mesh.close())


class RemoteHosts:
    def __init__(self, wiring: Wiring, deployment: Deployment, remote: RemoteDriver) -> None:
        self.wiring, self.driver_id = wiring, remote.mesh.id
        self._deployment, self._remote = deployment, remote
        self._sequences: dict[str, str] = {}  # what workers call each: they take no name twice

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
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, str],
        sequence: str,
        recorder: Recorder | None,
    ) -> Mapping[str, Array]:
        job = Job(self.wiring, inputs, tuple(outputs.values()))
        if sequence:
            job.sequence = self._sequences.setdefault(sequence, fresh := secrets.token_hex(8))
            job.sequence_starts = job.sequence == fresh
        results = run_job(self._remote.driver, job, self._route, recorder, lend_thread=False)
        return {name: array.copy() for name, array in results.items()}  # out of leased memory

    def end_sequence(self, sequence: str) -> None:
        if name := self._sequences.pop(sequence, None):
            self._remote.driver.end_sequence(name, [worker for (worker,) in self._route])

    @contextlib.contextmanager
    def open_probes(self) -> Iterator[Sequence[Probe]]:
        route, probes = [worker for (worker,) in self._route], []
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
