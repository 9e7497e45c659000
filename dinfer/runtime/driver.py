"""The driver: it starts each attempt at a request, gathers its results, and ends it if its route breaks."""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

from dinfer.errors import Error, TransientError, UnavailableError
from dinfer.graph import Array
from dinfer.runtime.caller import Caller, Outcome
from dinfer.runtime.messages import (
    Cancel,
    EndSequence,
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
from dinfer.runtime.router import Replicas, Router
from dinfer.runtime.tracing import Trace
from dinfer.runtime.wiring import Wiring
from dinfer.telemetry.spans import Span

_AVOID_SECONDS = 1.0
_PINGS_UNANSWERED = 4


@dataclass(slots=True)
class Job:
    """What a caller wants. It keeps the inputs, so that it can be run again."""

    model: Wiring
    inputs: Mapping[str, Array]
    outputs: tuple[str, ...]
    deadline: float | None = None
    sequence: str = ""
    sequence_starts: bool = False
    """Whether hosts that do not know the sequence may start it fresh. Otherwise they fail the step."""
    priority: int = 0
    """1 is the highest. 0 ranks last."""
    trace_context: str = ""
    """With any text here, `spans` are recorded."""
    layers: bool = False
    """Whether the spans include layers."""
    queue_ns: int = 0
    """What the latest attempt spent on its longest path, as is `compute_ns`."""
    compute_ns: int = 0
    spans: list[Span] = field(default_factory=list)
    """Of every attempt, in no order. One that failed has only those that came with its error."""
    last: Request | None = None
    """The latest attempt."""
    moved: bool = False
    """It leaves a stalled host only once, or a merely long request would be chased from host to host."""
    crashed_attempts: set[int] = field(default_factory=set)
    """Those that a host was running when it was lost."""


@dataclass(slots=True)
class _Attempt:
    job: Job
    request: Request
    replicas: Replicas
    results: dict[str, Array]
    reports_left: int
    finish: Callable[[Outcome], None]
    start_ns: int
    """Only if it is traced."""


class Driver:
    def __init__(self, peer_id: str, links: Links) -> None:
        self.router = Router(links)
        self.on_host_lost: Callable[[list[Job]], None] = lambda _running: None
        """It is given the watched jobs that the host was running."""
        self._id = peer_id
        self._links = links
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._attempts: dict[RequestId, _Attempt] = {}
        self._running: dict[tuple[str, RequestId], Job] = {}
        self._unanswered: Counter[str] = Counter()

    def submit(
        self,
        job: Job,
        replicas: Replicas,
        finish: Callable[[Outcome], None],
        caller: Caller | None = None,
        watched: bool = False,
    ) -> None:
        """Starts an attempt. `finish` is called once, unless that is cancelled first."""
        model, inputs, last = job.model, job.inputs, job.last
        if model.defaults:
            inputs = {**model.defaults, **inputs}
        results = {}
        for name in job.outputs:  # those that no layer computes
            if name in inputs or name in model.constant_outputs:
                results[name] = copy(inputs[name] if name in inputs else model.constant_outputs[name])
        if not model.reports:
            finish(results)
            return
        job.queue_ns = job.compute_ns = 0
        start_ns = time.time_ns() if job.trace_context else 0
        with self._lock:
            request = job.last = Request(
                last.id._replace(attempt=last.id.attempt + 1)
                if last
                else RequestId(self._id, next(self._numbers)),
                model.name,
                model.version,
                model.plan_id,
                self.router.open_route(replicas, _hosts_to_shun(last)),
                job.outputs,
                job.deadline,
                job.priority,
                job.sequence,
                job.trace_context,
                watched,
                job.sequence != "" and not job.sequence_starts,
                job.layers,
                caller,
            )
            self._attempts[request.id] = _Attempt(
                job, request, replicas, results, model.reports, finish, start_ns
            )
        for stage, partition, names in model.feeds:
            if link := self._links.get(request.route[stage]):  # if it is lost, `peer_lost` ends the attempt
                trace = Trace(self._id, None, []) if start_ns else None
                link.send(Execute(request, partition, {name: inputs[name] for name in names}, 0, 0, trace))

    def cancel(self, job: Job) -> None:
        """Stops what is still queued of the job."""
        if job.last is not None:
            self._end(job.last.id)

    def end_sequence(self, sequence: str, hosts: Iterable[str]) -> None:
        """Frees its state there. This may overtake a step, so the name must never be used again."""
        for host in set(hosts):
            if link := self._links.get(host):
                link.send(EndSequence(self._id, sequence))

    def send(self, message: Message) -> None:
        if isinstance(message, Result):
            self._gather(message)
        elif isinstance(message, Failure):
            if isinstance(message.error, TransientError):
                self.router.avoid(message.host, _AVOID_SECONDS)
            if attempt := self._attempts.get(message.id):
                attempt.job.spans += message.spans
            self._end(message.id, message.error)
        elif isinstance(message, Notice):
            self._heed(message)

    def ping(self) -> None:
        """To be called twice a second. Pings are counted, not timed, as this process may have been paused."""
        for peer, link in list(self._links.items()):
            if peer != self._id:
                self._unanswered[peer] += 1
                if self._unanswered[peer] > _PINGS_UNANSWERED:
                    self._route_round(peer)
                link.send(Notice(Event.PING, self._id))

    def flush(self) -> None:
        pass

    def wants(self, request: RequestId) -> bool:
        return request in self._attempts

    def peer_lost(self, peer: str) -> None:
        self.router.forget(peer)
        self._unanswered.pop(peer, None)
        running = {key[1]: self._running.pop(key) for key in list(self._running) if key[0] == peer}
        for request, job in running.items():
            job.crashed_attempts.add(request.attempt)
        self.on_host_lost(list(running.values()))
        self._end_where(
            lambda attempt: peer in attempt.request.route, "A worker was lost during the request."
        )

    def _gather(self, result: Result) -> None:
        with self._lock:
            attempt = self._attempts.get(result.id)
            if attempt is None:
                return
            attempt.results.update(result.tensors)
            job = attempt.job
            if result.queue_ns + result.compute_ns > job.queue_ns + job.compute_ns:
                job.queue_ns, job.compute_ns = result.queue_ns, result.compute_ns
            if trace := result.trace:
                trace.arrive(self._id, None, result.id.number, result.tensors)
                job.spans += trace.spans
            attempt.reports_left -= 1
            if attempt.reports_left:
                return
            self._remove(result.id)
        for host in attempt.request.route if self._running else ():  # RAN may have overtaken RUNNING
            self._running.pop((host, result.id), None)
        attempt.finish(attempt.results)

    def _heed(self, notice: Notice) -> None:
        host = notice.host
        match notice.event:
            case Event.RUNNING if attempt := self._attempts.get(notice.request):
                self._running[host, notice.request] = attempt.job
            case Event.RAN:
                self._running.pop((host, notice.request), None)
            case Event.AVOID_ME:
                self._unanswered[host] = 0
                if attempt := self._attempts.get(notice.request):
                    self._running[host, notice.request] = attempt.job
                self._route_round(host)
            case Event.HEALTHY:
                self._unanswered[host] = 0
                if host in self.router.unwell:  # so whatever had stalled there has ended
                    self.router.unwell.remove(host)
                    self._running = {key: job for key, job in self._running.items() if key[0] != host}
            case Event.LINK_LOST:
                ends = {host, notice.peer}
                self._end_where(
                    lambda attempt: ends.issubset(attempt.request.route), "Two workers lost their link."
                )

    def _route_round(self, host: str) -> None:
        self.router.unwell.add(host)
        for request_id, attempt in list(self._attempts.items()):
            job, stages = attempt.job, zip(attempt.replicas, attempt.request.route, strict=True)
            needed = [hosts for hosts, chosen in stages if chosen == host]
            if needed and not job.sequence and not job.moved and all(map(self.router.has_healthy, needed)):
                job.moved = True
                self._end(request_id, UnavailableError("A worker has stalled."))

    def _end_where(self, affected: Callable[[_Attempt], bool], reason: str) -> None:
        for request_id, attempt in list(self._attempts.items()):
            if affected(attempt):
                self._end(request_id, UnavailableError(reason))

    def _end(self, request_id: RequestId, error: Error | None = None) -> None:
        with self._lock:
            attempt = self._remove(request_id)
        if attempt is None:
            return
        for host in set(attempt.request.route):
            if link := self._links.get(host):
                link.send(Cancel(request_id))
        if error is not None:
            attempt.finish(error)

    def _remove(self, request_id: RequestId) -> _Attempt | None:
        attempt = self._attempts.pop(request_id, None)
        if attempt is not None:
            self.router.close_route(attempt.request.route)
            if start := attempt.start_ns:
                name, end = attempt.request.model, time.time_ns()
                attempt.job.spans.append(Span("request", name, self._id, None, request_id.number, start, end))
        return attempt


def _hosts_to_shun(last: Request | None) -> Sequence[str]:
    """All of the failed route at first, then any part of it: two routes may each have a broken link."""
    if last is None:
        return ()
    return [host for host in last.route if not last.id.attempt or random.random() < 0.5]
