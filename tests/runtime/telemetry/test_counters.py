"""Counters and captures, with no process between."""

import pytest

from dinfer import _core
from dinfer.backend import BackendError, UsageError
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.telemetry.capture import MAX_BUFFERED, Buffer, Capture, Sample
from dinfer.runtime.telemetry.spans import Span
from dinfer_workers.backends.mock import MockBackend


class Listening(MockBackend):
    def __init__(self):
        super().__init__()
        self.heard = []

    def activate_counters(self, counters, period_seconds):
        super().activate_counters(counters, period_seconds)
        self.heard.append(([counter.name for counter in counters], period_seconds))


def captures(backend, count):
    host = PartitionHost("host", "npu", backend, _core.Links())
    return [Capture(host.counters, host.timeline) for _ in range(count)]


def test_the_backend_hears_what_all_clients_want_of_its_own_counters():
    first, second = captures(backend := Listening(), 2)
    first.select([0, 3], 1)
    first.select([0, 4], 2)
    second.select([6, 6], 1)
    with pytest.raises(BackendError, match="npu refused these counters"):
        first.select([4], 0.001)
    with pytest.raises(UsageError, match="npu has no counter 7; its ids are 0 to 6"):
        first.select([7], 1)
    second.close()
    second.select([5], 1)
    first.select([4], 0)
    assert backend.heard == [
        (["allocations"], 2),
        (["allocations", "busy"], 1),
        (["allocations"], 2),
        ([], 0),
    ]


def test_a_reading_that_fails_is_counted_and_reported_once(caplog):
    (capture,) = captures(backend := MockBackend(), 1)
    capture.select([4], 60)
    backend.counters = dict
    capture.select([5], 60)
    capture.close()
    batch = capture.buffer.take()
    assert ([sample.values for sample in batch.samples], batch.dropped) == ([{4: (0,)}], 3)
    assert caplog.text.count("Counters cannot be read") == 1


def test_a_full_buffer_counts_what_it_drops_until_it_is_emptied():
    buffer, span = Buffer(), Span("run", "m", "host", 0, 0, 0, 1)
    buffer.add([span] * MAX_BUFFERED, [Sample(0, {})] * MAX_BUFFERED)
    buffer.add([span] * 2)
    buffer.add(samples=[Sample(0, {})])
    batch = buffer.take()
    assert (len(batch.spans), len(batch.samples), batch.dropped) == (MAX_BUFFERED, MAX_BUFFERED, 3)
    buffer.add([span])
    assert buffer.take().spans == [span]
