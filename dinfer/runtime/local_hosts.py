"""A plan's hosts and their driver in this process, over local links."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice
from dinfer.graph import Array
from dinfer.planner import Plan
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.messages import LOCAL_DRIVER, Link
from dinfer.runtime.profiling import Probe, in_this_process, run_job
from dinfer.runtime.wiring import wire
from dinfer.telemetry.capture import Capture
from dinfer.telemetry.profile import Recorder


class LocalHosts:
    driver_id = LOCAL_DRIVER

    def __init__(
        self,
        name: str,
        plan: Plan,
        backends: Sequence[Backend],
        fallbacks: Sequence[BackendChoice] = (),
    ) -> None:
        self.wiring, specs = wire(plan, name, fallbacks)
        self._links: dict[str, Link] = {}
        self._driver = Driver(LOCAL_DRIVER, self._links)
        self._links[LOCAL_DRIVER] = self._driver
        self._replicas = [(f"stage {index}",) for index in range(len(plan.stages))]
        self._hosts = []
        for (peer,), stage, backend in zip(self._replicas, plan.stages, backends, strict=True):
            self._hosts.append(PartitionHost(peer, stage.backend, backend, self._links))
            self._links[peer] = self._hosts[-1]
        for partition, spec in zip(plan.partitions, specs, strict=True):
            threads = plan.stages[partition.stage].threads or 1
            self._hosts[partition.stage].load(spec, threads, hand_back=bool(fallbacks))
        is_whole = [len(spec.results) for spec in specs] == [len(self.wiring.signature.outputs)]
        self._whole = specs[0] if is_whole else None

    def degraded(self) -> Mapping[int, Degradation]:
        loaded = (partition for host in self._hosts for partition in host.partitions)
        return {each.spec.key.position: each.degradation for each in loaded if each.degradation}

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, str],
        sequence: str,
        recorder: Recorder | None,
    ) -> Mapping[str, Array]:
        if self._whole is not None and recorder is None:
            if self.wiring.defaults:
                inputs = {**self.wiring.defaults, **inputs}
            if len(inputs) > len(
                names := self._whole.subgraph.inputs
            ):  # the model has some that nothing reads
                inputs = {name: inputs[name] for name in names}
            return self._hosts[0].run_alone(self._whole.key, inputs, sequence)
        # No state gets lost here, so a sequence that a host does not know is a new one.
        job = Job(self.wiring, inputs, tuple(outputs.values()), None, sequence, sequence_starts=True)
        return run_job(self._driver, job, self._replicas, recorder, lend_thread=True)

    def open_probes(self) -> AbstractContextManager[Sequence[Probe]]:
        return nullcontext(
            [_probe(peer, host) for (peer,), host in zip(self._replicas, self._hosts, strict=True)]
        )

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


def _probe(peer: str, host: PartitionHost) -> Probe:
    return Probe(
        in_this_process(peer, f"{peer}: {host.name}"),
        lambda: host.counters.directory,
        lambda: Capture(host.counters, host.timeline),
    )
