"""The partition host: it loads partitions, joins their inputs, runs them and passes the results on."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from dinfer.backend import Backend, Workload
from dinfer.backend.discovery import compile_on
from dinfer.backend.registry import installed
from dinfer.errors import BackendError, DeadlineError, Error, LimitError, UnavailableError, brief
from dinfer.graph import Array
from dinfer.runtime.fallback import LoadedPartition, SequenceKey
from dinfer.runtime.messages import (
    LOCAL_DRIVER,
    Cancel,
    EndSequence,
    Event,
    Execute,
    Failure,
    Links,
    Message,
    Notice,
    RequestId,
    Result,
)
from dinfer.runtime.run_queue import RunQueue
from dinfer.runtime.tracing import LayerTimer, size_of, spans_of_run
from dinfer.runtime.wiring import PartitionKey, PartitionSpec
from dinfer.telemetry.counters import Counters, RuntimeCounts
from dinfer.telemetry.timeline import Timeline, without_layers

# A cancellation can overtake the tensors of its request. This many are remembered, to drop those too.
# So can the end of a sequence overtake a step.
_CANCELLATIONS_KEPT = 1 << 14
# A run has stalled when it has lasted this long, and this many times as long as the slowest of late.
_STALL_SECONDS, _STALL_FACTOR = 2.0, 5


Key = TypeVar("Key")


class Run(NamedTuple):
    since: float
    request: RequestId


class PartitionHost:
    """Hosts one backend, and runs as many partitions at once as that allows."""

    def __init__(self, peer_id: str, name: str, backend: Backend, links: Links) -> None:
        self.name = name
        self.stopping = False
        self.compiling_since: float | None = None
        self.timeline = Timeline()
        self.counters = Counters(name, backend, self._count)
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
        self._plans_unloaded = self._inferences_of_unloaded = 0
        self._joining: dict[RequestId, dict[int, Execute]] = {}
        self._cancelled: OrderedDict[RequestId, None] = OrderedDict()
        self._ended: OrderedDict[SequenceKey, None] = OrderedDict()
        self._queue = RunQueue(backend.concurrency)

    @property
    def partitions(self) -> list[LoadedPartition]:
        return list(self._loaded.values())

    @property
    def queued(self) -> int:
        return len(self._joining) + len(self._queue)

    @property
    def live_sequences(self) -> int:
        return len({key for loaded in self.partitions for key in list(loaded.sequences)})

    @property
    def oldest_run(self) -> Run | None:
        return min(list(self._started.values()), default=None)

    @property
    def stall_seconds(self) -> float:
        return max(_STALL_SECONDS, _STALL_FACTOR * self._slowest_run)

    def is_in_the_way(self, run: Run) -> bool:
        """Nobody wants it, and somebody waits behind it. A first run may be slow by nature."""
        waiting = len(self._queue) and self._last_queued is not None and self.wants(self._last_queued)
        return bool(waiting and self._slowest_run and not self.wants(run.request))

    def load(self, spec: PartitionSpec, threads: int, hand_back: bool = False) -> None:
        """With `hand_back`, layers that the backend fails are raised as LayersFailed, to be planned again."""

        def compile_own() -> Workload:
            with self._compiling:
                self.compiling_since = time.monotonic()
                try:
                    return compile_on(self._backend, spec.subgraph, threads)
                finally:
                    self.compiling_since = None

        loaded = LoadedPartition(spec, self.name, compile_own, threads, hand_back)
        self._loaded[spec.key.plan_id, spec.key.position] = loaded

    def unload(self, plan_id: str) -> None:
        with self._lock:
            if (inferences := self._inferences_by_plan().get(plan_id)) is not None:
                self._plans_unloaded += 1
                self._inferences_of_unloaded += inferences
            for key in list(self._loaded):
                if key[0] == plan_id:
                    self._loaded.pop(key, None)

    def _count(self) -> RuntimeCounts:
        with self._lock:
            present, unloaded = self._inferences_by_plan(), self._plans_unloaded
            inferences = self._inferences_of_unloaded + sum(present.values())
        return RuntimeCounts(unloaded + len(present), unloaded, len(installed()), inferences)

    def _inferences_by_plan(self) -> dict[str, int]:
        """A request runs each of a plan's partitions here once."""
        counts: dict[str, int] = {}
        for loaded in self.partitions:
            plan_id = loaded.spec.key.plan_id
            counts[plan_id] = max(counts.get(plan_id, 0), loaded.totals.runs)
        return counts

    def end_sequence(self, sequence: str) -> None:
        """For the driver in this process, which may use the name again."""
        self._drop_sequence(SequenceKey(LOCAL_DRIVER, sequence))

    def close(self) -> None:
        """Runs that are under way or queued still end."""
        self._loaded.clear()
        self._queue.close()

    def send(self, message: Message) -> None:
        if isinstance(message, Execute):
            self._accept(message)
        elif isinstance(message, Cancel):
            with self._lock:
                self._joining.pop(message.id, None)
                _remember(self._cancelled, message.id)
        elif isinstance(message, EndSequence):
            with self._lock:
                _remember(self._ended, key := SequenceKey(message.driver, message.sequence))
            self._drop_sequence(key)
        elif isinstance(message, Notice) and message.event == Event.PING:
            self._answer_ping(message.host)

    def _drop_sequence(self, key: SequenceKey) -> None:
        for loaded in self.partitions:
            loaded.sequences.pop(key, None)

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
            loaded.totals.runs += 1
            return loaded.run(inputs, SequenceKey(LOCAL_DRIVER, sequence) if sequence else None)

    def wants(self, request: RequestId) -> bool:
        return request not in self._cancelled and request.driver in self._links

    def peer_lost(self, peer: str) -> None:
        with self._lock:
            self._joining = {key: parts for key, parts in self._joining.items() if key.driver != peer}
        for loaded in self.partitions:
            for sequence in list(loaded.sequences):
                if sequence.driver == peer:
                    loaded.sequences.pop(sequence, None)
        for link in list(self._links.values()):
            link.send(Notice(Event.LINK_LOST, self._id, peer=peer))

    def _accept(self, message: Execute) -> None:
        request = message.request
        if message.trace:
            message.trace.arrive(self._id, message.partition, request.id.number, message.tensors)
        loaded = self._loaded.get((request.plan_id, message.partition))
        if loaded is None:
            self._fail(message, _not_loaded(request.model, message.partition))
            return
        needed = len(loaded.spec.subgraph.inputs)
        if len(message.tensors) < needed:
            with self._lock:
                if not self.wants(request.id):
                    return
                parts = self._joining.setdefault(request.id, {})
                if earlier := parts.get(message.partition):
                    _join(message, earlier)
                parts[message.partition] = message
                if len(message.tensors) < needed:
                    return
                del parts[message.partition]
                if not parts:
                    del self._joining[request.id]
        run = partial(self._run, loaded, message, time.monotonic_ns())
        if request.caller is not None and request.caller.offer(partial(run, on_caller=True)):
            return
        self._last_queued = request.id
        size = sum(getattr(array, "nbytes", 0) for array in message.tensors.values())
        if not self._queue.put(run, size, request.priority):
            self._fail(message, LimitError(f"The queue of a worker for {self.name} is full."))

    def _run(self, loaded: LoadedPartition, message: Execute, ready_ns: int, on_caller: bool = False) -> None:
        request = message.request
        try:
            with self._turn:
                if not self.wants(request.id):
                    return
                outputs = self._execute(loaded, message, ready_ns)
            if on_caller and request.caller:
                request.caller.free()
            self._pass_on(loaded.spec, message, outputs)
        except Error as error:
            self._fail(message, error)
        except Exception as error:
            self._fail(
                message, BackendError(f"The outputs of {self.name} cannot be passed on: {brief(repr(error))}")
            )
        finally:
            message.tensors.clear()  # an error's traceback may hold this dictionary, and with it their leases

    def _execute(self, loaded: LoadedPartition, message: Execute, ready_ns: int) -> Mapping[str, Array]:
        """Adds what the run takes to the message's times and spans, and to the partition's totals."""
        request, totals = message.request, loaded.totals
        start = (start_ns := time.monotonic_ns()) / 1e9
        if request.deadline is not None and start > request.deadline:
            raise DeadlineError("The deadline passed while the request was queued.")
        watcher = self._links.get(request.id.driver) if request.watched else None
        if watcher is not None:
            watcher.send(Notice(Event.RUNNING, self._id, request.id))
            watcher.flush()  # it must be out before a crash
        sequence = SequenceKey(request.id.driver, request.sequence) if request.sequence else None
        timer = LayerTimer() if self.timeline.layers or (request.layers and message.trace) else None
        self._started[thread := threading.get_ident()] = Run(start, request.id)
        try:
            return loaded.run(message.tensors, sequence, request.sequence_continues, timer)
        except Exception:
            totals.failures += 1
            raise
        finally:
            del self._started[thread]
            end_ns = time.monotonic_ns()
            self._slowest_run = max(0.99 * self._slowest_run, (end_ns - start_ns) / 1e9)
            queue_ns = start_ns - ready_ns
            compute_ns = timer.end_ns - timer.start_ns if timer else end_ns - start_ns
            message.queue_ns += queue_ns
            message.compute_ns += compute_ns
            totals.runs += 1
            totals.queue_ns += queue_ns
            totals.compute_ns += compute_ns
            for name in loaded.boundary:
                size = size_of(message.tensors[name])  # apart, so that no other thread comes between
                totals.boundary_bytes += size
            if message.trace or self.timeline.listeners:
                self._record(message, (ready_ns, start_ns, end_ns), timer)
            if sequence and (sequence in self._ended or sequence.driver not in self._links):
                loaded.sequences.pop(sequence, None)
            if watcher is not None:
                watcher.send(Notice(Event.RAN, self._id, request.id))

    def _record(self, message: Execute, times: tuple[int, int, int], timer: LayerTimer | None) -> None:
        request = message.request
        spans = spans_of_run(request.model, self._id, message.partition, request.id.number, times, timer)
        self.timeline.report(spans)
        if message.trace:
            message.trace.spans += spans if request.layers else without_layers(spans)

    def _pass_on(self, spec: PartitionSpec, done: Execute, outputs: Mapping[str, Array]) -> None:
        request, queue_ns, compute_ns = done.request, done.queue_ns, done.compute_ns
        for stage, partition, names in spec.destinations:
            link = self._links.get(request.route[stage])
            if link is None:
                raise UnavailableError(f"The worker of stage {stage} cannot be reached.")
            tensors = {name: outputs[name] for name in names}
            trace = done.trace and done.trace.pass_on(self._id, done.partition)
            link.send(Execute(request, partition, tensors, queue_ns, compute_ns, trace))
        if spec.reports and (driver := self._links.get(request.id.driver)):
            tensors = {name: outputs[name] for name in spec.results if name in request.outputs}
            trace = done.trace and done.trace.pass_on(self._id, done.partition)
            driver.send(Result(request.id, tensors, queue_ns, compute_ns, trace))

    def _fail(self, message: Execute, error: Error) -> None:
        if driver := self._links.get(message.request.id.driver):
            driver.send(
                Failure(message.request.id, error, self._id, message.trace.spans if message.trace else ())
            )


def _join(message: Execute, earlier: Execute) -> None:
    """The times become those of the longer branch."""
    message.tensors.update(earlier.tensors)
    if earlier.queue_ns + earlier.compute_ns > message.queue_ns + message.compute_ns:
        message.queue_ns, message.compute_ns = earlier.queue_ns, earlier.compute_ns
    if message.trace and earlier.trace:
        message.trace.spans += earlier.trace.spans


def _remember(recent: OrderedDict[Key, None], key: Key) -> None:
    recent[key] = None
    if len(recent) > _CANCELLATIONS_KEPT:
        recent.popitem(last=False)


def _not_loaded(model: str, partition: int) -> Error:
    return UnavailableError(f"Partition {partition} of {model!r} is not loaded.")
