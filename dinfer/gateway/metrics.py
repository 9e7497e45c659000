"""A deployment's health, for Prometheus."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dinfer.gateway.control import ControlService
from dinfer.gateway.http import Route
from dinfer.wire.generated.control_pb2 import StatusReply, StatusRequest


def metrics_route(control: ControlService) -> Route:
    """The figures are gathered at each scrape, so they cost a request nothing."""

    async def scrape(_request: web.Request) -> web.Response:
        collector = _StatusCollector(await control.status(StatusRequest(), None))
        return web.Response(body=generate_latest(collector), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return Route("GET", "/metrics", "Metrics", scrape)


class _StatusCollector(Collector):
    def __init__(self, status: StatusReply) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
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
