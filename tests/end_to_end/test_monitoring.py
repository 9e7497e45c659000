"""Metrics, traces, the JSON log and the status page of one `dinfer serve`, on a Ray that was there first."""

import json
import os
import secrets
import signal
import subprocess
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import dinfer
from tests.support.browser import browser, page  # noqa: F401
from tests.support.collector import collecting
from tests.support.load import steady_load
from tests.support.models import onnx_model
from tests.support.processes import DINFER, wait_until
from tests.support.repositories import WIDTH, counter, put, rows, scaler

TOKEN, COLLECTOR_KEY = "a-token-for-monitoring", "the-collector-s-key"
AUTHORIZATION = {"authorization": f"Bearer {TOKEN}"}
ODD = '<img src=x onerror=alert(1)>"_total\\'
CHAIN = "(float[n] x) => (float[n] y) { a = Add(x, x) y = Abs(a) }"
LOOKUP = "(int64[n] x) => (float[n] y) { y = Gather(table, x) }"


@pytest.fixture(scope="module")
def server(ray_address, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("monitoring")
    files = {
        "chain.onnx": onnx_model(CHAIN).SerializeToString(),
        "chain.dinfer.yaml": "backends: mock,onnxruntime",
        "lookup.onnx": onnx_model(LOOKUP, table=np.float32([1, 2])).SerializeToString(),
        "batched/1/model.onnx": scaler(2),
        "batched/config.pbtxt": "max_batch_size: 4 response_cache { enable: true }"
        " dynamic_batching { max_queue_delay_microseconds: 30000000 }",
        "sum.tflite": counter(scratch, 0),
        f"{ODD}.onnx": scaler(1),
        "<b>broken/1/model.onnx": b"<html>",
    }
    flags = f"--ray {ray_address} --grpc-port 0 --log-format json --log-requests -O mock.layer_ms=20"
    with collecting() as collector, (scratch / "log").open("w") as log:
        environment = {
            "DINFER_TOKEN": TOKEN,
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
            "OTEL_EXPORTER_OTLP_HEADERS": f"api-key={COLLECTOR_KEY},{COLLECTOR_KEY}",
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_SERVICE_NAME": "shop",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        line = [DINFER, "serve", put(scratch / "models", files), *flags.split()]
        with subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, env=os.environ | environment
        ) as process:
            try:
                announced = process.stdout.readline()
                assert announced, (scratch / "log").read_text()
                found = SimpleNamespace(**json.loads(announced), process=process)
                found.collector, found.log = collector, scratch / "log"
                with (
                    triton.InferenceServerClient(found.address) as found.triton,
                    dinfer.Client(found.address, token=TOKEN) as found.client,
                ):
                    yield found
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()


def infer(client, model, x, module=triton, headers=None, **options):
    datatype = "FP32" if x.dtype == np.float32 else "INT64"
    given = module.InferInput("x", list(x.shape), datatype).set_data_from_numpy(x)
    return client.infer(model, [given], headers=AUTHORIZATION | (headers or {}), **options).as_numpy("y")


def get(address, path, headers=AUTHORIZATION):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(f"http://{address}{path}", headers=headers), timeout=30) as reply:
        return reply.read().decode()


class Scrape:
    def __init__(self, address):
        self.text = get(address, "/metrics")
        # Prometheus keeps a counter's name as it is, while this parser would add `_total`.
        lines = "".join(line for line in self.text.splitlines(True) if not line.startswith("# TYPE nv_"))
        self.samples = [s for family in text_string_to_metric_families(lines) for s in family.samples]

    def __call__(self, series, **labels):
        return sum(s.value for s in self.samples if s.name == series and labels.items() <= s.labels.items())


def gains(server, action):
    before = Scrape(server.metrics_address)
    action()
    after = Scrape(server.metrics_address)
    return lambda series, **labels: after(series, **labels) - before(series, **labels)


def logged(server, **fields):
    def find():
        lines = map(json.loads, server.log.read_text().split("\n")[:-1])
        return [line for line in lines if fields.items() <= line.items()]

    return wait_until(find)


def new_trace(sampled=True):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{'1f' * 8}-0{sampled:d}"}


def spans_of(server, trace, roots=1):
    """A request's own span ends last, and so is sent last."""

    def find():
        spans = [span for span in server.collector.spans if span.trace == trace]
        return sum(span.parent == "1f" * 8 for span in spans) == roots and spans

    return wait_until(find)


def test_requests_are_counted_by_model_partition_and_status(server):
    def traffic():
        for _ in range(3):
            infer(server.triton, "chain", np.ones(1000, np.float32))
        for model in ("chain", "absent"):
            with pytest.raises(InferenceServerException):
                infer(server.triton, model, np.ones(1, np.int64))

    gain, chain = gains(server, traffic), {"model": "chain", "version": "1"}
    assert gain("dinfer_requests_total", **chain, status="OK") == 3
    assert gain("dinfer_requests_total", **chain, status="INVALID_ARGUMENT") == 1
    assert gain("dinfer_requests_total", model="", status="NOT_FOUND") == 1
    buckets = [gain("dinfer_request_duration_seconds_bucket", **chain, le=le) for le in ("0.01", "+Inf")]
    assert buckets == [0, 3]  # the mock takes 20 ms
    assert gain("dinfer_request_duration_seconds_sum") > gain("dinfer_compute_seconds_total") >= 0.06
    assert gain("dinfer_queue_seconds_total", **chain) > 0
    assert gain("dinfer_partition_compute_seconds_total", **chain, partition="0") >= 0.06
    for partition, crossing in (("0", 0), ("1", 12_000)):
        assert gain("dinfer_partition_runs_total", **chain, partition=partition) == 3
        assert gain("dinfer_partition_boundary_bytes_total", **chain, partition=partition) == crossing
    assert gain("dinfer_backend_counter", backend="mock", name="busy") >= 60_000
    assert gain("nv_inference_request_failure", **chain, reason="OTHER") == 1


def test_triton_s_series_count_as_its_documentation_says(server):
    def three_requests_in_one_batch():
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(server.client.infer, "batched", rows(count)) for count in (1, 2)]
            wait_until(lambda: Scrape(server.http_address)("dinfer_requests_in_flight") == 2)
            server.client.infer("batched", rows(1))
        assert all(call.result() for call in calls)

    gain = gains(server, three_requests_in_one_batch)
    counts = [gain(f"nv_inference_{name}") for name in ("request_success", "count", "exec_count")]
    assert counts == [3, 4, 1]
    assert [gain("dinfer_batch_size_bucket", le=le) for le in ("2.0", "4.0")] == [0, 1]
    scrape = Scrape(server.metrics_address)
    (stated,) = server.triton.get_inference_statistics("batched", headers=AUTHORIZATION).model_stats
    for series, field in {"request": "success", "queue": "queue", "compute_infer": "compute_infer"}.items():
        microseconds = scrape(f"nv_inference_{series}_duration_us", model="batched", version="1")
        assert microseconds == getattr(stated.inference_stats, field).ns // 1000 > 0
    assert "\n# TYPE nv_inference_request_success counter\n" in scrape.text


def test_requests_that_wait_are_pending(server):
    with steady_load(
        lambda _: server.client.infer("chain", {"x": np.ones(1, np.float32)}), threads=6, flat_out=True
    ):
        wait_until(lambda: Scrape(server.http_address)("nv_inference_pending_request_count", model="chain"))
    assert Scrape(server.http_address)("nv_inference_pending_request_count") == 0


def test_states_sequences_and_odd_names_are_in_valid_series(server):
    server.client.infer("sum", {"x": np.float32([1])}, sequence=1)
    scrape = Scrape(server.metrics_address)
    assert scrape("dinfer_sequences", model="sum") == 1
    assert [scrape("dinfer_model_ready", model=name) for name in (ODD, "<b>broken")] == [1, 0]
    assert scrape("dinfer_model_load_failed") == scrape("dinfer_model_load_failed", model="<b>broken") == 1
    assert any(s.name == "nv_inference_count" and s.labels["model"] == ODD for s in scrape.samples)
    assert max(Counter((s.name, str(s.labels)) for s in scrape.samples).values()) == 1


@pytest.mark.parametrize("path", ["/", "/status.json", "/metrics"])
def test_nothing_is_shown_without_the_token(server, path):
    with pytest.raises(urllib.error.HTTPError, match="401") as raised:
        get(server.http_address, path, headers={})
    raised.value.close()


@pytest.mark.parametrize("way", ["grpc", "rest", "stream"])
def test_a_trace_joins_its_caller_s_and_covers_every_hop(server, way):
    (trace, headers), x = new_trace(), np.ones(1000, np.float32)
    if way == "stream":
        server.triton.start_stream(lambda result, error: None, headers=AUTHORIZATION | headers)
        given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
        server.triton.async_stream_infer("chain", [given], request_id=way)
        server.triton.stop_stream()
    elif way == "rest":
        with triton_http.InferenceServerClient(server.http_address) as client:
            infer(client, "chain", x, triton_http, {"TraceParent": headers["traceparent"]}, request_id=way)
    else:
        infer(server.triton, "chain", x, headers=headers, request_id=way)
    spans = {span.name: span for span in spans_of(server, trace)}
    root, attempt = spans.pop("infer chain"), spans.pop("attempt")
    path = "copy gateway to 0, queue 0, run 0, copy 0 to 1, queue 1, run 1, copy 1 to gateway".split(", ")
    assert sorted(spans, key=lambda name: spans[name].start) == path
    assert (attempt.parent, {span.parent for span in spans.values()}) == (root.id, {attempt.id})
    assert all(root.start <= span.start <= span.end <= root.end for span in spans.values())
    assert spans["run 0"].end - spans["run 0"].start >= 20e6
    assert spans["copy 0 to 1"].attributes["dinfer.bytes"] == 4000
    addresses = {worker["backend"]: worker["address"] for worker in server.client.status()["workers"]}
    assert [spans[f"run {n}"].attributes["dinfer.worker"] for n in (0, 1)] == [
        addresses["mock"],
        addresses["onnxruntime"],
    ]
    assert (root.resource["service.name"], server.collector.headers["api-key"]) == ("shop", COLLECTOR_KEY)
    (line,) = logged(server, trace_id=trace)
    assert (line["client_request_id"], line["span_id"], line["status"]) == (way, root.id, "OK")
    assert line["request_id"] == root.attributes["dinfer.request_id"]


def test_the_sampler_decides(server):
    x, (last, headers) = np.int64([1]), new_trace()
    before = len(server.collector.spans)
    for unsampled in ({}, new_trace(sampled=False)[1], {"traceparent": "nonsense"}):
        infer(server.triton, "lookup", x, headers=unsampled)
    infer(server.triton, "lookup", x, headers=headers)
    spans_of(server, last)
    assert {span.trace for span in server.collector.spans[before:]} == {last}


def test_each_request_of_a_batch_has_its_run(server):
    trace, headers = new_trace()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: infer(server.triton, "batched", rows(2)["x"], headers=headers), range(2)))
    runs = [span for span in spans_of(server, trace, roots=2) if span.name == "run 0"]
    assert (len(runs), len({span.start for span in runs}), len({span.parent for span in runs})) == (2, 1, 2)


def test_a_failure_is_logged_and_traced_without_the_value_that_caused_it(server):
    trace, headers = new_trace()
    with pytest.raises(InferenceServerException, match="987654321"):
        infer(server.triton, "lookup", np.int64([987654321]), headers=headers, request_id='a\n"b')
    (line,) = logged(server, client_request_id='a\n"b')
    assert (line["level"], line["status"], line["model"]) == ("warning", "INVALID_ARGUMENT", "lookup")
    assert [span.failed for span in spans_of(server, trace) if span.name == "infer lookup"] == [True]
    assert "987654321" not in server.log.read_text() + str(server.collector.spans)


@pytest.fixture
def status_page(server, browser, page):  # noqa: F811
    """It is given the token as a person would give it: when the browser is asked for a password."""
    session = page.context.new_cdp_session(page)
    answer = {"response": "ProvideCredentials", "username": "anyone", "password": TOKEN}
    page.prompts = []

    def prompted(event):
        page.prompts.append(event["authChallenge"]["scheme"])
        session.send(
            "Fetch.continueWithAuth", {"requestId": event["requestId"], "authChallengeResponse": answer}
        )

    session.on("Fetch.authRequired", prompted)
    session.on(
        "Fetch.requestPaused", lambda e: session.send("Fetch.continueRequest", {"requestId": e["requestId"]})
    )
    session.send("Fetch.enable", {"handleAuthRequests": True})
    page.policy = page.goto(f"http://{server.http_address}/").headers["content-security-policy"]
    return page


def test_the_page_shows_models_problems_plans_and_workers_as_text(server, status_page):
    from playwright.sync_api import expect

    expect(status_page.locator("#health")).to_have_text("1 problem", timeout=30_000)
    expect(status_page.locator("#problems")).to_contain_text("<b>broken 1")
    expect(status_page.locator("#problems")).to_contain_text("an HTML or XML page")
    for name in (ODD, "chain", "batched"):
        status_page.get_by_role("button", name=name, exact=True).click()
    details = status_page.locator(".detail")
    expect(details).to_have_count(3)
    expect(details.nth(0)).to_contain_text(f"x FP32 [?, {WIDTH}]")
    expect(details.nth(1)).to_contain_text("Ignored in config.pbtxt: response_cache.")
    expect(details.nth(2).locator(".stage")).to_contain_text(["1 Add", "1 Abs"])
    expect(status_page.locator("#workers tbody tr")).to_contain_text(
        [worker["address"] for worker in server.client.status()["workers"]]
    )
    assert status_page.locator("img").count() == 0
    assert status_page.prompts == ["basic"]
    assert status_page.policy.startswith("default-src 'none'")
    assert "unsafe" not in status_page.policy
    own = f"http://{server.http_address}/"
    assert set(status_page.requested) == {own, f"{own}status.json"}


def test_the_page_s_rates_are_live_and_it_says_when_they_are_not(server, status_page):
    from playwright.sync_api import expect

    def tile(label):
        status_page.wait_for_timeout(50)  # Playwright answers the page's requests only while it is called
        text = status_page.locator("#tiles .card", has_text=label).locator("b").inner_text()
        return 0 if text == "–" else float(text.split()[0].replace(",", ""))

    with steady_load(
        lambda _: server.client.infer("chain", {"x": np.ones(1, np.float32)}), threads=1, flat_out=True
    ):
        assert wait_until(lambda: tile("Requests/s")) <= 55  # each takes 20 ms or more
        assert tile("Mean latency") >= 20
    status_page.context.set_offline(True)
    expect(status_page.locator("#health")).to_contain_text("no contact", timeout=30_000)
    status_page.context.set_offline(False)
    expect(status_page.locator("#health")).to_have_text("1 problem", timeout=30_000)
    status_page.problems[:] = [text for text in status_page.problems if "ERR_INTERNET_DISC" not in text]


def test_to_the_end_every_line_is_json_and_holds_no_secret(server):
    """It stops the server, so it comes last."""
    pid = next(worker["pid"] for worker in server.client.status()["workers"] if worker["backend"] == "mock")
    with open(f"/proc/{pid}/fd/2", "a") as stderr_of_worker:
        print("a driver's own words", file=stderr_of_worker)
    logged(server, logger="ray", pid=pid, message="a driver's own words")

    def lose_a_worker():
        with steady_load(
            lambda _: server.client.infer("chain", {"x": np.ones(1, np.float32)}), flat_out=True
        ):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: server.client.status()["replacements"], 90)

    gain = gains(server, lose_a_worker)
    assert (gain("dinfer_worker_replacements_total"), gain("dinfer_retries_total") > 0) == (1, True)
    trace, headers = new_trace()
    infer(server.triton, "lookup", np.int64([0]), headers=headers)
    server.process.terminate()
    assert (server.process.wait(60), server.process.stdout.read()) == (0, b"")
    assert spans_of(server, trace)
    lines = logged(server)
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    assert any(line.get("trace_id") == trace for line in lines)
    assert any(line.get("retries") for line in lines)
    assert any(line["message"].startswith("Lost the worker") for line in lines)
    assert not [secret for secret in (TOKEN, COLLECTOR_KEY, "\\u001b") if secret in server.log.read_text()]
