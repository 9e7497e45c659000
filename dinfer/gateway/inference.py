"""One inference, from a request of the protocol to its response, however it came."""

import asyncio
import time
from collections import Counter

from dinfer.errors import Error
from dinfer.gateway.forms import Submission
from dinfer.gateway.models import Models
from dinfer.gateway.regions import Regions
from dinfer.gateway.reply import Reply
from dinfer.gateway.request_log import Ended, Headers, RequestLog
from dinfer.gateway.scheduler import Scheduler
from dinfer.runtime.driver import Job

_LONGEST_TIMEOUT_SECONDS = 1e7


class Inference:
    def __init__(
        self, models: Models, scheduler: Scheduler, regions: Regions, log: RequestLog, max_request_bytes: int
    ) -> None:
        self._models, self._scheduler, self._regions = models, scheduler, regions
        self._log, self._tracer = log, log.tracer
        self._max_request_bytes = max_request_bytes
        self.unserved: Counter[str] = Counter()
        """The requests that failed before they had a model, by status."""

    def has_contract(self, name: str, version: str) -> bool:
        try:
            return self._models.find(name, version).offer.contract is not None
        except Error:  # the request will meet it again
            return False

    async def infer(self, submission: Submission, deadline: float | None, headers: Headers = tuple) -> Reply:
        """Nothing is awaited before the request is queued, so those of one stream keep their order."""
        start, (form, request_id, blobs) = time.monotonic_ns(), submission
        served = job = None
        span = self._tracer.begin(headers() or ()) if self._tracer else None
        try:
            step = form.step
            served = self._scheduler.sequences.model_of(form.name, form.version, step) if step else None
            served = served or self._models.find(form.name, form.version)
            terms, inputs = form.check(blobs, served, self._regions, self._max_request_bytes)
            job = Job(served.wiring, inputs, terms.outputs, deadline, priority=terms.priority)
            if span and self._tracer and span.is_recording():
                job.trace_context = self._tracer.traceparent(span)
            step, rows, decoded = step if served.wiring.stateful else None, terms.rows, time.monotonic_ns()
            if 0 < terms.timeout < _LONGEST_TIMEOUT_SECONDS:
                results = await self._scheduler.run_within(
                    terms.timeout, served, job, rows, step, terms.queue_timeout
                )
            else:
                results = await self._scheduler.run(served, job, rows, step, terms.queue_timeout)
            answered = time.monotonic_ns()
            reply = terms.reply(request_id, results)
        except (Exception, asyncio.CancelledError) as error:
            code, total_ns = _code_of(error, deadline), time.monotonic_ns() - start
            if served:
                served.statistics.failed(code, total_ns)
            else:
                self.unserved[code] += 1
            self._log.record(Ended(form.name, request_id, served, job, span, total_ns, code, error))
            raise
        end = time.monotonic_ns()
        served.statistics.succeeded(job, rows, end - start, decoded - start, end - answered)
        if self._log.wants_successes:
            self._log.record(Ended(form.name, request_id, served, job, span, end - start))
        return reply


def _code_of(error: BaseException, deadline: float | None) -> str:
    if isinstance(error, asyncio.CancelledError):  # the client's clock runs out a moment before this one
        return (
            "DEADLINE_EXCEEDED"
            if deadline is not None and time.monotonic() > deadline - 0.01
            else "CANCELLED"
        )
    return error.code if isinstance(error, Error) else Error.code
