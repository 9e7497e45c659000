"""Triton's core series under its names, labels and units, so that its dashboards keep working."""

import re
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dinfer.serving.gateway.monitoring.readings import Reading
from dinfer.serving.gateway.monitoring.statistics import Statistics

_LABELS = ["model", "version"]
_COUNTERS: dict[str, tuple[str, Callable[[Statistics], int]]] = {
    "request_success": ("Requests answered", lambda totals: totals.successes),
    "count": ("Rows of the requests answered", lambda totals: totals.rows),
    "exec_count": ("Runs, each of a whole batch", lambda totals: totals.run_count),
    "request_duration_us": ("Time from request to answer", lambda totals: totals.success_ns // 1000),
    "queue_duration_us": ("Time in queues", lambda totals: totals.queue_ns // 1000),
    "compute_input_duration_us": ("Time reading inputs", lambda totals: totals.input_ns // 1000),
    "compute_infer_duration_us": ("Time in backends", lambda totals: totals.compute_ns // 1000),
    "compute_output_duration_us": ("Time writing outputs", lambda totals: totals.output_ns // 1000),
}
_REASONS = {
    "DEADLINE_EXCEEDED": "REJECTED",
    "RESOURCE_EXHAUSTED": "REJECTED",
    "CANCELLED": "CANCELED",
    "INTERNAL": "BACKEND",
}


def triton_families(reading: Reading) -> Iterator[Metric]:
    counters = {
        key: CounterMetricFamily(f"nv_inference_{key}", about, labels=_LABELS)
        for key, (about, _) in _COUNTERS.items()
    }
    failures = CounterMetricFamily(
        "nv_inference_request_failure",
        "Failed requests. REJECTED is a deadline or a limit.",
        labels=[*_LABELS, "reason"],
    )
    pending = GaugeMetricFamily("nv_inference_pending_request_count", "Requests that wait", labels=_LABELS)
    for labels, totals in reading.totals.items():
        for key, (_, read) in _COUNTERS.items():
            counters[key].add_metric(labels, read(totals))
        reasons = dict.fromkeys([*_REASONS.values(), "OTHER"], 0)
        for status, count in totals.failures.items():
            reasons[_REASONS.get(status, "OTHER")] += count
        for reason, count in reasons.items():
            failures.add_metric([*labels, reason], count)
    for model in reading.models:
        labels = model.status.name, model.status.version
        workers = sum(len(stage.workers) for stage in model.status.stages)
        pending.add_metric(labels, max(model.in_flight - workers * (model.status.max_batch or 1), 0))
    yield from (*counters.values(), failures, pending)


def with_triton_names(exposition: bytes) -> bytes:
    """The library ends each counter's name in `_total`, and Triton does not."""
    return re.sub(rb"(?m)^((?:# HELP |# TYPE )?nv_\w+)_total\b", rb"\1", exposition)
