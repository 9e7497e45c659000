"""Makes the control loop's calls, and ends every process that it has started.

Each call has a thread of its own. They share only the tables here, and touch one entry at a time.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dinfer.errors import DeadlineError, Error, UnavailableError
from dinfer.serving.coordinator.control import calls
from dinfer.serving.coordinator.control.observed import Process, Verdict, Worker
from dinfer.serving.coordinator.launchers import GatewayHandle, Gateways, Launcher
from dinfer.serving.coordinator.scaling.meter import Reader
from dinfer.serving.coordinator.standalone import Remotes
from dinfer.serving.coordinator.worker_client import WorkerClient

_LOAD_SECONDS = 0.5  # after which the plans that have been loaded get their requests


class Processes:
    def __init__(self, remotes: Remotes, launcher: Launcher, gateways: Gateways) -> None:
        self.remotes, self.launcher = remotes, launcher
        self.clients: dict[int, WorkerClient] = {}
        """By process number, as are the next two."""
        self.handles: dict[int, Any] = {}
        self.gateways: dict[int, GatewayHandle] = {}
        self._gateway_launcher, self._reader = gateways, Reader()

    def perform(self, call: calls.Call, cancelled: threading.Event) -> Any:
        match call:
            case calls.ProbeNodes(choices, for_gateways):
                cluster = self.launcher.cluster(choices, patient=False)
                return replace(cluster, for_gateways=self._gateway_launcher.nodes() if for_gateways else ())
            case calls.Measure(numbers):
                return self._reader.read({key: self._client(key) for key in numbers})
            case calls.Stop(unwanted):
                return self._stop(unwanted.number, unwanted.gently)
            case calls.Start(Worker() as worker):
                return self._start_worker(worker, call.number, call.node, cancelled)
            case calls.Start():
                gateway = self.gateways[call.number] = self._gateway_launcher.launch(call.node, call.ports)
                self._check_wanted(call.number, cancelled)
                ports = gateway.wait_for(cancelled)
                return Process(call.number, ports.grpc, call.node, ports=ports)
            case calls.Probe(Worker(standalone="")):
                assert call.process is not None
                verdict = self.launcher.reach(call.process.address, call.process.node)
                return self._ask(call.number, wait=True) if verdict is Verdict.ALIVE else verdict
            case calls.Probe(Worker()):
                return self._ask(call.number, wait=False)
            case calls.Probe():
                return self.gateways[call.number].probe()
            case calls.Watch(Worker(standalone="", is_leaving=False)):
                return self._client(call.number).wait_for_notice()
            case calls.Dismiss():
                return self._client(call.number).dismiss()
            case calls.Watch():
                return self._client(call.number).wait_until_lost()
            case calls.Load():
                return _load(self._client(call.number), call)
            case calls.Unload():
                for replica in call.replicas:
                    self._client(call.number).unload(replica.plan.spec.id)
                return None
            case calls.Link():
                return _link(self._client(call.number), self.clients.get(call.peer_number))
            case calls.Forget():
                return self._client(call.number).forget(call.addresses)
            case calls.Announce():
                return self.gateways[call.number].update(call.table, call.catalogue, cancelled)
            case calls.Poll():
                return self.gateways[call.number].poll(call.wait, cancelled)
            case calls.DrainGateway():
                return self.gateways[call.number].drain()
        raise TypeError(call)

    def connect(self, number: int, address: str, node: str, standalone: bool = False) -> Process:
        return self.enrol(
            number, WorkerClient(address, self.remotes.token, standalone, self.remotes.tls), node
        )

    def enrol(self, number: int, client: WorkerClient, node: str = "") -> Process:
        self.clients[number] = client
        plans = frozenset(each.key.plan_id for each in client.info.partitions)
        return Process(number, client.address, node, client.info.id, plans)

    def close(self, spared: Sequence[int] = ()) -> None:
        """The processes with these numbers are left running."""
        self._reader.close()
        for number, gateway in _taken(self.gateways):
            if number not in spared:
                gateway.kill()
        for number, client in _taken(self.clients):
            client.close(unload=number not in spared)
        self.launcher.dismiss_probes()
        self.launcher.stop([handle for key, handle in _taken(self.handles) if key not in spared], gently=True)

    def _client(self, number: int) -> WorkerClient:
        if (client := self.clients.get(number)) is None:
            raise UnavailableError("The worker has been given up.")
        return client

    def _start_worker(self, worker: Worker, number: int, node: str, cancelled: threading.Event) -> Process:
        """For a standalone one, it takes whatever answers at its address now."""
        if worker.standalone:
            process, name = (
                self.connect(number, worker.standalone, "", standalone=True),
                worker.spec.choice.name,
            )
            if (found := self._client(number).info.backend) != name:
                raise UnavailableError(f"it now hosts {found!r}, not {name!r}")
        else:
            handle = self.launcher.launch(replace(worker.spec, node=node), self.remotes.token)
            self.handles[number] = handle
            self._check_wanted(number, cancelled)
            process = self.connect(number, *self.launcher.wait_for(handle, cancelled))
        self._check_wanted(number, cancelled)
        return process

    def _check_wanted(self, number: int, cancelled: threading.Event) -> None:
        """After each entry is made: an earlier stop has set the event, and a later one finds the entry."""
        if cancelled.is_set():
            self._stop(number, gently=False)
            raise UnavailableError("It is no longer needed.")

    def _ask(self, number: int, wait: bool) -> Verdict:
        return Verdict.ALIVE if self._client(number).is_still_there(wait) else Verdict.SILENT

    def _stop(self, number: int, gently: bool) -> None:
        if client := self.clients.pop(number, None):
            client.close(unload=False)  # whatever answers at its address now may be its successor
        if (handle := self.handles.get(number)) is not None:
            self.launcher.stop([handle], gently)
        if gateway := self.gateways.get(number):
            gateway.kill()
        for table in (self.handles, self.gateways):  # only now, or a close meanwhile would miss it
            table.pop(number, None)


def _taken(table: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(key, value) for key in list(table) if (value := table.pop(key, None)) is not None]


def _load(client: WorkerClient, call: calls.Load) -> list[Error | None]:
    outcomes: list[Error | None] = []
    end = time.monotonic() + _LOAD_SECONDS
    for plan, stages, hand_back, source in call.loads:
        assert plan.partitions is not None
        try:
            for index in stages:
                for partition in plan.partitions[index]:
                    client.load(partition, plan.stages[stages[0]].threads, hand_back, source)
            outcomes.append(None)
        except Error as error:
            if isinstance(error, UnavailableError) and not client.is_still_there():
                return [*outcomes, calls.WorkerDied(str(error))]
            with contextlib.suppress(Error):
                client.unload(plan.id)
            outcomes.append(error)
        if time.monotonic() > end:
            break
    return outcomes


def _link(client: WorkerClient, peer: WorkerClient | None) -> bool:
    if peer is None:
        return False
    try:
        client.connect(peer)
    except (UnavailableError, DeadlineError):  # either may be busy, with an engine that holds the GIL
        if client.is_still_there() and peer.is_still_there():
            raise
        return False
    return True
