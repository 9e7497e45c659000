"""A line in the log for each request that fails, or for every one; and its trace, if traces are on."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dinfer.errors import InputError, brief
from dinfer.runtime.telemetry.spans import Span

if TYPE_CHECKING:
    from dinfer.serving.gateway.monitoring.otel import Tracer

logger = logging.getLogger("dinfer.requests")

# For each model and status. The failures beyond are counted in one line.
LINES_PER_WINDOW, WINDOW_SECONDS = 10, 10.0


class Ended(NamedTuple):
    """A request, as the core reports it."""

    model: str
    """As the request named it."""
    client_id: str
    version: str | None
    """None if no such model is served."""
    trace_context: Sequence[str]
    """Its headers `traceparent` and `tracestate`."""
    start_ns: int
    total_ns: int
    status: str
    error: str
    attempts: int
    queue_ns: int
    compute_ns: int
    spans: Sequence[Span]
    traced: bool


class RequestLog:
    def __init__(self, every_request: bool, tracer: "Tracer | None") -> None:
        self.tracer = tracer
        self._every_request = every_request
        self._failures: Counter[tuple[str, str]] = Counter()
        self._window_start = time.monotonic()

    def record(self, ended: Ended) -> None:
        failed, end_ns = ended.status != "OK", ended.start_ns + ended.total_ns
        logged = self._every_request or (failed and self._has_room(ended))
        if not logged and not ended.traced:
            return
        fields = _fields(ended)
        if self.tracer is not None:
            span = self.tracer.begin(ended.trace_context, ended.start_ns, ended.traced)
            self.tracer.end(span, fields, ended.spans, end_ns)
            if (context := span.get_span_context()).is_valid:
                fields |= {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
        if logged:
            level, extra = logging.WARNING if failed else logging.INFO, {"fields": fields}
            record = logger.makeRecord(logger.name, level, "", 0, _sentence(fields), (), None, extra=extra)
            record.created, record.msecs = (
                end_ns / 1e9,
                end_ns // 1_000_000 % 1000,
            )  # it is written a little later
            logger.handle(record)

    def tick(self, closing: bool = False) -> None:
        if not closing and time.monotonic() - self._window_start < WINDOW_SECONDS:
            return
        for (model, status), count in self._failures.items():
            if count > LINES_PER_WINDOW:
                fields = {"model": model, "status": status, "count": count - LINES_PER_WINDOW}
                text = "%(count)d more requests to %(model)r failed with %(status)s."
                logger.warning(text, fields, extra={"fields": fields})
        self._failures.clear()
        self._window_start = time.monotonic()

    def _has_room(self, ended: Ended) -> bool:
        key = ended.model if ended.version else "", ended.status
        self._failures[key] += 1
        return self._failures[key] <= LINES_PER_WINDOW


def _fields(ended: Ended) -> dict[str, Any]:
    fields = {
        "request_id": secrets.token_hex(8),
        "client_request_id": ended.client_id or None,
        "model": ended.model,
        "version": ended.version,
        "status": ended.status,
        "duration_ms": round(ended.total_ns / 1e6, 3),
    }
    if ended.status == "OK":
        fields |= {"queue_ms": round(ended.queue_ns / 1e6, 3), "compute_ms": round(ended.compute_ns / 1e6, 3)}
    if ended.attempts > 1:
        fields["retries"] = ended.attempts - 1
    fields["error"] = without_values(ended.status, ended.error, ended.attempts > 0) if ended.error else None
    return {key: value for key, value in fields.items() if value is not None}


def _sentence(fields: dict[str, Any]) -> str:
    """For a handler that shows no fields."""
    ids = [f"id {fields['client_request_id']!r}"] if "client_request_id" in fields else []
    ids += [f"trace {fields['trace_id']}"] if "trace_id" in fields else []
    request = fields["request_id"] + (f" ({', '.join(ids)})" if ids else "")
    model = f"{fields['model']!r} {fields.get('version', '')}".rstrip()
    outcome = f"{fields['status']} in {fields['duration_ms']:.1f} ms. {fields.get('error', '')}"
    return f"Request {request} to {model}: {outcome}".rstrip()


def without_values(status: str, error: str, has_run: bool) -> str:
    """The client is told which of its values is wrong, as an engine's own words may say. The log is not."""
    if status != InputError.code:
        return brief(error, 600) if error else ""
    if has_run:
        return "The model refused the request's values."
    return brief(error, 600).partition(": ")[0]
