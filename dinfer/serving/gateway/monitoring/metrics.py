"""Prometheus metrics. They are gathered at each scrape, so they cost a request next to nothing."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dinfer._core import LATENCY_BOUNDS_NS
from dinfer.runtime.wire.generated.control_pb2 import StatusReply
from dinfer.serving.gateway.http import Request, Response, Route
from dinfer.serving.gateway.monitoring.model_metrics import ModelMetrics
from dinfer.serving.gateway.monitoring.readings import Reading
from dinfer.serving.gateway.monitoring.triton_metrics import triton_families, with_triton_names

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MODEL = ["model", "version"]
_BATCH_BOUNDS = [2**power for power in range(11)]

_MODEL_SECONDS = {
    "queue_ns": ("dinfer_queue_seconds", "Time that answered requests spent in queues"),
    "compute_ns": ("dinfer_compute_seconds", "Time that answered requests spent in backends"),
}


class _Total(NamedTuple):
    name: str
    help: str
    unit: float = 1.0


_PARTITION_TOTALS = {
    "runs": _Total("dinfer_partition_runs", "Runs, including warm-ups and failures"),
    "failures": _Total("dinfer_partition_failures", "Runs that failed"),
    "queue_ns": _Total("dinfer_partition_queue_seconds", "Time that runs waited for the worker", 1e9),
    "compute_ns": _Total("dinfer_partition_compute_seconds", "Time that runs spent in the backend", 1e9),
    "boundary_bytes": _Total("dinfer_partition_boundary_bytes", "Bytes received from other partitions"),
}

_STREAM_FIGURES = {
    "running": (GaugeMetricFamily, "dinfer_streams_running", "Texts that are being generated"),
    "waiting": (GaugeMetricFamily, "dinfer_streams_waiting", "Texts that wait for room in the cache"),
    "cached_tokens": (GaugeMetricFamily, "dinfer_cache_tokens", "Tokens in the running streams' caches"),
    "cached_bytes": (GaugeMetricFamily, "dinfer_cache_bytes", "Size of those caches, over all stages"),
    "prompt_tokens": (CounterMetricFamily, "dinfer_prompt_tokens", "Tokens read from prompts"),
    "generated_tokens": (CounterMetricFamily, "dinfer_generated_tokens", "Tokens generated, without replays"),
}
_STREAM_HISTOGRAMS = {
    "first_token_seconds": ("dinfer_time_to_first_token_seconds", "Time to the first token, with any wait"),
    "tokens_per_second": (
        "dinfer_stream_tokens_per_second",
        "Pace of each finished stream after its first token",
    ),
}


def metrics_route(read: Callable[[], Awaitable[Reading]]) -> Route:
    of_models = ModelMetrics()

    async def scrape(_request: Request) -> Response:
        reading = await read()
        text = await asyncio.to_thread(lambda: _exposition(reading) + of_models.exposition(reading.status))
        return Response(text, _CONTENT_TYPE)

    return Route("GET", "/metrics", "Metrics", scrape)


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def own_families(reading: Reading) -> Iterator[Metric]:
    """All of them, even with no samples, since the reference is made from their names and help."""
    return itertools.chain(
        _server(reading), _models(reading), _streams(reading), _partitions(reading), _workers(reading.status)
    )


def _exposition(reading: Reading) -> bytes:
    own, triton = (generate_latest(_Families(of(reading))) for of in (own_families, triton_families))
    return own + with_triton_names(triton)


def _server(reading: Reading) -> Iterator[Metric]:
    gateway, replacements = reading.status.gateway, reading.status.replacements
    yield GaugeMetricFamily(
        "dinfer_requests_in_flight", "Requests not yet answered", gateway.requests_in_flight
    )
    yield CounterMetricFamily("dinfer_retries", "Attempts after a request's first", gateway.retries)
    yield CounterMetricFamily("dinfer_overload_refusals", "Requests refused for overload", gateway.refused)
    yield CounterMetricFamily("dinfer_worker_replacements", "Lost workers replaced", replacements)


def _models(reading: Reading) -> Iterator[Metric]:
    readiness: dict[tuple[str, str], bool] = {}
    for entry in reading.status.models:  # a version that serves may also have new files that failed
        readiness.setdefault((entry.name, entry.version), entry.ready)
    ready = GaugeMetricFamily("dinfer_model_ready", "1 if the model takes requests", labels=_MODEL)
    for labels, is_ready in readiness.items():
        ready.add_metric(labels, is_ready)
    failed = GaugeMetricFamily(
        "dinfer_model_load_failed", "1 if its latest files did not load", labels=_MODEL
    )
    for absence in reading.failed_loads:
        failed.add_metric(absence[:2], 1)

    requests = CounterMetricFamily(
        "dinfer_requests", "Requests by gRPC status, also over REST", labels=[*_MODEL, "status"]
    )
    for status, count in reading.unserved.items():
        requests.add_metric(["", "", status], count)
    latency = HistogramMetricFamily(
        "dinfer_request_duration_seconds", "Latency of answered requests", labels=_MODEL
    )
    batches = HistogramMetricFamily("dinfer_batch_size", "Rows in each run", labels=_MODEL)
    sequences = GaugeMetricFamily("dinfer_sequences", "Open sequences", labels=_MODEL)
    seconds = {field: CounterMetricFamily(*about, labels=_MODEL) for field, about in _MODEL_SECONDS.items()}
    failing = GaugeMetricFamily("dinfer_model_failing", "1 if its recent requests fail", labels=_MODEL)
    for model in reading.models:
        labels = model.status.name, model.status.version
        sequences.add_metric(labels, model.status.sequences)
        failing.add_metric(labels, model.status.failing)
    for labels, totals in reading.totals.items():
        for status, count in {"OK": totals.successes, **totals.failures}.items():
            requests.add_metric([*labels, status], count)
        bounds = [bound / 1e9 for bound in LATENCY_BOUNDS_NS]
        latency.add_metric(labels, _cumulative(bounds, totals.latencies), totals.success_ns / 1e9)
        batches.add_metric(labels, *_batch_sizes(totals.runs))
        for field, family in seconds.items():
            family.add_metric(labels, getattr(totals, field) / 1e9)
    yield from (ready, failing, failed, requests, latency, *seconds.values(), batches, sequences)


def _streams(reading: Reading) -> Iterator[Metric]:
    models = [model for model in reading.models if model.streams]
    for field, (kind, name, text) in _STREAM_FIGURES.items():
        family = kind(name, text, labels=_MODEL)
        for model in models:
            family.add_metric(
                (model.status.name, model.status.version), getattr(model.status.generation, field)
            )
        yield family
    for field, (name, text) in _STREAM_HISTOGRAMS.items():
        histogram = HistogramMetricFamily(name, text, labels=_MODEL)
        for model in models:
            bounds, counts, total = getattr(model.streams, field)
            histogram.add_metric(
                (model.status.name, model.status.version), _cumulative(bounds, counts), total
            )
        yield histogram


def _batch_sizes(runs: Mapping[int, int]) -> tuple[list[tuple[str, float]], int]:
    counts = [0] * (len(_BATCH_BOUNDS) + 1)
    for rows, count in runs.items():
        counts[min((rows - 1).bit_length(), len(_BATCH_BOUNDS))] += count
    return _cumulative(_BATCH_BOUNDS, counts), sum(rows * count for rows, count in runs.items())


def _cumulative(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(names, itertools.accumulate(counts), strict=True))


def _partitions(reading: Reading) -> Iterator[Metric]:
    """Of the plans on offer. One that drains may have the same labels as its successor."""
    names = [*_MODEL, "partition", "worker"]
    totals = {
        field: CounterMetricFamily(total.name, total.help, labels=names)
        for field, total in _PARTITION_TOTALS.items()
    }
    degraded = GaugeMetricFamily("dinfer_partition_degraded", "1 if it runs on a fallback", labels=names)
    offered = {model.offer.plan_id for model in reading.models}
    for worker in reading.status.workers:
        for partition in worker.info.partitions if worker.reachable else ():
            if (key := partition.key).plan_id in offered:
                labels = [key.model, key.version, str(key.index), worker.address]
                degraded.add_metric(labels, bool(partition.degraded_to))
                for field, family in totals.items():
                    family.add_metric(labels, getattr(partition, field) / _PARTITION_TOTALS[field].unit)
    yield from (*totals.values(), degraded)


def _workers(status: StatusReply) -> Iterator[Metric]:
    names = ["worker", "backend"]
    up = GaugeMetricFamily("dinfer_worker_up", "1 if the worker answers", labels=names)
    queued = GaugeMetricFamily("dinfer_worker_queued", "Runs that wait for inputs or a turn", labels=names)
    sent = CounterMetricFamily(
        "dinfer_worker_tensors_sent", "Tensors sent, by how they travelled", labels=[*names, "way"]
    )
    weights = CounterMetricFamily(
        "dinfer_worker_weight_bytes_received", "Bytes of weights that loads have sent it", labels=names
    )
    cpu = CounterMetricFamily("dinfer_worker_cpu_seconds", "CPU time, with its child processes", labels=names)
    memory = GaugeMetricFamily(
        "dinfer_worker_memory_bytes", "Resident memory, with its child processes", labels=names
    )
    counters = GaugeMetricFamily(
        "dinfer_backend_counter",
        "A counter that the backend declares",
        labels=[*names, "category", "name", "core"],
    )
    for worker in status.workers:
        info, labels = worker.info, [worker.address, worker.info.backend]
        up.add_metric(labels, worker.reachable)
        if worker.reachable:  # or its figures are old ones, and counters would run backwards
            queued.add_metric(labels, info.queued)
            cpu.add_metric(labels, info.usage.cpu_seconds)
            memory.add_metric(labels, info.usage.memory_bytes)
            weights.add_metric(labels, info.weight_bytes_received)
            for way, count in sorted(info.handles_sent.items()):
                sent.add_metric([*labels, way], count)
            for counter in info.counters:
                for core, value in enumerate(counter.values):
                    counters.add_metric([*labels, counter.category, counter.name, str(core)], value)
    yield from (up, queued, cpu, memory, sent, weights, counters)
