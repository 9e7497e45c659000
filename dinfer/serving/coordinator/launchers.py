"""What it takes to start workers and gateways, and the way that needs no Ray."""

import math
import pkgutil
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.tls import Tls
from dinfer.serving.coordinator.control.observed import Verdict
from dinfer.serving.coordinator.placement.resources import CPU, Cluster, Node, Traits, WorkerSpec
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Report, RoutingTable


class GatewayHandle(Protocol):
    """One that has been launched. Each call gives up when its event is set."""

    def wait_for(self, cancelled: threading.Event) -> Addresses: ...

    def update(
        self, table: RoutingTable, catalogue: Catalogue | None, cancelled: threading.Event
    ) -> Mapping[str, Error]: ...

    def poll(self, seconds: float, cancelled: threading.Event) -> Report: ...

    def probe(self) -> Verdict: ...

    def drain(self) -> None: ...

    def kill(self) -> None: ...


class Gateways(Protocol):
    def nodes(self) -> Sequence[str]:
        """Those that may have one, the best first."""

    def launch(self, node: str, ports: Addresses | None) -> GatewayHandle: ...


class Launcher(Protocol):
    """For workers. A handle is whatever it likes."""

    def traits(self, choice: BackendChoice) -> Traits | None:
        """None if it knows of no resources, and so lacks none."""

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> Cluster:
        """With the nodes that cannot run these."""

    def launch(self, spec: WorkerSpec, token: str) -> Any: ...

    def wait_for(self, handle: Any, cancelled: threading.Event) -> tuple[str, str]:
        """Until the worker listens. Gives its address and its node."""

    def reach(self, address: str, node: str) -> Verdict:
        """Whether the port takes a connection."""

    def stop(self, handles: Sequence[Any], gently: bool) -> None: ...

    def dismiss_probes(self) -> None:
        """Ends the processes that it started ahead of need."""


class ThreadLauncher:
    """For the backends that run beside standalone workers when there is no Ray."""

    def __init__(self, tls: Tls | None) -> None:
        self._settings = WorkerSettings(hang_timeout=math.inf, tls=tls)  # the process is not ours to end

    def traits(self, choice: BackendChoice) -> None:
        return None

    def cluster(self, choices: Sequence[BackendChoice], patient: bool) -> Cluster:
        return Cluster({"": Node({CPU: 1}, {CPU: 1})})

    def launch(self, spec: WorkerSpec, token: str) -> Any:
        worker = pkgutil.resolve_name("dinfer_workers.worker:Worker")
        return worker(spec.choice, "127.0.0.1", 0, token, self._settings)

    def wait_for(self, handle: Any, cancelled: threading.Event) -> tuple[str, str]:
        return handle.address, ""

    def reach(self, address: str, node: str) -> Verdict:
        return Verdict.ALIVE

    def stop(self, handles: Sequence[Any], gently: bool) -> None:
        for worker in handles:
            worker.close()

    def dismiss_probes(self) -> None:
        pass
