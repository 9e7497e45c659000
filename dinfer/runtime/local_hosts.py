"""A plan's hosts and their executor in this process, over local links."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache

from dinfer import _core
from dinfer.backend import Backend, Workload
from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner import Plan, make_plan
from dinfer.ir.graph import Graph
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.decoding.steps import as_steps
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.nested import NestedModel
from dinfer.runtime.partition import Degradation
from dinfer.runtime.profiling import Probe, in_this_process
from dinfer.runtime.telemetry.capture import Capture
from dinfer.runtime.wiring import wire


class LocalHosts:
    driver_id = "driver"

    def __init__(
        self,
        name: str,
        plan: Plan,
        backends: Sequence[Backend],
        fallbacks: Sequence[BackendChoice] = (),
    ) -> None:
        self.wiring, specs = as_steps(plan.graph, *wire(plan, name, fallbacks))
        self._links = _core.Links()
        self.executor = _core.Executor(self.driver_id, self._links)
        self.routed = self.executor.plan(self.wiring)
        self._hosts = {
            (peer := f"stage {index}"): PartitionHost(peer, stage.backend, backend, self._links)
            for index, (stage, backend) in enumerate(zip(plan.stages, backends, strict=True))
        }
        self.executor.route(self.routed, [[peer] for peer in self._hosts])
        try:
            for partition, spec in zip(plan.partitions, specs, strict=True):
                threads = plan.stages[partition.stage].threads or 1
                self._hosts[f"stage {partition.stage}"].load(spec, threads, replan, hand_back=bool(fallbacks))
        except BaseException:
            self.close()
            raise

    def degraded(self) -> Mapping[int, Degradation]:
        loaded = (partition for host in self._hosts.values() for partition in host.partitions)
        return {each.spec.key.position: each.degradation for each in loaded if each.degradation}

    def open_probes(self) -> AbstractContextManager[Sequence[Probe]]:
        return nullcontext([_probe(peer, host) for peer, host in self._hosts.items()])

    def close(self) -> None:
        self._links.close()
        for host in self._hosts.values():
            host.close()


def replan(subgraph: Graph, choices: Sequence[BackendChoice], threads: int) -> tuple[Workload, str]:
    """A partition as a model of its own on other backends, and the names of those that it uses."""
    backend = cache(lambda name: next(choice for choice in choices if choice.name == name).create())
    unhinted = replace(subgraph, layers=tuple(replace(layer, hint=None) for layer in subgraph.layers))
    plan = make_plan(unhinted, choices, Advisors(backend, fallback=True))
    plan = replace(plan, stages=tuple(replace(stage, threads=threads) for stage in plan.stages))
    hosts = LocalHosts(subgraph.name, plan, [backend(stage.backend) for stage in plan.stages])
    workload = NestedModel(hosts.executor, hosts.routed, subgraph.outputs, hosts.close)
    return workload, ", ".join(dict.fromkeys(partition.backend for partition in plan.partitions))


def _probe(peer: str, host: PartitionHost) -> Probe:
    return Probe(
        in_this_process(peer, f"{peer}: {host.name}"),
        lambda: host.counters.directory,
        lambda: Capture(host.counters, host.timeline),
    )
