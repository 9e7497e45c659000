"""A profile in Chrome's trace event format, which Perfetto opens."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dinfer.runtime.telemetry.recording import Recording
from dinfer.runtime.telemetry.spans import Span

VERSION = 1

# Times are microseconds as floats. Eighths are exact, so no rounding makes neighbours overlap.
_TICK_NS, _TICKS_PER_MICROSECOND = 125, 8
_TRACKS = {"request": "requests", "run": "runs", "profiler": "runs", "queue": "queue", "memcopy": "MemCopy"}
_TRACK_ORDER = tuple(dict.fromkeys(_TRACKS.values()))

Event = dict[str, Any]
_Place = tuple[str, int | None, int]
"""A host, a partition and a request."""


class _Slice(NamedTuple):
    span: Span
    pid: int
    tid: int
    start: int
    end: int


def chrome_trace(recording: Recording) -> dict[str, Any]:
    """Each worker is a process. Slices that would overlap without nesting get tracks of their own."""
    pids = {host: pid for pid, host in enumerate(recording.workers, start=1)}
    events = []
    for host, worker in recording.workers.items():
        where = f" ({worker.machine}, pid {worker.pid})" if worker.machine else ""
        events.append(_metadata("process_name", pids[host], 0, name=worker.name + where))
        events.append(_metadata("process_sort_index", pids[host], 0, sort_index=pids[host]))
    # A flow or a slice that starts before 0 is dropped, and an offset's error could put one there.
    firsts = [samples[0].time_ns for samples in recording.samples.values() if samples]
    origin = min([0, *firsts, *(span.start_ns for span in recording.spans[:1])])
    slices, names = _lay_out(recording.spans, pids, origin)
    hosts: defaultdict[_Place, list[_Slice]] = defaultdict(list)
    for each in slices:
        if each.span.kind in ("run", "request"):
            hosts[each.span.host, each.span.partition, each.span.request].append(each)
    timed = [
        *(_slice_event(each, recording) for each in (*slices, *_layers(recording.spans, hosts, origin))),
        *_flows(slices, hosts),
        *_counter_events(recording, pids, origin),
    ]
    return {
        # The sort is stable, so at one instant a run comes before its layers, and slices before flows.
        "traceEvents": [*events, *names, *sorted(timed, key=lambda event: event["ts"])],
        "displayTimeUnit": "ns",
        "otherData": {"format": "dinfer-trace", "version": VERSION, "model": recording.model},
    }


def _lay_out(spans: Sequence[Span], pids: Mapping[str, int], origin: int) -> tuple[list[_Slice], list[Event]]:
    """Each slice takes the first lane of its track that is free. Gives the lanes' names too."""
    groups: defaultdict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in spans:
        if span.kind in _TRACKS and not (span.kind == "profiler" and span.duration_ns < _TICK_NS):
            groups[pids[span.host], _TRACK_ORDER.index(_TRACKS[span.kind])].append(span)
    slices, names = [], []
    tids = itertools.count(len(pids) + 1)  # Perfetto takes a thread with a process's id for its main one
    for (pid, track), group in sorted(groups.items()):
        free: list[int] = []
        busy: list[tuple[int, int]] = []
        for span in group:
            start = _ticks(span.start_ns - origin)
            end = max(_ticks(span.end_ns - origin), start + 1)  # a flow needs an instant inside it
            while busy and busy[0][0] <= start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(tid := next(tids))
                name = _TRACK_ORDER[track] + (f" {len(busy) + 1}" if busy else "")
                names.append(_metadata("thread_name", pid, tid, name=name))
                names.append(_metadata("thread_sort_index", pid, tid, sort_index=tid))
            heapq.heappush(busy, (end, tid := heapq.heappop(free)))
            slices.append(_Slice(span, pid, tid, start, end))
    return slices, names


def _layers(spans: Sequence[Span], hosts: Mapping[_Place, list[_Slice]], origin: int) -> Iterator[_Slice]:
    """Each is kept inside its run and after its neighbour, whatever the engine said."""
    free_at: dict[_Slice, int] = {}
    for span in spans:
        start, end = _ticks(span.start_ns - origin), _ticks(span.end_ns - origin)
        if span.kind == "layer" and (
            run := _latest(hosts.get((span.host, span.partition, span.request)), end)
        ):
            start = max(start, free_at.get(run, run.start))
            if start < run.end:
                end = free_at[run] = min(max(end, start + 1), run.end)
                yield _Slice(span, run.pid, run.tid, start, end)


def _flows(slices: Sequence[_Slice], hosts: Mapping[_Place, list[_Slice]]) -> Iterator[Event]:
    """An arrow to each MemCopy, from the run or the request that sent the tensor."""
    for number, copy in enumerate(each for each in slices if each.span.kind == "memcopy"):
        span = copy.span
        if source := _latest(hosts.get((span.source, span.source_partition, span.request)), copy.start):
            leaves = max(source.start, min(source.end - 1, copy.start))
            flow = {"name": "MemCopy", "cat": "flow", "id": number + 1}
            if leaves < copy.end:
                yield flow | {"ph": "s", "pid": source.pid, "tid": source.tid, "ts": _time(leaves)}
                yield flow | {
                    "ph": "f",
                    "bp": "e",
                    "pid": copy.pid,
                    "tid": copy.tid,
                    "ts": _time(copy.end - 1),
                }


def _latest(attempts: Sequence[_Slice] | None, tick: int) -> _Slice | None:
    """The attempt that was the last to start by then, or else the first."""
    return (
        next((each for each in reversed(attempts) if each.start <= tick), attempts[0]) if attempts else None
    )


def _slice_event(each: _Slice, recording: Recording) -> Event:
    span = each.span
    details: dict[str, Any] = {"request": span.request}
    if span.partition is not None:
        details |= {"partition": span.partition, "backend": recording.backends[span.partition]}
    if span.kind == "layer":
        details["op"] = span.op
    if span.kind == "memcopy":
        details |= {"bytes": span.bytes, "way": span.way}
    name = {
        "run": f"partition {span.partition}",
        "queue": f"queued for partition {span.partition}",
        "profiler": "engine's profiler",
    }.get(span.kind, span.name)
    return {
        "ph": "X",
        "name": name,
        "cat": span.kind,
        "pid": each.pid,
        "tid": each.tid,
        "ts": _time(each.start),
        "dur": _time(each.end - each.start),
        "args": details,
    }


def _counter_events(recording: Recording, pids: Mapping[str, int], origin: int) -> Iterator[Event]:
    for host, samples in recording.samples.items():
        for sample in samples:
            for number, values in sample.values.items():
                counter = recording.workers[host].counters[number]
                series = {
                    f"core {core}" if len(values) > 1 else "value": scaled
                    for core, value in enumerate(values)
                    if math.isfinite(scaled := value * counter.multiplier)
                }
                name = f"{counter.category}: {counter.name}" + (f" ({counter.unit})" if counter.unit else "")
                time = _time(_ticks(sample.time_ns - origin))
                if series:
                    yield {"ph": "C", "name": name, "pid": pids[host], "ts": time, "args": series}


def _metadata(kind: str, pid: int, tid: int, **details: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": details}


def _ticks(nanoseconds: int) -> int:
    return nanoseconds // _TICK_NS


def _time(ticks: int) -> float:
    return ticks / _TICKS_PER_MICROSECOND
