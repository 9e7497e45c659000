"""Counts requests as they end. Times are those of `time.monotonic`."""

import asyncio
import time
from collections import Counter, defaultdict

from dinfer.errors import brief
from dinfer.tools.loadtest.latencies import Latencies
from dinfer.tools.loadtest.measurement import Measurement, Moment

_TICK_SECONDS = 0.02
_REFUSALS = ("INVALID_ARGUMENT", "INTERNAL")  # an engine may report inputs that do not suit it as either


class Recorder:
    """A request counts if any part of its life is after the warm-up, so no stall can hide at either end."""

    def __init__(self, start: float, end: float, unix_offset: float, moment_seconds: float) -> None:
        self.start, self.end = start, end
        self.seen_answers = self.seen_errors = 0  # for showing progress, so with the warm-up's
        self.seen_seconds = 0.0
        self.seen_refusals, self.last_refusal = 0, ""
        self._unix_offset, self._moment_seconds = unix_offset, moment_seconds
        self._succeeded = self._held_back = self._sent_freely = 0
        self._errors: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._latencies = Latencies()
        self._timeline: defaultdict[int, Moment] = defaultdict(Moment)
        self._cpu_share = self._lag_seconds = self._sent_late_seconds = 0.0

    def sent(self, due: float, now: float, was_held_back: bool) -> None:
        """For an open loop. Unless a request was held back, its being late is the generator's own fault."""
        if now < self.start:
            return
        if was_held_back:
            self._held_back += 1
        else:
            self._sent_freely += 1
            self._sent_late_seconds += now - due

    def answered(self, due: float, now: float) -> None:
        self.seen_answers += 1
        self.seen_seconds += now - due
        if now >= self.start:
            self._succeeded += 1
            self._time(due, now)
            if now <= self.end:
                self._moment(now).answers += 1

    def failed(self, due: float, now: float, status: str, text: str, count: int = 1) -> None:
        self.seen_errors += count
        if status in _REFUSALS:
            self.seen_refusals, self.last_refusal = self.seen_refusals + count, text
        if now >= self.start:
            if status not in self._errors:
                self._examples[status] = brief(text, 300) if text else ""
            self._errors[status] += count
            self._moment(due).errors += count
            # Quick refusals would flatter the latencies, and so would leaving out the longest waits.
            if status == "DEADLINE_EXCEEDED":
                self._time(due, now)

    async def watch_own_load(self) -> None:
        """Late timers show what CPU time cannot: a process that is throttled, or has to share its core."""
        await asyncio.sleep(self.start - time.monotonic())
        began, cpu_began, ticks = time.monotonic(), time.thread_time(), 0
        while time.monotonic() < self.end:
            await asyncio.sleep(_TICK_SECONDS)
            elapsed, ticks = time.monotonic() - began, ticks + 1
            self._cpu_share = (time.thread_time() - cpu_began) / elapsed
            self._lag_seconds = max(0.0, elapsed / ticks - _TICK_SECONDS)

    def measurement(self, now: float) -> Measurement:
        end = min(now, self.end)
        lag_seconds = max(self._lag_seconds, self._sent_late_seconds / max(1, self._sent_freely))
        return Measurement(
            windows=((self.start + self._unix_offset, end + self._unix_offset),) if end > self.start else (),
            succeeded=self._succeeded,
            errors=dict(self._errors),
            error_examples=self._examples,
            histogram=self._latencies.encode(),
            timeline=dict(self._timeline),
            held_back=self._held_back,
            cpu_share=round(self._cpu_share, 3),
            lag_ms=round(lag_seconds * 1000, 3),
        )

    def _time(self, due: float, now: float) -> None:
        self._latencies.record(now - due)
        moment, milliseconds = self._moment(due), (now - due) * 1000
        moment.timed += 1
        moment.total_ms += milliseconds
        moment.longest_ms = max(moment.longest_ms, milliseconds)

    def _moment(self, when: float) -> Moment:
        return self._timeline[int((max(when, self.start) + self._unix_offset) / self._moment_seconds)]
