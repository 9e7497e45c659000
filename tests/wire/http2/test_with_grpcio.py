"""The server, judged by gRPC's own client."""

import dataclasses
import logging
import queue
import random

import grpc
import pytest
import trustme
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from dinfer.errors import MAX_TEXT_BYTES
from dinfer.wire import rpc
from dinfer.wire.http2.sender import Sender
from dinfer.wire.loop import run_on_loop
from dinfer.wire.tls import Tls, channel_credentials
from tests.support.certificates import issue
from tests.wire.http2.rig import LIMIT, PATIENCE, until

NOISE = random.Random(0).randbytes(LIMIT)


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.address, rpc.CLIENT_OPTIONS) as channel:
        yield channel


def ask(channel, method, request=b"", timeout=PATIENCE, **options):
    return channel.unary_unary(f"/t/{method}")(request, timeout=timeout, **options)


def failure(*arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        ask(*arguments, **options)
    return caught.value.code().name, caught.value.details()


def test_unary_calls_of_every_size(channel):
    for size in (0, 1, 16379, 16380, 65530, 65531, 65532, 100_000, (1 << 20) + 1, LIMIT):
        assert ask(channel, "echo", NOISE[:size]) == NOISE[:size]


def test_many_calls_at_once_keep_their_own_bytes(channel):
    requests = [NOISE[start : start + start**2 * 7] for start in range(150)]
    calls = [channel.unary_unary("/t/echo").future(request, timeout=PATIENCE) for request in requests]
    assert [call.result() for call in calls] == requests


def test_streams_each_way(channel):
    assert list(channel.unary_stream("/t/spell")(b"abc", timeout=PATIENCE)) == [b"a", b"b", b"c"]
    assert list(channel.unary_stream("/t/spell")(b"", timeout=PATIENCE)) == []
    assert channel.stream_unary("/t/join")(iter([b"a", b"", NOISE]), timeout=PATIENCE) == b"a" + NOISE
    assert channel.stream_unary("/t/join")(iter([]), timeout=PATIENCE) == b""


def test_a_conversation_longer_than_its_window(channel):
    requests = queue.Queue()
    answers = channel.stream_stream("/t/chat")(iter(requests.get, None), timeout=PATIENCE)
    for request in [b"a", *[NOISE] * 5, b""]:
        requests.put(request)
        assert next(answers) == request
    requests.put(None)
    assert list(answers) == []


def test_deadlines(served, channel):
    assert 100 < float(ask(channel, "tell", b"left", timeout=200)) < 202
    assert ask(channel, "tell", b"left", timeout=None) == b"None"
    assert failure(channel, "wait", timeout=0.05)[0] == "DEADLINE_EXCEEDED"
    until(lambda: not served.running)


def test_cancelling_reaches_the_handler(served, channel):
    call = channel.unary_unary("/t/wait").future(b"")
    until(lambda: served.running)
    call.cancel()
    until(lambda: not served.running)
    assert ask(channel, "echo", b"a") == b"a"


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate, None])
def test_the_limit_is_on_a_message_as_it_was_before_compression(channel, compression):
    assert ask(channel, "echo", bytes(LIMIT), compression=compression) == bytes(LIMIT)
    code, details = failure(channel, "echo", bytes(LIMIT + 1), compression=compression)
    assert (code, "larger than max" in details) == ("RESOURCE_EXHAUSTED", True)


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        (b"", ""),
        (b"100% \r\n\0\t\x7f %41 " + "é✓".encode(), "100% \r\n\0\t\x7f %41 é✓"),
        (b"\xff!", "?!"),
        ("😀".encode() * 9000, "😀" * (MAX_TEXT_BYTES // 4)),
    ],
    ids=["empty", "odd", "no text", "long"],
)
def test_status_texts(channel, text, heard):
    assert failure(channel, "fail", text) == ("ABORTED", heard)


def test_metadata_go_both_ways_and_into_no_log(channel, caplog):
    caplog.set_level(logging.DEBUG)
    assert ask(channel, "tell", b"authorization", metadata=[("authorization", "sesame")]) == b"sesame"
    assert "sesame" not in caplog.text
    assert ("hint", "none") in channel.unary_unary("/t/fail").future(b"").trailing_metadata()


def test_faults_of_the_server_cost_only_their_call(channel):
    assert failure(channel, "crash") == ("INTERNAL", "ValueError")
    assert failure(channel, "echo", metadata=[("authorization", "crash")]) == ("INTERNAL", "KeyError")
    assert failure(channel, "absent")[0] == "UNIMPLEMENTED"


def test_a_wrong_token_is_heard_while_its_request_is_still_being_sent(channel):
    wrong = [("authorization", "wrong")]
    assert failure(channel, "echo", bytes(5 * LIMIT), metadata=wrong) == ("UNAUTHENTICATED", "Wrong.")


def test_keepalive_pings_are_answered(served, monkeypatch):
    written, write = [], Sender.write
    monkeypatch.setattr(Sender, "write", lambda self, data: written.append(data) or write(self, data))
    options = {"keepalive_time_ms": 10, "http2.bdp_probe": 0, "http2.ping_timeout_ms": 1000}
    with grpc.insecure_channel(served.address, [(f"grpc.{k}", v) for k, v in options.items()]) as channel:
        call = channel.unary_unary("/t/wait").future(b"a", timeout=PATIENCE)
        until(lambda: any(data[3:5] == b"\x06\x01" for data in written))
        served.open_gate()
        assert call.result() == b"a"


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(serve, tmp_path, mutual):
    ours = trustme.CA()
    own = issue(tmp_path / "server", ours)
    served = serve(own if mutual else dataclasses.replace(own, ca=None))
    stranger = issue(tmp_path / "stranger", trustme.CA(), trusting=ours)
    for tls, is_known in [
        (issue(tmp_path / "client", ours), True),
        (Tls(ca=own.ca), False),
        (stranger, False),
    ]:
        with grpc.secure_channel(served.address, channel_credentials(tls), rpc.CLIENT_OPTIONS) as channel:
            if is_known or not mutual:
                assert list(channel.stream_stream("/t/chat")(iter([b"a", NOISE]), PATIENCE)) == [b"a", NOISE]
            else:
                assert failure(channel, "echo")[0] == "UNAVAILABLE"
    with grpc.insecure_channel(served.address) as channel:
        assert failure(channel, "echo")[0] == "UNAVAILABLE"


def test_stopping_waits_for_calls_under_way(served, channel):
    call = channel.unary_unary("/t/wait").future(NOISE, timeout=PATIENCE)
    until(lambda: served.running)
    stopping = served.begin_to_stop(60)
    until(lambda: served.connections[0]._going_away)
    assert failure(channel, "echo")[0] == "UNAVAILABLE"
    assert not stopping.done()
    served.open_gate()
    assert call.result() == NOISE
    until(stopping.done)


def test_stopping_ends_calls_that_outlast_its_grace(served, channel):
    call = channel.unary_unary("/t/wait").future(b"", timeout=PATIENCE)
    until(lambda: served.running)
    run_on_loop(served.server.stop(0.01))
    assert call.code().name == "UNAVAILABLE"


def test_health_and_reflection(served, channel):
    servicer, statuses = health.aio.HealthServicer(), health_pb2.HealthCheckResponse
    health_pb2_grpc.add_HealthServicer_to_server(servicer, served.server)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
        reflection.aio.ReflectionServicer([health.SERVICE_NAME]), served.server
    )
    stub = health_pb2_grpc.HealthStub(channel)
    watch = stub.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert next(watch).status == statuses.SERVING
    run_on_loop(servicer.set("", statuses.NOT_SERVING))
    assert next(watch).status == statuses.NOT_SERVING
    assert stub.Check.future(health_pb2.HealthCheckRequest(service="other")).code().name == "NOT_FOUND"
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    (answer,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([question]))
    assert [service.name for service in answer.list_services_response.service] == [health.SERVICE_NAME]
