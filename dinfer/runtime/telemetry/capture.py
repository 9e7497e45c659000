"""One client's capture on one host: counters that are read with a period, and the timeline."""

import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dinfer.errors import BackendError, brief
from dinfer.runtime.telemetry.counters import Counters, check_period
from dinfer.runtime.telemetry.spans import Span
from dinfer.runtime.telemetry.timeline import Timeline

logger = logging.getLogger(__name__)

MAX_BUFFERED = 1 << 16
_LAST_READING_SECONDS = 5.0


class Sample(NamedTuple):
    time_ns: int
    """Since 1970, on the host's clock."""
    values: Mapping[int, tuple[float, ...]]
    """By counter id, one for each core."""


@dataclass
class Batch:
    samples: list[Sample] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    dropped: int = 0
    """Samples and spans that found the buffer full, and readings that failed."""


class Buffer:
    """It holds up to MAX_BUFFERED samples, and as many spans, until they are taken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batch = Batch()

    def add(self, spans: Sequence[Span] = (), samples: Sequence[Sample] = (), dropped: int = 0) -> None:
        with self._lock:
            batch = self._batch
            batch.dropped += dropped
            if (
                len(batch.spans) + len(spans) > MAX_BUFFERED
                or len(batch.samples) + len(samples) > MAX_BUFFERED
            ):
                batch.dropped += len(spans) + len(samples)
            else:
                batch.spans += spans
                batch.samples += samples

    def take(self) -> Batch:
        with self._lock:
            batch, self._batch = self._batch, Batch()
        return batch


class Capture:
    def __init__(self, counters: Counters, timeline: Timeline) -> None:
        self.buffer = Buffer()
        self._counters, self._timeline = counters, timeline
        self._lock = threading.Lock()
        self._closed = self._warned = False
        self._sampler: tuple[threading.Thread, threading.Event] | None = None

    def select(self, ids: Collection[int], period_seconds: float) -> None:
        """Period 0 or no ids switches counters off. After a refusal, the earlier choice still holds."""
        chosen = sorted(set(ids)) if period_seconds else []
        if chosen:
            check_period(period_seconds)
        with self._lock:
            if self._closed:
                return
            if not chosen:
                self._switch_off()
                return
            self._counters.activate(self, chosen, period_seconds)
            self._stop_sampler()
            self._read(chosen)
            stop = threading.Event()
            thread = threading.Thread(
                target=self._sample, args=(chosen, period_seconds, stop), name="dinfer-counters", daemon=True
            )
            self._sampler = thread, stop
            thread.start()

    def switch_timeline(self, on: bool, layers: bool = False) -> None:
        with self._lock:
            self._timeline.switch(self.buffer.add, on and not self._closed, layers)

    def close(self) -> None:
        """What was captured stays in the buffer."""
        with self._lock:
            self._closed = True
            self._timeline.switch(self.buffer.add, on=False)
            self._switch_off()

    def _switch_off(self) -> None:
        self._stop_sampler()
        try:
            self._counters.activate(self, (), 0)
        except BackendError as error:
            logger.warning("Counters could not be switched off: %s", error)

    def _stop_sampler(self) -> None:
        if self._sampler:
            (thread, stop), self._sampler = self._sampler, None
            stop.set()
            thread.join(_LAST_READING_SECONDS)

    def _sample(self, ids: Sequence[int], period: float, stop: threading.Event) -> None:
        """It keeps to the beat, skips readings that it is too late for, and reads once more at the end."""
        start, stopped = time.monotonic(), False
        while not stopped:
            stopped = stop.wait(period - (time.monotonic() - start) % period)
            self._read(ids)

    def _read(self, ids: Sequence[int]) -> None:
        try:
            self.buffer.add(samples=[Sample(time.time_ns(), self._counters.read(ids))])
        except Exception as error:
            self.buffer.add(dropped=1)
            if not self._warned:
                self._warned = True
                logger.warning("Counters cannot be read: %s", brief(repr(error)))
