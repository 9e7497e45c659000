"""The driver: it starts each attempt at a request, gathers its results, and ends it if its route breaks."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dinfer.errors import Error, TransientError, UnavailableError
from dinfer.graph import Array
from dinfer.runtime.caller import Caller, Outcome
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
from dinfer.runtime.router import Replicas, Router
from dinfer.runtime.wiring import Wiring

_AVOID_SECONDS = 1.0


@dataclass(slots=True)
class Job:
    """What a caller wants. It keeps the inputs, so that it can be run again."""

    model: Wiring
    inputs: Mapping[str, Array]
    outputs: tuple[str, ...]
    deadline: float | None = None
    sequence: str = ""
    last: Request | None = None
    """The latest attempt."""


@dataclass(slots=True)
class _Attempt:
    job: Job
    request: Request
    replicas: Replicas
    results: dict[str, Array]
    reports_left: int
    finish: Callable[[Outcome], None]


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
        results = {}
        for name in job.outputs:  # those that no layer computes
            if name in inputs or name in model.constant_outputs:
                results[name] = (inputs[name] if name in inputs else model.constant_outputs[name]).copy()
        if not model.reports:
            finish(results)
            return
        with self._lock:
            request = job.last = Request(
                last.id._replace(attempt=last.id.attempt + 1)
                if last
                else RequestId(self._id, next(self._numbers)),
                model.name,
                model.version,
                model.plan_id,
                self.router.open_route(replicas, last.route if last else ()),
                job.outputs,
                job.deadline,
                sequence=job.sequence,
                watched=watched,
                caller=caller,
            )
            self._attempts[request.id] = _Attempt(job, request, replicas, results, model.reports, finish)
        for stage, partition, names in model.feeds:
            if link := self._links.get(request.route[stage]):  # if it is lost, `peer_lost` ends the attempt
                link.send(Execute(request, partition, {name: inputs[name] for name in names}))

    def cancel(self, job: Job) -> None:
        """Stops what is still queued of the job."""
        if job.last is not None:
            self._end(job.last.id)

    def send(self, message: Message) -> None:
        if isinstance(message, Result):
            self._gather(message)
        elif isinstance(message, Failure):
            if isinstance(message.error, TransientError):
                self.router.avoid(message.host, _AVOID_SECONDS)
            self._end(message.id, message.error)
        elif isinstance(message, Notice):
            self._heed(message)

    def flush(self) -> None:
        pass

    def wants(self, request: RequestId) -> bool:
        return request in self._attempts

    def peer_lost(self, peer: str) -> None:
        self.router.stop_avoiding(peer)
        self.on_host_lost([self._running.pop(key) for key in list(self._running) if key[0] == peer])
        self._end_where(
            lambda attempt: peer in attempt.request.route, "A worker was lost during the request."
        )

    def _gather(self, result: Result) -> None:
        with self._lock:
            attempt = self._attempts.get(result.id)
            if attempt is None:
                return
            attempt.results.update(result.tensors)
            attempt.reports_left -= 1
            if attempt.reports_left:
                return
            self._remove(result.id)
        attempt.finish(attempt.results)

    def _heed(self, notice: Notice) -> None:
        host = notice.host
        match notice.event:
            case Event.RUNNING if attempt := self._attempts.get(notice.request):
                self._running[host, notice.request] = attempt.job
            case Event.RAN:
                self._running.pop((host, notice.request), None)
            case Event.AVOID_ME:
                self.router.avoid(host)
                self._end_where(lambda attempt: self._can_do_without(attempt, host), "A worker has stalled.")
            case Event.RESUMED:
                self.router.stop_avoiding(host)
            case Event.LINK_LOST:
                ends = {host, notice.peer}
                self._end_where(
                    lambda attempt: ends.issubset(attempt.request.route), "Two workers lost their link."
                )

    def _can_do_without(self, attempt: _Attempt, host: str) -> bool:
        """Only a first attempt is moved, or a merely long request would be chased from host to host."""
        request = attempt.request
        needed = [
            hosts for hosts, chosen in zip(attempt.replicas, request.route, strict=True) if chosen == host
        ]
        movable = not request.sequence and not request.id.attempt
        return movable and bool(needed) and all(map(self.router.has_healthy, needed))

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
        return attempt
