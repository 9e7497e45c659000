"""Admits a request, and runs it: alone, in a batch, or as a step of its sequence."""

import asyncio
import time
from collections.abc import Mapping

from dinfer.errors import DeadlineError
from dinfer.gateway.admission import Admission
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.models import Served
from dinfer.gateway.parameters import Step
from dinfer.gateway.sequences import Sequences
from dinfer.graph import Array
from dinfer.runtime.driver import Job


class Scheduler:
    def __init__(self, dispatcher: Dispatcher, admission: Admission, sequences: Sequences) -> None:
        self.admission, self.sequences = admission, sequences
        self._dispatcher = dispatcher

    def is_idle(self, plan_id: str) -> bool:
        return not self.admission.in_flight[plan_id] and not self.sequences.by_plan[plan_id]

    async def run_within(
        self, seconds: float, served: Served, job: Job, rows: int, step: Step | None, queue_timeout: float
    ) -> Mapping[str, Array]:
        """For a timeout of the request's own, which gRPC knows nothing of."""
        job.deadline = min(time.monotonic() + seconds, job.deadline or float("inf"))
        try:
            async with asyncio.timeout(seconds):
                return await self.run(served, job, rows, step, queue_timeout)
        except TimeoutError:
            raise DeadlineError(f"The request's timeout of {seconds:g} s expired.") from None

    async def run(
        self, served: Served, job: Job, rows: int, step: Step | None, queue_timeout: float
    ) -> Mapping[str, Array]:
        size = sum(array.nbytes for array in job.inputs.values())
        workers = sum(map(len, self._dispatcher.table.routes(job.model).replicas))
        policy = served.offer.policy
        at_once = workers * (policy.max_batch or 1) if served.offer.batching else workers
        # The wait that admission expects is that of the whole queue, which a priority of its own may pass.
        deadline = job.deadline if job.priority == policy.default_priority else None
        ticket = self.admission.enter(job.model.plan_id, size, at_once, deadline)
        typical = False
        try:
            if served.batcher is not None:
                outputs = await served.batcher.run(job, workers, queue_timeout)
            else:
                outputs = await (self.sequences.run(served, job, step) if step else self._dispatcher.run(job))
                served.statistics.ran(rows, job.compute_ns)
            typical = job.last is None or not job.last.id.attempt
            return outputs
        finally:
            self.admission.leave(ticket, typical)
