"""What was measured of a model's runs, on one clock."""

import threading
from collections.abc import Sequence
from typing import Any

from dinfer.runtime.telemetry.capture import Batch
from dinfer.runtime.telemetry.chrome_trace import chrome_trace
from dinfer.runtime.telemetry.recording import Recording, Worker
from dinfer.runtime.telemetry.spans import Span
from dinfer.runtime.telemetry.summary import summarize

MAX_SPANS = 500_000


class Profile:
    """What `Model.profile` yields. Counters are in it once the block has ended."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def to_json(self) -> dict[str, Any]:
        """Times by partition, queue, MemCopy and layer, and the counters' values, ready for `json.dump`."""
        return summarize(self._recorder.recording())

    def to_chrome_trace(self) -> dict[str, Any]:
        """Every span of every worker. Saved with `json.dump`, it opens in Perfetto."""
        return chrome_trace(self._recorder.recording())


class Recorder:
    """Gathers a profile, from any thread."""

    def __init__(self, model: str, backends: Sequence[str], layers: bool, start_ns: int) -> None:
        self.layers = layers
        self._model, self._backends, self._start_ns = model, backends, start_ns
        self._lock = threading.Lock()
        self._workers: dict[str, Worker] = {}
        self._spans: list[Span] = []
        self._batches: dict[str, Batch] = {}
        self._dropped_requests = 0

    def add_workers(self, workers: Sequence[Worker]) -> None:
        with self._lock:
            for worker in workers:
                self._workers.setdefault(worker.id, worker)

    def add_request(self, spans: Sequence[Span]) -> None:
        """A request is kept whole or not at all."""
        with self._lock:
            if len(self._spans) + len(spans) > MAX_SPANS:
                self._dropped_requests += 1
            else:
                self._spans += spans

    def add_capture(self, worker: str, batch: Batch) -> None:
        with self._lock:
            self._batches[worker] = batch

    def has_unknown_workers(self) -> bool:
        """Whether some spans are from a worker that it has not been told of."""
        with self._lock:
            return any(span.host not in self._workers for span in self._spans)

    def recording(self) -> Recording:
        with self._lock:
            spans, workers, batches = list(self._spans), dict(self._workers), dict(self._batches)
        for span in spans:
            if span.host not in workers:  # it came and went meanwhile
                workers[span.host] = Worker(span.host, "lost worker")

        def since_start(host: str, time_ns: int) -> int:
            return time_ns - (workers[host].clock_offset_ns if host in workers else 0) - self._start_ns

        def corrected(span: Span) -> Span:
            start, end = since_start(span.host, span.start_ns), since_start(span.host, span.end_ns)
            if span.kind != "memcopy":
                return span._replace(start_ns=start, end_ns=end)
            sent = since_start(span.source, span.sent_ns)
            return span._replace(start_ns=min(sent, end), end_ns=end, sent_ns=sent)

        return Recording(
            self._model,
            self._backends,
            workers,
            sorted(map(corrected, spans), key=lambda span: span.start_ns),
            {
                host: [
                    each._replace(time_ns=since_start(host, each.time_ns)) for each in batches[host].samples
                ]
                for host in workers
                if host in batches
            },
            self._dropped_requests,
            sum(batch.dropped for batch in batches.values()),
        )
