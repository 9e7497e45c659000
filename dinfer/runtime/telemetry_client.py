"""Reads one worker's clock, counters and timeline."""

import threading
import time
from collections.abc import Collection
from queue import Empty, SimpleQueue

import grpc

from dinfer.backend import Counter
from dinfer.errors import BackendError, DeadlineError, Error, UnavailableError
from dinfer.runtime.telemetry.capture import Buffer, Sample
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated import telemetry_pb2 as pb
from dinfer.runtime.wire.spans import decode_spans
from dinfer.runtime.wire.tls import Tls

_CALL_SECONDS = 15.0
_CLOCK_READINGS = 9


class TelemetryClient:
    def __init__(self, address: str, token: str, tls: Tls | None = None) -> None:
        self._address, self._metadata = address, rpc.bearer(token)
        self._channel = rpc.worker_channel(address, tls)
        self._stub = rpc.Stub(self._channel, rpc.WORKLOAD_SERVICE)

    def clock_offset_ns(self) -> int:
        """How far its clock is ahead, by the quickest of some round trips. 0 if that is within the error."""
        trips = []
        with rpc.calling(self._address):
            for _ in range(_CLOCK_READINGS):
                sent = time.time_ns()
                there = self._stub.ReadClock(None, metadata=self._metadata, timeout=_CALL_SECONDS).time_ns
                error = (time.time_ns() - sent) // 2
                trips.append((error, there - sent - error))
        error, offset = min(trips)
        return offset if abs(offset) > error else 0

    def counters(self) -> list[Counter]:
        """By id."""
        with rpc.calling(self._address):
            listed = self._stub.ListCounters(None, metadata=self._metadata, timeout=_CALL_SECONDS).counters
        return [Counter(c.category, c.name, c.description, c.unit, c.multiplier, c.cores) for c in listed]

    def capture(self) -> "RemoteCapture":
        return RemoteCapture(self._stub, self._metadata, self._address)

    def close(self) -> None:
        self._channel.close()


class RemoteCapture:
    """A `Capture` on a worker. What that reports gathers in `buffer`."""

    def __init__(self, stub: rpc.Stub, metadata: rpc.Metadata, address: str) -> None:
        self.buffer = Buffer()
        self._address = address
        self._requests: SimpleQueue[pb.CaptureRequest | None] = SimpleQueue()
        self._answers: SimpleQueue[str] = SimpleQueue()
        self._ended: Error | None = None
        self._call = stub.Capture(iter(self._requests.get, None), metadata=metadata)
        self._reader = threading.Thread(target=self._read, name="dinfer-capture", daemon=True)
        self._reader.start()

    def select(self, ids: Collection[int], period_seconds: float) -> None:
        self._ask(
            pb.CaptureRequest(counters=pb.CaptureRequest.Counters(ids=ids, period_seconds=period_seconds))
        )

    def switch_timeline(self, on: bool, layers: bool = False) -> None:
        self._ask(pb.CaptureRequest(timeline=pb.CaptureRequest.Timeline(on=on, layers=layers)))

    def close(self) -> None:
        """Waits for the last of what was captured."""
        self._requests.put(None)
        self._reader.join(_CALL_SECONDS)
        self._call.cancel()

    def _ask(self, request: pb.CaptureRequest) -> None:
        self._requests.put(request)
        try:
            refusal = "" if self._ended else self._answers.get(timeout=_CALL_SECONDS)
        except Empty:
            self._call.cancel()  # or a late answer would be taken for the next request's
            raise DeadlineError(f"{self._address} did not answer within the timeout.") from None
        if self._ended:
            raise self._ended
        if refusal:
            raise BackendError(refusal)

    def _read(self) -> None:
        try:
            for reply in self._call:
                samples = [
                    Sample(each.time_ns, {value.id: tuple(value.cores) for value in each.values})
                    for each in reply.samples
                ]
                self.buffer.add(decode_spans(reply.spans), samples, reply.dropped)
                if reply.HasField("answer"):
                    self._answers.put(reply.answer.refusal)
            self._ended = UnavailableError(f"The capture on {self._address} has ended.")
        except grpc.RpcError as failure:
            self._ended = rpc.to_error(failure, self._address)
        self._answers.put("")
