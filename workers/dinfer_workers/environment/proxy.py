"""A backend from another environment, as one in this process."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dinfer.backend import Array, Backend, Counter, Device, Graph, TransientError, Workload
from dinfer.backend.registry import BackendChoice, load_class
from dinfer.errors import Error, UnavailableError
from dinfer.runtime.nested import NestedModel
from dinfer.runtime.peers import ask
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.runtime.wire.tokens import new_token
from dinfer.runtime.wiring import wire_alone
from dinfer.serving.coordinator.remote_driver import RemoteDriver
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer_workers.environment.process import WorkerProcess


class ProxyBackend(Backend):
    def __init__(self, python: str, choice: BackendChoice, options: Mapping[str, Any]) -> None:
        real = load_class(choice.kind)
        vars(self).update(summary=real.summary, defaults=real.defaults, concurrency=real.concurrency)
        super().__init__(options)
        self._python, self._choice = python, BackendChoice(choice.kind, choice.kind, options)
        self.child()

    def child(self) -> "_Child":
        """One for each process and set of options, as it takes a second to start. A dead one is replaced."""
        key = os.getpid(), self._python, self._choice.kind, tuple(sorted(self.options.items()))
        with _lock:
            if key in _children and not _children[key].is_usable:
                _children.pop(key).close()
            if key not in _children:
                _children[key] = _Child(self._python, self._choice)
            self._latest = _children[key]
            return self._latest

    def device(self) -> Device:
        return self.child().client.device()

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        return self.child().client.support(subgraph)

    def infer_dtypes(self, subgraph: Graph) -> Mapping[str, np.dtype[Any]]:
        return self.child().client.infer_dtypes(subgraph)

    def compile(self, subgraph: Graph) -> Workload:
        return _ProxyWorkload(self.child, subgraph, self.threads)

    def counters(self) -> Mapping[Counter, Sequence[float]]:
        return self._latest.counters()  # a worker asks on its event loop, where no child can be started


class _Child:
    def __init__(self, python: str, choice: BackendChoice) -> None:
        token = new_token()
        settings = WorkerSettings(hang_timeout=float("inf"))  # as for any backend in the user's own process
        with contextlib.ExitStack() as cleanup:
            self._process = WorkerProcess(python, choice, "127.0.0.1", 0, token, settings)
            cleanup.callback(self._process.close)
            self.client = WorkerClient(self._process.address, token, standalone=False)
            cleanup.callback(self.client.close)
            self.remote = RemoteDriver(token)
            cleanup.callback(self.remote.close)
            self.remote.link(self.client.info.id, self._process.address)
            directory = run_on_loop(ask(self.remote.mesh, self._process.address, "ListCounters")).counters
            self.close = cleanup.pop_all().close
        self.id: str = self.client.info.id
        self._info = self.client.info
        self._counters = {
            (c.category, c.name): Counter(c.category, c.name, c.description, c.unit, c.multiplier, c.cores)
            for c in directory
        }

    def counters(self) -> Mapping[Counter, Sequence[float]]:
        """Once it is dead, the last that were read."""
        if self._info.counters:
            with contextlib.suppress(Error):
                self._info = self.client.describe()
        return {self._counters[c.category, c.name]: list(c.values) for c in self._info.counters}

    @property
    def is_usable(self) -> bool:
        return self._process.is_alive and self.id in self.remote.mesh.links

    def unload_later(self, plan_id: str) -> None:
        """The garbage collector calls this, on any thread and amid anything."""

        def unload() -> None:
            with contextlib.suppress(Error):
                self.client.unload(plan_id)

        threading.Thread(target=unload, name="dinfer-unload", daemon=True).start()


_lock = threading.Lock()
_children: dict[tuple[Any, ...], _Child] = {}


@atexit.register
def _close_children() -> None:
    for (pid, *_), child in _children.items():
        if pid == os.getpid():
            child.close()


class _ProxyWorkload(Workload):
    """The subgraph as a model of one partition, in whichever child is alive."""

    def __init__(self, child: Callable[[], _Child], subgraph: Graph, threads: int) -> None:
        self._current_child, self._threads = child, threads
        self._wiring, self._spec = wire_alone(subgraph, subgraph.name)
        self._lock = threading.Lock()
        self._latest: tuple[_Child, NestedModel] | None = None
        self._loaded()

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
    ) -> Mapping[str, Array]:
        child, model = self._loaded()
        if state is not None and state.setdefault("child", child) is not child:
            raise UnavailableError("The sequence's state was lost with the worker that held it.")
        try:
            return model.run(inputs, outputs, None if state is None else state.setdefault("own", {}))
        except Error:
            if not child.is_usable:
                raise TransientError(
                    "Its worker process ended during the run, and is started again."
                ) from None
            raise

    def _loaded(self) -> tuple[_Child, NestedModel]:
        with self._lock:
            child = self._current_child()
            if self._latest is None or child is not self._latest[0]:
                child.client.load(self._spec, self._threads, hand_back=True)
                routed = child.remote.route_alone(self._wiring, child.id)
                unload = partial(child.unload_later, self._spec.key.plan_id)
                self._latest = child, NestedModel(child.remote.executor, routed, self._spec.results, unload)
            return self._latest
