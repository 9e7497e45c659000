"""One inference, from a request of the protocol to its response, however it came."""

import asyncio
import time

from dinfer.errors import Error
from dinfer.gateway.batching import rows_of
from dinfer.gateway.inputs import decode_inputs
from dinfer.gateway.models import Models
from dinfer.gateway.outputs import encode_outputs, wanted_outputs
from dinfer.gateway.parameters import step_of, whole_number
from dinfer.gateway.regions import Regions
from dinfer.gateway.scheduler import Scheduler
from dinfer.runtime.driver import Job
from dinfer.wire.generated import inference_pb2 as pb

_LONGEST_TIMEOUT_SECONDS = 1e7


class Inference:
    def __init__(
        self, models: Models, scheduler: Scheduler, regions: Regions, max_request_bytes: int
    ) -> None:
        self._models, self._scheduler, self._regions = models, scheduler, regions
        self._max_request_bytes = max_request_bytes

    async def infer(self, request: pb.ModelInferRequest, deadline: float | None) -> pb.ModelInferResponse:
        """Nothing is awaited before the request is queued, so those of one stream keep their order."""
        start = time.monotonic_ns()
        name, version, parameters = request.model_name, request.model_version, request.parameters
        step = step_of(parameters) if parameters else None
        served = step and self._scheduler.sequences.model_of(name, version, step)
        served = served or self._models.find(name, version)
        model, policy = served.wiring, served.offer.policy
        try:
            inputs = decode_inputs(request, model.signature, self._regions, self._max_request_bytes)
            wanted = wanted_outputs(request, model.signature, self._regions)
            job = Job(model, inputs, tuple(output.tensor for output in wanted), deadline)
            job.priority, timeout = policy.default_priority, 0.0
            if parameters:
                job.priority = whole_number(parameters, "priority") or job.priority
                timeout = whole_number(parameters, "timeout") / 1e6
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
            encode_outputs(response, wanted, results, policy)
        except (Exception, asyncio.CancelledError) as error:
            served.statistics.failed(_code_of(error, deadline), time.monotonic_ns() - start)
            raise
        end = time.monotonic_ns()
        served.statistics.succeeded(job, rows, end - start, decoded - start, end - answered)
        return response


def _code_of(error: BaseException, deadline: float | None) -> str:
    if isinstance(error, asyncio.CancelledError):  # the client's clock runs out a moment before this one
        return (
            "DEADLINE_EXCEEDED"
            if deadline is not None and time.monotonic() > deadline - 0.01
            else "CANCELLED"
        )
    return error.code if isinstance(error, Error) else Error.code
