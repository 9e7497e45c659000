"""A plan's hosts and their driver in this process, over local links."""

from collections.abc import Mapping, Sequence

from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error
from dinfer.graph import Array
from dinfer.planner import Plan
from dinfer.runtime.caller import Caller
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.messages import Link
from dinfer.runtime.wiring import wire

_DRIVER = "driver"


class LocalHosts:
    def __init__(
        self,
        name: str,
        plan: Plan,
        backends: Sequence[Backend],
        threads: int,
        fallbacks: Sequence[BackendChoice] = (),
    ) -> None:
        self.wiring, specs = wire(plan, name, fallbacks)
        self._links: dict[str, Link] = {}
        self._driver = Driver(_DRIVER, self._links)
        self._links[_DRIVER] = self._driver
        self._replicas = [(f"stage {index}",) for index in range(len(plan.stages))]
        self._hosts = []
        for (peer,), stage, backend in zip(self._replicas, plan.stages, backends, strict=True):
            self._hosts.append(PartitionHost(peer, stage.backend, backend, self._links))
            self._links[peer] = self._hosts[-1]
        for partition, spec in zip(plan.partitions, specs, strict=True):
            self._hosts[partition.stage].load(spec, threads, hand_back=bool(fallbacks))
        signature = self.wiring.signature
        ends = [(len(spec.subgraph.inputs), len(spec.results)) for spec in specs]
        self._whole = specs[0].key if ends == [(len(signature.inputs), len(signature.outputs))] else None

    def degraded(self) -> Mapping[int, Degradation]:
        loaded = (partition for host in self._hosts for partition in host.partitions)
        return {each.spec.key.position: each.degradation for each in loaded if each.degradation}

    def run(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, str], sequence: str
    ) -> Mapping[str, Array]:
        if self._whole is not None:
            return self._hosts[0].run_alone(self._whole, inputs, sequence)
        caller, job = Caller(), Job(self.wiring, inputs, tuple(outputs.values()), sequence=sequence)
        self._driver.submit(job, self._replicas, caller.finish, caller)
        try:
            outcome = caller.wait()
        except BaseException:
            self._driver.cancel(job)
            raise
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def end_sequence(self, sequence: str) -> None:
        for host in self._hosts:
            host.end_sequence(sequence)

    def close(self) -> None:
        peers = list(self._links)
        self._links.clear()
        for peer in peers:
            self._driver.peer_lost(peer)
        for host in self._hosts:
            host.close()
