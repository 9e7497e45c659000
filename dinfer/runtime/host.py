"""The partition host: it loads partitions, joins their inputs, runs them and passes the results on."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from dinfer.backend import Backend, Workload
from dinfer.errors import BackendError, DeadlineError, Error, UnavailableError, brief
from dinfer.graph import Array
from dinfer.runtime.messages import Cancel, Execute, Failure, Links, Message, Request, RequestId, Result
from dinfer.runtime.wiring import PartitionKey, PartitionSpec

# A cancellation can overtake the tensors of its request. This many are remembered, to drop those too.
_CANCELLATIONS_KEPT = 1 << 16


@dataclass(frozen=True, eq=False, slots=True)
class _Loaded:
    spec: PartitionSpec
    workload: Workload
    sequences: dict[str, dict[str, Any]] = field(default_factory=dict)


class PartitionHost:
    """Hosts one backend, and runs as many partitions at once as that allows."""

    def __init__(self, name: str, backend: Backend, links: Links) -> None:
        self.name = name
        self._backend = backend
        self._links = links
        self._loaded: dict[tuple[str, int], _Loaded] = {}
        self._compiling = threading.Lock()
        self._turn = (
            threading.Lock() if backend.concurrency == 1 else threading.Semaphore(backend.concurrency)
        )
        self._lock = threading.Lock()  # guards the rest
        self._joining: dict[RequestId, dict[int, dict[str, Array]]] = {}
        self._cancelled: OrderedDict[RequestId, None] = OrderedDict()
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._runners: list[threading.Thread] = []

    @property
    def partitions(self) -> list[PartitionKey]:
        return [loaded.spec.key for loaded in list(self._loaded.values())]

    @property
    def queued(self) -> int:
        return len(self._joining) + self._queue.qsize()

    def load(self, spec: PartitionSpec, threads: int) -> None:
        with self._compiling:
            self._backend.threads = threads
            try:
                workload = self._backend.compile(spec.subgraph)
            except Exception as error:
                raise BackendError(
                    f"{self.name} could not compile partition {spec.key.position} "
                    f"of {spec.key.model!r}: {brief(error)}"
                ) from error
        self._loaded[spec.key.plan_id, spec.key.position] = _Loaded(spec, workload)

    def unload(self, plan_id: str) -> None:
        for key in list(self._loaded):
            if key[0] == plan_id:
                self._loaded.pop(key, None)

    def end_sequence(self, sequence: str) -> None:
        for loaded in list(self._loaded.values()):
            loaded.sequences.pop(sequence, None)

    def close(self) -> None:
        """Runs that are under way or queued still end."""
        self._loaded.clear()
        with self._lock:
            for _ in self._runners:
                self._queue.put(None)
            self._runners = []

    def send(self, message: Message) -> None:
        if isinstance(message, Execute):
            self._accept(message)
        elif isinstance(message, Cancel):
            with self._lock:
                self._joining.pop(message.id, None)
                self._cancelled[message.id] = None
                if len(self._cancelled) > _CANCELLATIONS_KEPT:
                    self._cancelled.popitem(last=False)

    def run_alone(self, key: PartitionKey, inputs: Mapping[str, Array], sequence: str) -> Mapping[str, Array]:
        """Runs a partition that is a whole model, on this thread: there is nothing to route or to join."""
        loaded = self._loaded.get((key.plan_id, key.position))
        if loaded is None:
            raise _not_loaded(key.model, key.position)
        with self._turn:
            return self._execute(loaded, inputs, sequence)

    def wants(self, request: RequestId) -> bool:
        return request not in self._cancelled and request.driver in self._links

    def peer_lost(self, peer: str) -> None:
        with self._lock:
            self._joining = {key: parts for key, parts in self._joining.items() if key.driver != peer}

    def _accept(self, message: Execute) -> None:
        request, inputs = message.request, message.tensors
        loaded = self._loaded.get((request.plan_id, message.partition))
        if loaded is None:
            self._fail(request, _not_loaded(request.model, message.partition))
            return
        needed = len(loaded.spec.subgraph.inputs)
        if len(inputs) < needed:
            with self._lock:
                if not self.wants(request.id):
                    return
                parts = self._joining.setdefault(request.id, {})
                inputs = parts.setdefault(message.partition, {})
                inputs.update(message.tensors)
                if len(inputs) < needed:
                    return
                del parts[message.partition]
                if not parts:
                    del self._joining[request.id]
        if request.caller is None or not request.caller.offer(
            partial(self._run, loaded, request, inputs, True)
        ):
            self._enqueue(partial(self._run, loaded, request, inputs, False))

    def _enqueue(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._queue.put(job)
            while len(self._runners) < self._backend.concurrency:
                self._runners.append(threading.Thread(target=self._serve, name="dinfer-run", daemon=True))
                self._runners[-1].start()

    def _serve(self) -> None:
        while job := self._queue.get():
            job()
            del job  # or its inputs would keep their shared memory leased until the next one

    def _run(self, loaded: _Loaded, request: Request, inputs: dict[str, Array], on_caller: bool) -> None:
        try:
            with self._turn:
                if not self.wants(request.id):
                    return
                if request.deadline is not None and time.monotonic() > request.deadline:
                    raise DeadlineError("The deadline passed while the request was queued.")
                outputs = self._execute(loaded, inputs, request.sequence)
            if on_caller and request.caller:
                request.caller.free()
            self._pass_on(loaded.spec, request, outputs)
        except Exception as problem:
            self._fail(
                request, problem if isinstance(problem, Error) else self._in_context(problem, loaded.spec)
            )

    def _execute(self, loaded: _Loaded, inputs: Mapping[str, Array], sequence: str) -> Mapping[str, Array]:
        try:
            return loaded.workload.run(
                inputs, None, loaded.sequences.setdefault(sequence, {}) if sequence else None
            )
        except Exception as problem:
            raise self._in_context(problem, loaded.spec) from problem

    def _pass_on(self, spec: PartitionSpec, request: Request, outputs: Mapping[str, Array]) -> None:
        for stage, partition, names in spec.destinations:
            link = self._links.get(request.route[stage])
            if link is None:
                raise UnavailableError(f"The worker of stage {stage} cannot be reached.")
            link.send(Execute(request, partition, {name: outputs[name] for name in names}))
        if spec.reports and (driver := self._links.get(request.id.driver)):
            driver.send(Result(request.id, {n: outputs[n] for n in spec.results if n in request.outputs}))

    def _in_context(self, problem: Exception, spec: PartitionSpec) -> Error:
        where = f"Partition {spec.key.position} of {spec.key.model!r} failed on {self.name}"
        if isinstance(problem, Error):
            return type(problem)(f"{where}: {brief(problem)}")
        return BackendError(f"{where}: {type(problem).__name__}: {brief(problem)}")

    def _fail(self, request: Request, error: Error) -> None:
        if driver := self._links.get(request.id.driver):
            driver.send(Failure(request.id, error))


def _not_loaded(model: str, partition: int) -> Error:
    return UnavailableError(f"Partition {partition} of {model!r} is not loaded.")
