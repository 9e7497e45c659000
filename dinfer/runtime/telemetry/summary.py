"""A profile as JSON: statistics of its spans, and its counters' values."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from dinfer.runtime.telemetry.recording import Recording
from dinfer.runtime.telemetry.spans import Span

FORMAT, VERSION = "dinfer-profile", 1

Key = TypeVar("Key", bound=Hashable)


def summarize(recording: Recording) -> dict[str, Any]:
    kinds = _grouped(recording.spans, lambda span: span.kind)
    places = _grouped(recording.spans, lambda span: (span.kind, span.partition))
    copies = _grouped(kinds["memcopy"], lambda s: (s.name, s.source_partition, s.partition, s.way))
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": recording.model,
        "workers": [
            {key: getattr(worker, key) for key in ("id", "name", "machine", "pid", "clock_offset_ns")}
            for worker in recording.workers.values()
        ],
        "requests": _times(kinds["request"]),
        "profiler_ms": sum(span.duration_ns for span in kinds["profiler"]) / 1e6,
        "partitions": [
            {
                "index": index,
                "backend": backend,
                "workers": list(dict.fromkeys(span.host for span in places["run", index])),
                "run": _times(places["run", index]),
                "queue": _times(places["queue", index]),
                "layers": [
                    {"name": name, "op": op, "time": _times(spans)}
                    for (name, op), spans in _grouped(
                        places["layer", index], lambda s: (s.name, s.op)
                    ).items()
                ],
            }
            for index, backend in enumerate(recording.backends)
        ],
        "memcopies": [
            {
                "tensor": tensor,
                "source": source,
                "destination": destination,
                "way": way,
                "total_bytes": sum(span.bytes for span in spans),
                "time": _times(spans),
            }
            for (tensor, source, destination, way), spans in copies.items()
        ],
        "counters": [
            {
                "worker": host,
                "id": number,
                **asdict(counter),
                "samples": [
                    {"ms": each.time_ns / 1e6, "values": list(map(_finite, each.values[number]))}
                    for each in samples
                    if number in each.values
                ],
            }
            for host, samples in recording.samples.items()
            for number, counter in enumerate(recording.workers[host].counters)
        ],
        "dropped": {"requests": recording.dropped_requests, "samples": recording.dropped_samples},
    }


def _grouped(spans: Iterable[Span], key: Callable[[Span], Key]) -> defaultdict[Key, list[Span]]:
    groups = defaultdict(list)
    for span in spans:
        groups[key(span)].append(span)
    return groups


def _times(spans: Sequence[Span]) -> dict[str, float | None]:
    ms = np.array([span.duration_ns for span in spans]) / 1e6
    figures = [ms.mean(), *np.percentile(ms, [50, 99, 100])] if spans else [math.nan] * 4
    named = zip(("mean_ms", "p50_ms", "p99_ms", "max_ms"), figures, strict=True)
    return {"count": len(spans), "total_ms": round(float(ms.sum()), 6)} | {
        name: _finite(round(float(value), 6)) for name, value in named
    }


def _finite(value: float) -> float | None:
    """JSON has no other numbers."""
    return value if math.isfinite(value) else None
