"""The gRPC port, judged by gRPC's own client."""

import dataclasses
import http.client
import queue
import random
import time
from contextlib import closing

import grpc
import psutil
import pytest
import trustme

from dinfer.errors import MAX_TEXT_BYTES
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.tls import Tls, channel_credentials
from tests.support.certificates import issue
from tests.support.listener import LIMIT, Listener
from tests.support.load import steady_load
from tests.support.processes import wait_until

NOISE = random.Random(0).randbytes(LIMIT)
TIMEOUT = 30


@pytest.fixture
def channel(listener):
    with grpc.insecure_channel(listener.address, rpc.CLIENT_OPTIONS) as opened:
        yield opened


def begin(channel, method, request=b"", timeout=TIMEOUT, **options):
    return channel.unary_unary(f"/t/{method}").future(request, timeout=timeout, **options)


def ask(*arguments, **options):
    return begin(*arguments, **options).result()


def status(*arguments, **options):
    call = begin(*arguments, **options)
    return call.code().name, call.details()


def test_unary_calls_of_every_size(channel):
    for size in (0, 1, 16379, 16380, 16384, 16385, 65530, 65531, 100_000, (1 << 20) + 1, LIMIT):
        assert ask(channel, "echo", NOISE[:size]) == NOISE[:size]


def test_many_calls_at_once_keep_their_own_bytes(channel):
    requests = [NOISE[start : start + start**2 * 7] for start in range(150)]
    calls = [begin(channel, "echo", request) for request in requests]
    assert [call.result() for call in calls] == requests


def test_streams_each_way(channel):
    assert list(channel.unary_stream("/t/spell")(b"abc", TIMEOUT)) == [b"a", b"b", b"c"]
    assert list(channel.unary_stream("/t/spell")(b"", TIMEOUT)) == []
    assert channel.stream_unary("/t/join")(iter([b"a", b"", NOISE]), TIMEOUT) == b"a" + NOISE
    assert channel.stream_unary("/t/join")(iter([]), TIMEOUT) == b""


def test_a_conversation_longer_than_its_windows(channel):
    requests = queue.Queue()
    answers = channel.stream_stream("/t/chat")(iter(requests.get, None), TIMEOUT)
    for request in [b"a", *[NOISE] * 5, b""]:
        requests.put(request)
        assert next(answers) == request
    requests.put(None)
    assert list(answers) == []


def test_a_handler_that_lags_holds_back_only_its_own_call(listener, channel):
    taken = []
    requests = (taken.append(number) or NOISE for number in range(8))
    lagging = channel.stream_unary("/t/lag").future(requests, TIMEOUT)
    wait_until(lambda: listener.running and taken)
    for _ in range(8):
        assert ask(channel, "echo", NOISE) == NOISE
    assert len(taken) <= 2
    listener.open_gate()
    assert int(lagging.result()) == 8 * LIMIT


def test_a_client_that_lags_holds_back_only_its_own_call(listener, channel):
    answers = channel.unary_stream("/t/endless")(NOISE, TIMEOUT)
    wait_until(lambda: listener.written)
    for _ in range(16):
        assert ask(channel, "echo", NOISE) == NOISE
    assert listener.written < 12  # the client's own window takes some
    assert all(next(answers) == NOISE for _ in range(16))
    answers.cancel()


def test_deadlines(listener, channel):
    assert 100 < float(ask(channel, "time_left", timeout=200)) < 203
    assert ask(channel, "time_left", timeout=None) == b"None"
    assert status(channel, "wait", timeout=0.05)[0] == "DEADLINE_EXCEEDED"
    wait_until(lambda: not listener.running)


def test_cancelling_reaches_the_handler(listener, channel):
    call = begin(channel, "wait", timeout=None)
    wait_until(lambda: listener.running)
    call.cancel()
    wait_until(lambda: not listener.running)
    assert ask(channel, "echo", b"a") == b"a"


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate, None])
def test_the_limit_is_on_a_message_as_it_was_before_compression(channel, compression):
    assert ask(channel, "echo", bytes(LIMIT), compression=compression) == bytes(LIMIT)
    code, details = status(channel, "echo", bytes(LIMIT + 1), compression=compression)
    assert (code, "larger than max" in details) == ("RESOURCE_EXHAUSTED", True)


def test_status_texts_are_escaped_and_kept_short(channel):
    assert status(channel, "fail", "100% %41 \x7f é✓".encode()) == ("NOT_FOUND", "100% %41 \x7f é✓")
    assert status(channel, "fail", "😀".encode() * 9000)[1].rstrip(".") == "😀" * (MAX_TEXT_BYTES // 4)


def test_metadata_are_taken_up_to_their_limit(channel):
    assert status(channel, "echo", metadata=[("a", "b" * 30_000), ("c-bin", NOISE[:99])])[0] == "OK"
    assert status(channel, "echo", metadata=[("a", "b" * 40_000)])[0] == "RESOURCE_EXHAUSTED"


def test_faults_of_the_server_cost_only_their_call(listener, channel):
    waiting = begin(channel, "wait", b"a")
    assert status(channel, "crash") == ("INTERNAL", "KeyError()")
    assert status(channel, "absent")[0] == "UNIMPLEMENTED"
    listener.open_gate()
    assert waiting.result() == b"a"


def test_a_wrong_token_is_heard_while_its_request_is_still_being_sent():
    with Listener(token="right") as listener, grpc.insecure_channel(listener.address) as channel:
        assert status(channel, "echo", bytes(5 * LIMIT), metadata=rpc.bearer("wrong"))[0] == "UNAUTHENTICATED"
        assert ask(channel, "echo", b"a", metadata=rpc.bearer("right")) == b"a"


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual):
    ours = trustme.CA()
    own = issue(tmp_path / "server", ours)
    known, stranger = issue(tmp_path / "known", ours), issue(tmp_path / "other", trustme.CA(), trusting=ours)
    with Listener(tls=own if mutual else dataclasses.replace(own, ca=None)) as listener:
        for tls in (known, Tls(ca=own.ca), stranger):
            credentials = channel_credentials(tls)
            with grpc.secure_channel(listener.address, credentials, rpc.CLIENT_OPTIONS) as channel:
                if tls is known or not mutual:
                    answers = channel.stream_stream("/t/chat")(iter([b"a", NOISE]), TIMEOUT)
                    assert list(answers) == [b"a", NOISE]
                else:
                    assert status(channel, "echo")[0] == "UNAVAILABLE"
        with grpc.insecure_channel(listener.address) as channel:
            assert status(channel, "echo")[0] == "UNAVAILABLE"


def test_stopping_waits_for_calls_under_way(listener, channel):
    call = begin(channel, "wait", NOISE)
    wait_until(lambda: listener.running)
    stopping = listener.stop(60)
    wait_until(lambda: status(channel, "echo")[0] == "UNAVAILABLE")
    assert not stopping.done()
    listener.open_gate()
    assert call.result() == NOISE
    stopping.result(TIMEOUT)


def test_stopping_ends_calls_that_outlast_its_grace(listener, channel):
    call = begin(channel, "wait")
    wait_until(lambda: listener.running)
    listener.stop(0.3).result(TIMEOUT)
    assert call.code().name == "UNAVAILABLE"
    assert call.details() == "The server has stopped before this request was finished."


def connections_to(address):
    """By the client's port."""
    port = int(address.rpartition(":")[2])
    return {each.laddr.port for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)}


@pytest.mark.parametrize(
    ("options", "size"), [([("grpc.lb_policy_name", "round_robin")], 100_000), (rpc.CLIENT_OPTIONS, 10)]
)
def test_aged_connections_are_turned_over_under_load_and_no_call_or_stream_notices(options, size):
    with Listener(max_age=0.03) as listener, grpc.insecure_channel(listener.address, options) as channel:
        said, seen = queue.SimpleQueue(), set()
        chat = channel.stream_stream("/t/chat")(iter(said.get, None), timeout=TIMEOUT)

        def echo(number):
            request = NOISE[number : number + size]
            assert channel.unary_unary("/t/echo")(request, timeout=TIMEOUT) == request
            seen.update(connections_to(listener.address) if number % 30 == 0 else ())

        with steady_load(echo, threads=8, flat_out=True):
            wait_until(lambda: len(seen) > 10)
        for each in (b"late", None):
            said.put(each)
        assert list(chat) == [b"late"]


def test_a_connection_with_requests_that_its_client_could_not_repeat_is_aged_only_in_a_pause():
    with Listener(max_age=0.3) as listener, grpc.insecure_channel(listener.address) as channel:
        ask(channel, "echo", NOISE[:300_000])
        first, end = connections_to(listener.address), time.monotonic() + 0.6
        while time.monotonic() < end:
            ask(channel, "echo", NOISE[:300_000])
        assert connections_to(listener.address) == first
        wait_until(lambda: ask(channel, "echo") == b"" and connections_to(listener.address) != first)


def test_large_calls_go_on_at_another_server_when_one_leaves(listener):
    options = ("grpc.lb_policy_name", "round_robin"), ("grpc.default_authority", "test")
    with (
        Listener() as other,
        grpc.insecure_channel(f"ipv4:{listener.address},{other.address}", options) as channel,
        steady_load(
            lambda _: channel.unary_unary("/t/echo")(NOISE[:300_000], timeout=TIMEOUT), 8, flat_out=True
        ),
    ):
        other.leave(600).result(TIMEOUT)


@pytest.mark.parametrize("max_age", [0.01, None], ids=["aged", "leaving"])
def test_an_http_connection_is_closed_only_by_an_answer_that_says_so(max_age):
    with (
        Listener(max_age=max_age) as listener,
        closing(http.client.HTTPConnection(listener.http_address, timeout=TIMEOUT)) as connection,
    ):

        def is_last():
            connection.request("POST", "/echo", b"x")
            with connection.getresponse() as response:
                assert response.read() == b"x"
                return response.will_close

        if not max_age:
            assert not is_last()
            listener.leave(TIMEOUT)
        wait_until(is_last)
