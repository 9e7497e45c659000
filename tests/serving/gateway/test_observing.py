"""When traces are on, what the request log holds back, and what the gateway's actor must be like."""

import inspect
import logging
import os
import sys
import time
from unittest import mock

import pytest

from dinfer.errors import InputError, NotFoundError, UsageError
from dinfer.serving.gateway import outbox
from dinfer.serving.gateway.monitoring.request_log import LINES_PER_WINDOW, Ended, RequestLog
from dinfer.serving.gateway.monitoring.tracing import sampling_of, trace_variables
from dinfer.serving.gateway.server import Gateway
from tests.support.collector import collecting
from tests.support.processes import wait_until

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ, {k: v for k, v in os.environ.items() if "OTEL_" not in k}, clear=True):
        yield


@pytest.mark.parametrize(
    ("variables", "on"),
    [
        ({"OTEL_SERVICE_NAME": "shop", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": " "}, False),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "True"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (ENDPOINT, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"}, True),
    ],
)
def test_traces_are_on_only_with_an_endpoint(variables, on):
    os.environ.update(variables)
    assert trace_variables() == (variables if on else {})


def test_a_missing_extra_and_another_protocol_are_explained(monkeypatch):
    os.environ.update(ENDPOINT)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(UsageError, match=r"pip install 'dinfer\[otel\]'"):
        trace_variables()
    os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    with pytest.raises(UsageError, match="only by OTLP over gRPC"):
        trace_variables()


@pytest.mark.parametrize("argument", [None, "0", "0.25", "2", "nan", "some"])
@pytest.mark.parametrize("root", ["always_on", "always_off", "TraceIdRatio", "unknown"])
@pytest.mark.parametrize("prefix", ["", "parentbased_"])
def test_the_shares_that_are_sampled_are_the_sdk_s(prefix, root, argument):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    variables = {"OTEL_TRACES_SAMPLER": prefix + root} | (
        {"OTEL_TRACES_SAMPLER_ARG": argument} if argument else {}
    )
    os.environ.update(variables)
    sampler = TracerProvider(shutdown_on_exit=False).sampler

    def share(flags):
        parent = (
            trace.INVALID_SPAN_CONTEXT
            if flags is None
            else trace.SpanContext(1, 1, True, trace.TraceFlags(flags))
        )
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        return sum(sampler.should_sample(context, n << 61, "").decision.is_sampled() for n in range(8)) / 8

    assert sampling_of(variables) == (share(None), share(1), share(0))


def failed(error, model="m", traced=False):
    return Ended(model, "", None, ("", ""), time.time_ns(), 1000, error.code, str(error), 0, 0, 0, (), traced)


def test_only_sampled_requests_are_exported_and_an_older_environment_is_forgotten():
    from dinfer.serving.gateway.monitoring.otel import Tracer

    os.environ["OTEL_SERVICE_NAME"] = "older"  # as its Ray's might have
    with collecting() as collector:
        tracer = Tracer({"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}, lambda _worker: None)
        for traced in (False, True):
            RequestLog(False, tracer).record(failed(NotFoundError("No."), traced=traced))
        tracer.close()
        (span,) = wait_until(lambda: collector.spans)
    assert (span.name, span.parent, span.failed) == ("infer", "", True)
    assert span.resource["service.name"] == "dinfer"


def test_a_flood_of_failures_is_counted_and_hides_no_other_kind(caplog):
    log = RequestLog(every_request=False, tracer=None)
    for number in range(500):
        log.record(failed(NotFoundError("No."), model=f"guess {number}"))
    log.record(failed(InputError("The input 'x' has the wrong data: 4242 is outside the range of INT8.")))
    log.tick(closing=True)
    log.record(failed(NotFoundError("No.")))
    *flood, other, rest, later = caplog.records
    assert len({record.fields["request_id"] for record in flood}) == LINES_PER_WINDOW
    assert other.getMessage().endswith("INVALID_ARGUMENT in 0.0 ms. The input 'x' has the wrong data")
    assert (rest.fields["count"], later.fields["status"]) == (500 - LINES_PER_WINDOW, "NOT_FOUND")


def test_lines_that_were_dropped_are_counted(monkeypatch):
    monkeypatch.setattr(outbox, "_MOST_ITEMS", 2)
    box, record = outbox.Outbox(), logging.makeLogRecord({"msg": "100%"})
    for _ in range(5):
        box.handle(record)
    assert len(box.take(0)) == 2
    box.handle(record)
    assert [each.getMessage()[:19] for each in box.take(0)] == ["3 lines are missing", "100%"]


def test_ray_finds_no_coroutine_in_the_actor_and_so_gives_it_threads():
    assert not inspect.getmembers(Gateway, inspect.iscoroutinefunction)
