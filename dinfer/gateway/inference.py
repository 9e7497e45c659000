"""One inference, from a request of the protocol to its response, however it came."""

import asyncio
import time
from collections import Counter

from dinfer.errors import Error
from dinfer.gateway.batching import rows_of
from dinfer.gateway.inputs import decode_inputs
from dinfer.gateway.models import Models
from dinfer.gateway.outputs import encode_outputs, wanted_outputs
from dinfer.gateway.parameters import step_of, whole_number
from dinfer.gateway.raw_request import Blobs
from dinfer.gateway.regions import Regions
from dinfer.gateway.reply import Reply
from dinfer.gateway.request_log import Ended, Headers, RequestLog
from dinfer.gateway.scheduler import Scheduler
from dinfer.runtime.driver import Job
from dinfer.wire.generated import inference_pb2 as pb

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

    async def infer(
        self, request: pb.ModelInferRequest, blobs: Blobs, deadline: float | None, headers: Headers = tuple
    ) -> Reply:
        """Nothing is awaited before the request is queued, so those of one stream keep their order."""
        start = time.monotonic_ns()
        name, version, parameters = request.model_name, request.model_version, request.parameters
        served = job = None
        span = self._tracer.begin(headers() or ()) if self._tracer else None
        try:
            step = step_of(parameters) if parameters else None
            served = self._scheduler.sequences.model_of(name, version, step) if step else None
            served = served or self._models.find(name, version)
            model, policy = served.wiring, served.offer.policy
            inputs = decode_inputs(request, blobs, model.signature, self._regions, self._max_request_bytes)
            wanted = wanted_outputs(request, model.signature, self._regions)
            job = Job(model, inputs, tuple(output.tensor for output in wanted), deadline)
            job.priority, timeout = policy.default_priority, 0.0
            if parameters:
                job.priority = whole_number(parameters, "priority") or job.priority
                timeout = whole_number(parameters, "timeout") / 1e6
            if span and self._tracer and span.is_recording():
                job.trace_context = self._tracer.traceparent(span)
            rows = (policy.max_batch and rows_of(inputs)) or 1
            step = step if model.stateful else None
            decoded = time.monotonic_ns()
            if timeout and timeout < _LONGEST_TIMEOUT_SECONDS:
                results = await self._scheduler.run_within(timeout, served, job, rows, step)
            else:
                results = await self._scheduler.run(served, job, rows, step)
            answered = time.monotonic_ns()
            response = pb.ModelInferResponse(
                model_name=model.name, model_version=model.version, id=request.id
            )
            reply = encode_outputs(response, wanted, results, policy)
        except (Exception, asyncio.CancelledError) as error:
            code, total_ns = _code_of(error, deadline), time.monotonic_ns() - start
            if served:
                served.statistics.failed(code, total_ns)
            else:
                self.unserved[code] += 1
            self._log.record(Ended(request, served, job, span, total_ns, code, error))
            raise
        end = time.monotonic_ns()
        served.statistics.succeeded(job, rows, end - start, decoded - start, end - answered)
        if self._log.wants_successes:
            self._log.record(Ended(request, served, job, span, end - start))
        return reply


def _code_of(error: BaseException, deadline: float | None) -> str:
    if isinstance(error, asyncio.CancelledError):  # the client's clock runs out a moment before this one
        return (
            "DEADLINE_EXCEEDED"
            if deadline is not None and time.monotonic() > deadline - 0.01
            else "CANCELLED"
        )
    return error.code if isinstance(error, Error) else Error.code
