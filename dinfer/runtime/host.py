"""The partition host: it loads partitions, joins their inputs, runs them and passes the results on."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from dinfer.backend import Backend, Workload
from dinfer.errors import BackendError, DeadlineError, Error, LimitError, UnavailableError, brief
from dinfer.graph import Array
from dinfer.runtime.fallback import LoadedPartition
from dinfer.runtime.messages import (
    Cancel,
    Event,
    Execute,
    Failure,
    Links,
    Message,
    Notice,
    Request,
    RequestId,
    Result,
)
from dinfer.runtime.wiring import PartitionKey, PartitionSpec

# A gateway's own limits come first. These protect a worker that several share.
MAX_QUEUED_RUNS = 8192
MAX_QUEUED_BYTES = 8 << 30

# A cancellation can overtake the tensors of its request. This many are remembered, to drop those too.
_CANCELLATIONS_KEPT = 1 << 14
# A run has stalled when it has lasted this long, and this many times as long as the slowest of late.
_STALL_SECONDS, _STALL_FACTOR = 2.0, 5


class Run(NamedTuple):
    since: float
    request: RequestId


class PartitionHost:
    """Hosts one backend, and runs as many partitions at once as that allows."""

    def __init__(self, peer_id: str, name: str, backend: Backend, links: Links) -> None:
        self.name = name
        self.stopping = False
        self.compiling_since: float | None = None
        self._slowest_run = 0.0
        self._last_queued: RequestId | None = None
        self._id = peer_id
        self._backend = backend
        self._links = links
        self._loaded: dict[tuple[str, int], LoadedPartition] = {}
        self._compiling = threading.Lock()
        self._turn = (
            threading.Lock() if backend.concurrency == 1 else threading.Semaphore(backend.concurrency)
        )
        self._started: dict[int, Run] = {}  # each run under way, by its thread
        self._lock = threading.Lock()  # guards the rest
        self._joining: dict[RequestId, dict[int, dict[str, Array]]] = {}
        self._cancelled: OrderedDict[RequestId, None] = OrderedDict()
        self._queue: SimpleQueue[tuple[Callable[[], None], int] | None] = SimpleQueue()
        self._queued_bytes = 0
        self._runners: list[threading.Thread] = []

    @property
    def partitions(self) -> list[LoadedPartition]:
        return list(self._loaded.values())

    @property
    def queued(self) -> int:
        return len(self._joining) + self._queue.qsize()

    @property
    def oldest_run(self) -> Run | None:
        return min(list(self._started.values()), default=None)

    @property
    def stall_seconds(self) -> float:
        return max(_STALL_SECONDS, _STALL_FACTOR * self._slowest_run)

    def is_in_the_way(self, run: Run) -> bool:
        """Nobody wants it, and somebody waits behind it. A first run may be slow by nature."""
        waiting = self._queue.qsize() and self._last_queued is not None and self.wants(self._last_queued)
        return bool(waiting and self._slowest_run and not self.wants(run.request))

    def load(self, spec: PartitionSpec, threads: int, hand_back: bool = False) -> None:
        """With `hand_back`, layers that the backend fails are raised as LayersFailed, to be planned again."""

        def compile_own() -> Workload:
            with self._compiling:
                self._backend.threads, self.compiling_since = threads, time.monotonic()
                try:
                    return self._backend.compile(spec.subgraph)
                finally:
                    self.compiling_since = None

        loaded = LoadedPartition(spec, self.name, compile_own, threads, hand_back)
        self._loaded[spec.key.plan_id, spec.key.position] = loaded

    def unload(self, plan_id: str) -> None:
        for key in list(self._loaded):
            if key[0] == plan_id:
                self._loaded.pop(key, None)

    def end_sequence(self, sequence: str) -> None:
        for loaded in self.partitions:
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
        elif isinstance(message, Notice) and message.event == Event.PING:
            self._answer_ping(message.host)

    def _answer_ping(self, driver: str) -> None:
        answer, run = Notice(Event.AVOID_ME if self.stopping else Event.HEALTHY, self._id), self.oldest_run
        if run is not None and time.monotonic() - run.since > self.stall_seconds:
            answer = Notice(Event.AVOID_ME, self._id, run.request)
        if link := self._links.get(driver):
            link.send(answer)

    def flush(self) -> None:
        pass

    def run_alone(self, key: PartitionKey, inputs: Mapping[str, Array], sequence: str) -> Mapping[str, Array]:
        """Runs a partition that is a whole model, on this thread: there is nothing to route or to join."""
        loaded = self._loaded.get((key.plan_id, key.position))
        if loaded is None:
            raise _not_loaded(key.model, key.position)
        with self._turn:
            return loaded.run(inputs, sequence)

    def wants(self, request: RequestId) -> bool:
        return request not in self._cancelled and request.driver in self._links

    def peer_lost(self, peer: str) -> None:
        with self._lock:
            self._joining = {key: parts for key, parts in self._joining.items() if key.driver != peer}
        for link in list(self._links.values()):
            link.send(Notice(Event.LINK_LOST, self._id, peer=peer))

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
        run = partial(self._run, loaded, request, inputs)
        if request.caller is not None and request.caller.offer(partial(run, on_caller=True)):
            return
        self._last_queued = request.id
        if not self._enqueue(run, sum(getattr(array, "nbytes", 0) for array in inputs.values())):
            self._fail(request, LimitError(f"The queue of a worker for {self.name} is full."))

    def _enqueue(self, job: Callable[[], None], size: int) -> bool:
        with self._lock:
            waiting = self._queue.qsize()
            if waiting and (waiting >= MAX_QUEUED_RUNS or self._queued_bytes + size > MAX_QUEUED_BYTES):
                return False
            self._queued_bytes += size
            self._queue.put((job, size))
            while len(self._runners) < self._backend.concurrency:
                self._runners.append(threading.Thread(target=self._serve, name="dinfer-run", daemon=True))
                self._runners[-1].start()
        return True

    def _serve(self) -> None:
        while entry := self._queue.get():
            with self._lock:
                self._queued_bytes -= entry[1]
            entry[0]()
            del entry  # or its inputs would keep their shared memory leased until the next one

    def _run(
        self, loaded: LoadedPartition, request: Request, inputs: dict[str, Array], on_caller: bool = False
    ) -> None:
        try:
            with self._turn:
                if not self.wants(request.id):
                    return
                outputs = self._execute(loaded, request, inputs)
            if on_caller and request.caller:
                request.caller.free()
            self._pass_on(loaded.spec, request, outputs)
        except Error as error:
            self._fail(request, error)
        except Exception as error:
            self._fail(
                request, BackendError(f"The outputs of {self.name} cannot be passed on: {brief(repr(error))}")
            )
        finally:
            inputs.clear()  # an error's traceback may hold this dictionary, and with it their leases

    def _execute(
        self, loaded: LoadedPartition, request: Request, inputs: dict[str, Array]
    ) -> Mapping[str, Array]:
        start = time.monotonic()
        if request.deadline is not None and start > request.deadline:
            raise DeadlineError("The deadline passed while the request was queued.")
        watcher = self._links.get(request.id.driver) if request.watched else None
        if watcher is not None:
            watcher.send(Notice(Event.RUNNING, self._id, request.id))
            watcher.flush()  # it must be out before a crash
        self._started[thread := threading.get_ident()] = Run(start, request.id)
        try:
            return loaded.run(inputs, request.sequence)
        finally:
            del self._started[thread]
            self._slowest_run = max(0.99 * self._slowest_run, time.monotonic() - start)
            if watcher is not None:
                watcher.send(Notice(Event.RAN, self._id, request.id))

    def _pass_on(self, spec: PartitionSpec, request: Request, outputs: Mapping[str, Array]) -> None:
        for stage, partition, names in spec.destinations:
            link = self._links.get(request.route[stage])
            if link is None:
                raise UnavailableError(f"The worker of stage {stage} cannot be reached.")
            link.send(Execute(request, partition, {name: outputs[name] for name in names}))
        if spec.reports and (driver := self._links.get(request.id.driver)):
            driver.send(Result(request.id, {n: outputs[n] for n in spec.results if n in request.outputs}))

    def _fail(self, request: Request, error: Error) -> None:
        if driver := self._links.get(request.id.driver):
            driver.send(Failure(request.id, error, self._id))


def _not_loaded(model: str, partition: int) -> Error:
    return UnavailableError(f"Partition {partition} of {model!r} is not loaded.")
