"""The driver: it picks a route for each request, starts it, and gathers the results."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dinfer.errors import Error, UnavailableError
from dinfer.graph import Array
from dinfer.runtime.caller import Caller, Outcome
from dinfer.runtime.messages import Cancel, Execute, Failure, Links, Message, Request, RequestId, Result
from dinfer.runtime.wiring import Wiring

Replicas = Sequence[Sequence[str]]
"""For each stage, the hosts that have its partitions."""


@dataclass(slots=True)
class _Pending:
    request: Request
    inputs: Mapping[str, Array]
    results: dict[str, Array]
    reports_left: int
    finish: Callable[[Outcome], None]


class Driver:
    def __init__(self, peer_id: str, links: Links) -> None:
        self._id = peer_id
        self._links = links
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pending: dict[RequestId, _Pending] = {}
        self._load: dict[str, int] = {}  # requests in flight, by each host on their routes

    @property
    def in_flight(self) -> int:
        return len(self._pending)

    def submit(
        self,
        model: Wiring,
        replicas: Replicas,
        inputs: Mapping[str, Array],
        outputs: tuple[str, ...],
        finish: Callable[[Outcome], None],
        deadline: float | None = None,
        sequence: str = "",
        caller: Caller | None = None,
    ) -> RequestId:
        """Starts a request with checked inputs. `finish` is called once, unless it is cancelled first."""
        request_id = RequestId(self._id, next(self._numbers))
        results = {}
        for name in outputs:  # those that no layer computes
            if name in inputs or name in model.constant_outputs:
                results[name] = (inputs[name] if name in inputs else model.constant_outputs[name]).copy()
        if not model.reports:
            finish(results)
            return request_id
        with self._lock:
            route = tuple([self._least_loaded(hosts, model, stage) for stage, hosts in enumerate(replicas)])
            for host in route:
                self._load[host] = self._load.get(host, 0) + 1
            request = Request(
                request_id,
                model.name,
                model.version,
                model.plan_id,
                route,
                outputs,
                deadline,
                0,
                sequence,
                "",
                caller,
            )
            self._pending[request_id] = _Pending(request, inputs, results, model.reports, finish)
        for stage, partition, names in model.feeds:
            if link := self._links.get(route[stage]):  # if it is lost, `peer_lost` fails the request
                link.send(Execute(request, partition, {name: inputs[name] for name in names}))
        return request_id

    def cancel(self, request_id: RequestId, error: Error | None = None) -> None:
        """Stops what is still queued of a request. With `error`, it is also finished with that."""
        with self._lock:
            pending = self._remove(request_id)
        if pending is None:
            return
        for host in set(pending.request.route):
            if link := self._links.get(host):
                link.send(Cancel(request_id))
        if error is not None:
            pending.finish(error)

    def send(self, message: Message) -> None:
        if isinstance(message, Result):
            with self._lock:
                pending = self._pending.get(message.id)
                if pending is None:
                    return
                pending.results.update(message.tensors)
                pending.reports_left -= 1
                if pending.reports_left:
                    return
                self._remove(message.id)
            pending.finish(pending.results)
        elif isinstance(message, Failure):
            self.cancel(message.id, message.error)

    def wants(self, request: RequestId) -> bool:
        return request in self._pending

    def peer_lost(self, peer: str) -> None:
        for request_id, pending in list(self._pending.items()):
            if peer in pending.request.route:
                stage = pending.request.route.index(peer)
                self.cancel(
                    request_id, UnavailableError(f"The worker of stage {stage} was lost during the request.")
                )

    def can_route(self, replicas: Replicas) -> bool:
        return all(any(host in self._links for host in hosts) for hosts in replicas)

    def _least_loaded(self, hosts: Sequence[str], model: Wiring, stage: int) -> str:
        best, least = None, 0
        for host in hosts:
            load = self._load.get(host, 0)
            if host in self._links and (best is None or load < least):
                best, least = host, load
        if best is None:
            raise UnavailableError(f"No worker of stage {stage} of {model.name!r} can be reached.")
        return best

    def _remove(self, request_id: RequestId) -> _Pending | None:
        pending = self._pending.pop(request_id, None)
        for host in pending.request.route if pending else ():
            self._load[host] -= 1
        return pending
