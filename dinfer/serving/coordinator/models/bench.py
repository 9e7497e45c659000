"""Times candidates on the workers that would run them."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from dinfer.backend import Device
from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner.estimates.predict import LinkCost, Timed
from dinfer.errors import Error
from dinfer.ir.graph import Graph
from dinfer.measure.tuning.bench import LoadedPart, Ran, Tensors
from dinfer.runtime.retry import with_retries
from dinfer.runtime.wiring import wire_alone
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.models.gateway_cost import measure_front
from dinfer.serving.coordinator.remote_driver import RemoteDriver
from dinfer.serving.coordinator.worker_client import WorkerClient

# Until runs have shown better, and for the size of tensors if none has been large enough to tell.
_ON_ONE_HOST = LinkCost(1.5e-4, 1 / 4e9)
_LARGE_BYTES = 256 << 10


class WorkerBench:
    def __init__(
        self, deployment: Deployment, choices: Mapping[str, BackendChoice], cores: int | None, served: bool
    ) -> None:
        self.cores, self.served = cores, served
        self._deployment, self._choices, self._remotes = deployment, choices, deployment.remotes
        self._trips: list[tuple[int, float]] = []
        """The bytes that each carried, and what it took beside the run."""

    def addresses(self, backend: str) -> Sequence[str]:
        return [worker.address for worker in self._remotes.workers.get(backend, ())]

    def memory(self, backend: str) -> int | None:
        return min(
            (device.memory_bytes for _, device in self._devices(backend) if device.memory_bytes), default=None
        )

    def get_ready(self, backends: Sequence[str]) -> None:
        """Side by side. One that cannot start is left to fail again when it is asked for."""
        for step in (self._deployment.reserve, self._deployment.any_worker):
            for name in backends:
                with contextlib.suppress(Error):
                    step(self._choices[name])

    @contextlib.contextmanager
    def open(self, backend: str, address: str, subgraph: Graph, threads: int) -> Iterator[LoadedPart]:
        worker, remote = self._worker(backend, address), self._remote
        wiring, spec = wire_alone(subgraph, "(tuning)")

        routed = remote.route_alone(wiring, worker.info.id)

        def run(inputs: Tensors) -> Ran:
            start, computed = time.perf_counter(), []
            results = remote.executor.run(
                routed,
                dict(inputs),
                subgraph.outputs,
                retry="never",
                report=lambda ns, _: computed.append(ns),
            )
            trip = time.perf_counter() - start - (seconds := computed[0] / 1e9)
            self._trips.append((sum(array.nbytes for array in (*inputs.values(), *results.values())), trip))
            return Ran(results, seconds or trip)

        try:
            worker.load(spec, threads)
            remote.link(worker.info.id, worker.address)
            yield LoadedPart(run, lambda: worker.describe().cpu_seconds)
        finally:
            with contextlib.suppress(Error):
                worker.unload(wiring.plan_id)

    def link(self) -> LinkCost:
        """From the round trips of the timed runs themselves, so with the cold caches that real ones meet."""
        if not self._trips:
            return _ON_ONE_HOST
        least = min(size for size, _ in self._trips)
        small = statistics.median(
            s - size * _ON_ONE_HOST.seconds_per_byte for size, s in self._trips if size < least + _LARGE_BYTES
        )
        slopes = [(seconds - small) / size for size, seconds in self._trips if size >= least + _LARGE_BYTES]
        slope = statistics.median(slopes) if slopes else _ON_ONE_HOST.seconds_per_byte
        return LinkCost(max(small / 2, 1e-5), max(slope, 0.0))

    def client_call(self, request_bytes: int, answer_bytes: int) -> Timed:
        return measure_front(request_bytes, answer_bytes)

    def fingerprint(self, backend: str) -> str:
        return " ".join(f"{worker.info.fingerprint} {device}" for worker, device in self._devices(backend))

    def close(self) -> None:
        if "_remote" in vars(self):
            self._remote.close()

    @cached_property
    def _remote(self) -> RemoteDriver:
        return RemoteDriver(self._remotes.token, self._remotes.tls)

    def _devices(self, backend: str) -> Iterator[tuple[WorkerClient, Device]]:
        """Of the workers that answer."""
        for address in self.addresses(backend) or [""]:
            with contextlib.suppress(Error):
                worker = self._worker(backend, address)
                yield worker, with_retries(worker.device)

    def _worker(self, backend: str, address: str) -> WorkerClient:
        return (
            self._deployment.worker_at(address)
            if address
            else self._deployment.any_worker(self._choices[backend])
        )
