"""A deployment's health, for Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dinfer.wire.address import check_port_is_free, join_address
from dinfer.wire.generated.control_pb2 import StatusReply


def serve_metrics(host: str, port: int, read_status: Callable[[], StatusReply]) -> str:
    """Gives the address. The figures are gathered at each scrape, so they cost a request nothing."""
    check_port_is_free(host, port)
    registry = CollectorRegistry()
    registry.register(_StatusCollector(read_status))
    return join_address(host, start_http_server(port, host, registry)[0].server_port)


class _StatusCollector(Collector):
    def __init__(self, read_status: Callable[[], StatusReply]) -> None:
        self._read_status = read_status

    def collect(self) -> Iterator[Metric]:
        status = self._read_status()
        gateway = status.gateway
        yield GaugeMetricFamily(
            "dinfer_requests_in_flight", "Taken and not yet answered", gateway.requests_in_flight
        )
        yield CounterMetricFamily("dinfer_retries", "Attempts after a request's first", gateway.retries)
        yield CounterMetricFamily("dinfer_overload_refusals", "Requests refused at once", gateway.refused)
        yield CounterMetricFamily("dinfer_worker_replacements", "Lost workers replaced", status.replacements)

        ready = GaugeMetricFamily("dinfer_model_ready", "Whether it takes requests", labels=["model"])
        for model in status.models:
            ready.add_metric([model.name], model.ready)
        up = GaugeMetricFamily("dinfer_worker_up", "Whether it answers", labels=["worker", "backend"])
        degraded = GaugeMetricFamily(
            "dinfer_partition_degraded",
            "Whether it runs on a fallback",
            labels=["model", "partition", "worker"],
        )
        for worker in status.workers:
            up.add_metric([worker.address, worker.info.backend], worker.reachable)
            for partition in worker.info.partitions:
                labels = [partition.key.model, str(partition.key.index), worker.address]
                degraded.add_metric(labels, bool(partition.degraded_to))
        yield from (ready, up, degraded)
