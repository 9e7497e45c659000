"""A line in the log for each request that fails, or for every one; and its trace, if traces are on."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from dinfer.errors import Error, InputError, brief
from dinfer.gateway.models import Served
from dinfer.runtime.driver import Job

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from dinfer.gateway.otel import Tracer

logger = logging.getLogger("dinfer.requests")

Headers = Callable[[], Iterable[tuple[str, Any]]]
"""It is called only while traces are on."""

# For each model and status. The failures beyond are counted in one line.
LINES_PER_WINDOW, WINDOW_SECONDS = 10, 10.0


class Ended(NamedTuple):
    model: str
    """As the request named it."""
    client_id: str
    served: Served | None
    """None if no such model is served."""
    job: Job | None
    """None if its tensors were refused."""
    span: "Span | None"
    total_ns: int
    status: str = "OK"
    error: BaseException | None = None


class RequestLog:
    def __init__(self, every_request: bool, tracer: "Tracer | None") -> None:
        self.tracer = tracer
        self.wants_successes = every_request or tracer is not None
        self._every_request = every_request
        self._failures: Counter[tuple[str, str]] = Counter()
        self._window_start = time.monotonic()

    def record(self, ended: Ended) -> None:
        logged = self._every_request or (ended.error is not None and self._has_room(ended))
        traced = ended.span is not None and ended.span.is_recording()
        if not logged and not traced:
            return
        fields = _fields(ended)
        if self.tracer is not None and ended.span is not None:
            self.tracer.end(ended.span, fields, ended.job.spans if ended.job else ())
            if (context := ended.span.get_span_context()).is_valid:
                fields |= {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
        if logged:
            level = logging.INFO if ended.error is None else logging.WARNING
            logger.log(level, "%s", _sentence(fields), extra={"fields": fields})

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
        key = ended.served.wiring.name if ended.served else "", ended.status
        self._failures[key] += 1
        return self._failures[key] <= LINES_PER_WINDOW


def _fields(ended: Ended) -> dict[str, Any]:
    job = ended.job
    fields = {
        "request_id": secrets.token_hex(8),
        "client_request_id": ended.client_id[:200] or None,
        "model": ended.model[:200],
        "version": ended.served and ended.served.wiring.version,
        "status": ended.status,
        "duration_ms": round(ended.total_ns / 1e6, 3),
    }
    if job is not None and ended.error is None:
        fields |= {"queue_ms": round(job.queue_ns / 1e6, 3), "compute_ms": round(job.compute_ns / 1e6, 3)}
    if job is not None and job.last is not None and job.last.id.attempt:
        fields["retries"] = job.last.id.attempt
    fields["error"] = _without_values(ended)
    return {key: value for key, value in fields.items() if value is not None}


def _sentence(fields: dict[str, Any]) -> str:
    """For a handler that shows no fields."""
    ids = [f"id {fields['client_request_id']!r}"] if "client_request_id" in fields else []
    ids += [f"trace {fields['trace_id']}"] if "trace_id" in fields else []
    request = fields["request_id"] + (f" ({', '.join(ids)})" if ids else "")
    model = f"{fields['model']!r} {fields.get('version', '')}".rstrip()
    outcome = f"{fields['status']} in {fields['duration_ms']:.1f} ms. {fields.get('error', '')}"
    return f"Request {request} to {model}: {outcome}".rstrip()


def _without_values(ended: Ended) -> str | None:
    """The client is told which of its values is wrong, as an engine's own words may say. The log is not."""
    error, job = ended.error, ended.job
    if not isinstance(error, Error):
        return type(error).__name__ if isinstance(error, Exception) else None
    if error.code != InputError.code:
        return brief(error, 600)
    if job is not None and (job.last is not None or (ended.served and ended.served.batcher)):
        return "The model refused the request's values."
    return brief(error, 600).partition(": ")[0]
