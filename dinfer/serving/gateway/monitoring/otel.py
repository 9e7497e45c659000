"""Requests as OpenTelemetry traces. Workers' spans come back with the answer, so only a gateway exports."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from opentelemetry import trace
from opentelemetry.context.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dinfer.errors import UsageError
from dinfer.runtime.telemetry.spans import Span
from dinfer.serving.gateway.monitoring.tracing import PREFIX

logger = logging.getLogger(__name__)

_MOST_SPANS = 512  # of one request
_FLUSH_SECONDS = 1.5


class Tracer:
    def __init__(self, variables: Mapping[str, str], address_of: Callable[[str], str | None]) -> None:
        """The SDK reads its settings only from the environment. `address_of` is given a worker's id."""
        for key in [key for key in os.environ if key.startswith(PREFIX)]:
            del os.environ[key]
        os.environ.update(variables)
        logging.getLogger("opentelemetry.util.re").addFilter(_without_headers)
        ours = Resource.create({"service.name": "dinfer", "service.version": version("dinfer")})
        try:
            resource = ours.merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except Exception as error:
            raise UsageError(f"OpenTelemetry cannot use its OTEL_ variables: {error}") from None
        self._tracer = self._provider.get_tracer("dinfer", version("dinfer"))
        self._unsampled = TracerProvider(ALWAYS_OFF, resource, shutdown_on_exit=False).get_tracer("dinfer")
        self._propagator = TraceContextTextMapPropagator()
        self._address_of = address_of

    def begin(self, context: Sequence[str], start_ns: int, sampled: bool) -> trace.Span:
        """The request's own span. One that is not sampled only has ids, for the log."""
        carrier = dict(zip(("traceparent", "tracestate"), context, strict=True))
        parent = self._propagator.extract({key: value for key, value in carrier.items() if value}, Context())
        tracer = self._tracer if sampled else self._unsampled
        return tracer.start_span("infer", parent, trace.SpanKind.SERVER, start_time=start_ns)

    def end(self, span: trace.Span, fields: Mapping[str, Any], hops: Sequence[Span], end_ns: int) -> None:
        """`fields` are those of the request's line in the log."""
        if span.is_recording():
            if "version" in fields:  # or the model's name is only the client's word
                span.update_name(f"infer {fields['model']}")
            span.set_attributes({f"dinfer.{key}": value for key, value in fields.items()})
            if fields["status"] != "OK":
                span.set_status(trace.StatusCode.ERROR, fields.get("error"))
            self._add_hops(trace.set_span_in_context(span, Context()), hops)
        span.end(end_ns)

    def close(self) -> None:
        """A collector that is away must not hold the server up."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)

    def _add_hops(self, root: Context, hops: Sequence[Span]) -> None:
        attempts: dict[int, Context] = {}  # the latest so far, by request number: a large request has parts
        for hop in sorted(hops, key=attrgetter("start_ns"))[:_MOST_SPANS]:
            name, attributes = self._describe(hop)
            parent = root if hop.kind == "request" else attempts.get(hop.request, root)
            span = self._tracer.start_span(name, parent, attributes=attributes, start_time=hop.start_ns)
            span.end(hop.end_ns)
            if hop.kind == "request":
                attempts[hop.request] = trace.set_span_in_context(span, root)

    def _describe(self, hop: Span) -> tuple[str, dict[str, str | int]]:
        if hop.kind == "request":
            return "attempt", {"dinfer.model": hop.name}
        facts: dict[str, str | int | None] = {
            "partition": hop.partition,
            "worker": self._address_of(hop.host),
        }
        name = f"{hop.kind} {hop.partition}"
        if hop.kind == "memcopy":
            source = "gateway" if hop.source_partition is None else hop.source_partition
            name = f"copy {source} to {'gateway' if hop.partition is None else hop.partition}"
            facts |= {"tensor": hop.name, "bytes": hop.bytes, "way": hop.way}
        return name, {f"dinfer.{key}": value for key, value in facts.items() if value is not None}


def _without_headers(_record: logging.LogRecord) -> bool:
    """The SDK would quote a malformed header, which is where a collector's key goes."""
    logger.warning("An OTLP header is left out, since it is not NAME=VALUE.")
    return False
