"""Joins the requests that wait for a busy model, and splits those that are too large for it."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dinfer.errors import DeadlineError, Error
from dinfer.gateway.catalogue import Offer
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.statistics import Statistics
from dinfer.graph import Array, Shape
from dinfer.runtime.driver import Job

Outputs = Mapping[str, Array]


@dataclass(slots=True, eq=False)
class _Waiting:
    job: Job
    rows: int
    row_shapes: Mapping[str, Shape]
    since_ns: int
    answer: asyncio.Future[Outputs | None]
    """None if its batch failed, and it has to run alone."""
    batch: "_Batch | None" = None


@dataclass(slots=True, eq=False)
class _Batch:
    members: Sequence[_Waiting]
    task: asyncio.Task[None]


def rows_of(inputs: Outputs) -> int:
    """0 unless every input has the same first dimension."""
    sizes = {array.shape[0] if array.ndim else 0 for array in inputs.values()}
    return sizes.pop() if len(sizes) == 1 else 0


class Batcher:
    """One batch is under way for each worker. So nothing waits while one is idle, unless there is a delay."""

    def __init__(self, offer: Offer, dispatcher: Dispatcher, statistics: Statistics) -> None:
        """For a model that is not batched, it is only a queue with a timeout: each request is a batch."""
        self._policy, self._joins = offer.policy, offer.batching
        self._most = (offer.batching and offer.policy.max_batch) or 1
        self._equal_sizes = offer.equal_sizes
        self._dispatcher, self._statistics = dispatcher, statistics
        self._waiting: list[_Waiting] = []
        self._slots, self._under_way = 1, 0
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, job: Job, workers: int, queue_timeout: float) -> Outputs:
        self._slots, rows = max(workers, 1), rows_of(job.inputs) if self._joins else 1
        joinable = not self._joins or (rows and self._is_covered(job))
        if joinable and rows > self._most:
            if any(array.size for array in job.inputs.values()):
                return await self._run_in_parts(job, rows, queue_timeout)
            joinable = rows = 0  # empty rows cost nothing to claim, and each part would cost a run
        if joinable and (self._waiting or self._under_way >= self._slots or self._policy.batch_delay):
            outputs = await self._wait(job, rows, queue_timeout)
            return await self._run_alone(job, rows) if outputs is None else outputs
        self._under_way += 1
        try:
            return await self._run_alone(job, rows)
        finally:
            self._ended()

    def _is_covered(self, job: Job) -> bool:
        """By the proof that rows are independent."""
        return not any(
            len({job.inputs[name].shape[axis] for name, axis in group}) > 1 for group in self._equal_sizes
        )

    async def _run_alone(self, job: Job, rows: int) -> Outputs:
        outputs = await self._dispatcher.run(job)
        self._statistics.ran(rows or 1, job.compute_ns)
        return outputs

    async def _wait(self, job: Job, rows: int, patience: float) -> Outputs | None:
        self._dispatcher.check(job)  # or a request that crashes workers would take batch after batch with it
        row_shapes = {name: array.shape[1:] for name, array in job.inputs.items()}
        entry = _Waiting(job, rows, row_shapes, time.monotonic_ns(), asyncio.Future())
        bisect.insort(self._waiting, entry, key=lambda each: (not each.job.priority, each.job.priority))
        self._launch()
        timer = patience and asyncio.get_running_loop().call_later(patience, self._expire, entry, patience)
        try:
            return await entry.answer
        except asyncio.CancelledError:
            if entry.batch is None:
                self._waiting = [other for other in self._waiting if other is not entry]
            elif all(member.answer.cancelled() for member in entry.batch.members):
                entry.batch.task.cancel()
            raise
        finally:
            entry.batch = None  # a cycle would keep its tensors until the next collection
            if timer:
                timer.cancel()

    def _expire(self, entry: _Waiting, seconds: float) -> None:
        """The queue's timeout is on the wait alone: a run may well take longer."""
        if entry.batch is None and not entry.answer.done():
            self._waiting.remove(entry)
            entry.answer.set_exception(DeadlineError(f"The queue's timeout of {seconds:g} s expired."))

    def _ended(self, _task: object = None) -> None:
        self._under_way -= 1
        if self._waiting:
            self._launch()

    def _launch(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._waiting and self._under_way < self._slots:
            members, ready = self._next_batch()
            waited = (time.monotonic_ns() - min(member.since_ns for member in members)) / 1e9
            if not ready and waited < self._policy.batch_delay:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(self._policy.batch_delay - waited, self._launch)
                return
            batch = _Batch(members, asyncio.create_task(self._run_joined(members)))
            batch.task.add_done_callback(self._ended)
            self._under_way += 1
            for member in members:
                member.batch = batch
            self._waiting = [entry for entry in self._waiting if entry.batch is None]

    def _next_batch(self) -> tuple[list[_Waiting], bool]:
        """The first that waits and those like it; and whether waiting for more would be no use."""
        first = self._waiting[0]
        members: list[_Waiting] = []
        rows = 0
        for entry in self._waiting:
            if entry.row_shapes == first.row_shapes:
                if rows + entry.rows > self._most:
                    return members, True
                members.append(entry)
                rows += entry.rows
        return members, rows == self._most or rows in self._policy.preferred_batches

    async def _run_joined(self, members: Sequence[_Waiting]) -> None:
        """It has one attempt. After any failure each request runs alone, and so meets only its own."""
        start_ns, ends = time.monotonic_ns(), list(itertools.accumulate(member.rows for member in members))
        answers: list[Outputs | None] = [None] * len(members)
        try:
            batch = _joined([member.job for member in members])
            outputs = await self._dispatcher.attempt(batch)
            if not isinstance(outputs, Error) and (not self._joins or rows_of(outputs) == ends[-1]):
                self._statistics.ran(ends[-1], batch.compute_ns)
                for index, (member, end) in enumerate(zip(members, ends, strict=True)):
                    job = member.job
                    job.queue_ns = start_ns - member.since_ns + batch.queue_ns
                    job.compute_ns, job.spans = batch.compute_ns, batch.spans
                    own = slice(end - member.rows, end) if self._joins else ...
                    answers[index] = {name: outputs[name][own] for name in job.outputs}
        except (Error, MemoryError):
            pass
        finally:
            for member, answer in zip(members, answers, strict=True):
                if not member.answer.done():
                    member.answer.set_result(answer)

    async def _run_in_parts(self, job: Job, rows: int, queue_timeout: float) -> Outputs:
        starts = iter(range(0, rows, self._most))
        parts: dict[int, Outputs] = {}

        async def run_parts() -> None:
            queue_ns = compute_ns = 0
            for start in starts:
                inputs = {name: array[start : start + self._most] for name, array in job.inputs.items()}
                part = replace(job, inputs=inputs, spans=[], crashed_attempts=set())
                outputs = await self.run(part, self._slots, queue_timeout)
                if rows_of(outputs) != rows_of(inputs):
                    raise ValueError("a part did not give one row for each of its own")
                parts[start] = {name: array.copy() for name, array in outputs.items()}  # ends their leases
                queue_ns, compute_ns = queue_ns + part.queue_ns, compute_ns + part.compute_ns
                job.spans += part.spans
            job.queue_ns, job.compute_ns = max(job.queue_ns, queue_ns), max(job.compute_ns, compute_ns)

        tasks = [asyncio.create_task(run_parts()) for _ in range(self._slots)]
        try:
            await asyncio.gather(*tasks)
            return {name: np.concatenate([parts[at][name] for at in sorted(parts)]) for name in job.outputs}
        except ValueError:  # the parts' answers cannot be put together
            return await self._run_alone(job, rows)
        finally:
            for task in tasks:
                task.cancel()


def _joined(jobs: Sequence[Job]) -> Job:
    first = jobs[0]
    deadlines = [job.deadline for job in jobs if job.deadline is not None]
    return Job(
        first.model,
        first.inputs
        if len(jobs) == 1
        else {name: np.concatenate([job.inputs[name] for job in jobs]) for name in first.inputs},
        tuple(dict.fromkeys(name for job in jobs for name in job.outputs)),
        max(deadlines) if len(deadlines) == len(jobs) else None,
        priority=first.priority,
        trace_context=next((job.trace_context for job in jobs if job.trace_context), ""),
    )
