"""Serves a worker's counters and timeline."""

import asyncio
from dataclasses import asdict
from typing import Any

import grpc

from dinfer.errors import Error, LimitError, UsageError, brief
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.telemetry.capture import Batch, Capture
from dinfer.runtime.wire.generated import telemetry_pb2 as pb
from dinfer.runtime.wire.spans import encode_spans

MAX_CAPTURES = 16
_REPORT_SECONDS = 0.05
_MOST_IN_A_REPLY = 1024  # well within a client's default limit on a message


class Captures:
    def __init__(self, host: PartitionHost) -> None:
        self.open = 0
        self._host = host

    async def directory(self) -> pb.CounterDirectory:
        counters = await asyncio.to_thread(lambda: self._host.counters.directory)
        return pb.CounterDirectory(
            counters=[pb.CounterInfo(id=number, **asdict(each)) for number, each in enumerate(counters)]
        )

    async def serve(self, context: Any) -> None:
        """Until the client has no more to say, or goes away."""
        if self.open >= MAX_CAPTURES:
            raise LimitError(f"This worker serves at most {MAX_CAPTURES} captures at once.")
        self.open += 1
        capture = Capture(self._host.counters, self._host.timeline)
        reading = asyncio.ensure_future(context.read())
        try:
            while True:
                await asyncio.wait([reading], timeout=_REPORT_SECONDS)
                if not reading.done():
                    await _report(capture.buffer.take(), context)
                elif (request := reading.result()) is grpc.aio.EOF:
                    break
                else:
                    refusal = await asyncio.to_thread(_apply, request, capture)
                    await _report(capture.buffer.take(), context)
                    await context.write(pb.CaptureReply(answer=pb.CaptureReply.Answer(refusal=refusal)))
                    reading = asyncio.ensure_future(context.read())
        finally:
            reading.cancel()
            try:
                await asyncio.shield(asyncio.to_thread(capture.close))
            finally:
                self.open -= 1
        await _report(capture.buffer.take(), context)


def _apply(request: pb.CaptureRequest, capture: Capture) -> str:
    """Gives the refusal, if there is one."""
    try:
        match request.WhichOneof("change"):
            case "counters":
                capture.select(request.counters.ids, request.counters.period_seconds)
            case "timeline":
                capture.switch_timeline(request.timeline.on, request.timeline.layers)
            case _:
                raise UsageError("A capture's request changes either its counters or its timeline.")
    except Error as error:
        return brief(error)
    return ""


async def _report(batch: Batch, context: Any) -> None:
    for start in range(0, max(len(batch.samples), len(batch.spans), bool(batch.dropped)), _MOST_IN_A_REPLY):
        part = slice(start, start + _MOST_IN_A_REPLY)
        reply = pb.CaptureReply(spans=encode_spans(batch.spans[part]), dropped=0 if start else batch.dropped)
        for time_ns, values in batch.samples[part]:
            reply.samples.add(
                time_ns=time_ns, values=[pb.Sample.Value(id=each, cores=values[each]) for each in values]
            )
        await context.write(reply)
