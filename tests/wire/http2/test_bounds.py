"""No client costs the server more than a bounded amount of memory or time."""

import gc
import gzip
import socket
import tracemalloc
import weakref

import numpy as np
import pytest
import trustme
from h2.errors import ErrorCodes as Codes

from dinfer.wire.http2 import connection, link, server
from tests.support.certificates import issue
from tests.wire.http2.rig import (
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    LIMIT,
    PING,
    PREFACE,
    SETTINGS,
    WIDE_OPEN,
    Raw,
    block,
    call,
    frame,
    headers,
    message,
    opening,
    reset,
    setting,
    until,
)

MIB = 1 << 20
ODD = range(1, 2**31, 2)


@pytest.fixture(params=["plain", "tls"])
def either(request, serve, tmp_path):
    """TLS has buffers of its own, and its own way to pause."""
    return serve(issue(tmp_path / "tls", trustme.CA()) if request.param == "tls" else None)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(server, "SPARE_BYTES", MIB)
    return LIMIT + MIB


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "STALL_SECONDS", 0.05)


@pytest.fixture
def buffers(monkeypatch):
    """Each that is made for a message, weakly. The cycle collector is off."""
    made, empty = [], np.empty

    def make(*arguments):
        made.append(weakref.ref(array := empty(*arguments)))
        return array

    monkeypatch.setattr(np, "empty", make)
    gc.disable()
    yield made
    gc.enable()


def narrow(served):
    """So that the system takes little of what the client does not read."""
    until(lambda: served.connections)
    (only,) = served.connections
    only._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
    return only


def test_a_wrong_token_is_refused_before_its_message_is_read(either, buffers):
    with Raw(either) as client:
        client.send(call(1, "echo", bytes(MIB), ("authorization", "wrong")), call(3, "echo"))
        assert (client.answer(1).status, client.answer(3).status) == ("UNAUTHENTICATED", "OK")
        assert not buffers


BIG = message(bytes(100_000))
WAYS_TO_END = {
    "answered": opening(1, "echo") + frame(DATA, 1, 1, BIG),
    "failed": opening(1, "fail") + frame(DATA, 1, 1, BIG),
    "streamed": opening(1, "chat") + frame(DATA, 1, 1, BIG * 2),
    "expired": opening(1, "wait", ("grpc-timeout", "50m")) + frame(DATA, 1, 1, BIG),
    "reset before it ran": opening(1, "wait") + frame(DATA, 1, 1, BIG[:9]) + reset(1),
    "reset as it was to run": opening(1, "wait") + frame(DATA, 0, 1, BIG) + frame(DATA, 1, 1) + reset(1),
    "reset unread": opening(1, "lag") + frame(DATA, 0, 1, BIG * 2) + reset(1),
    "reset partway": opening(1, "chat") + frame(DATA, 0, 1, BIG[:9]) + reset(1),
    "damaged": opening(1, "echo", ("grpc-encoding", "gzip")) + frame(DATA, 1, 1, b"\1" + BIG[1:]),
    "not yet taken": setting(4, 0) + opening(1, "echo") + frame(DATA, 1, 1, BIG),
}


@pytest.mark.parametrize("way", WAYS_TO_END)
def test_buffers_are_freed_without_the_collector(served, buffers, way):
    with Raw(served) as client:
        client.send(WIDE_OPEN, WAYS_TO_END[way], frame(PING, payload=bytes(8)))
        client.next(PING)
        until(lambda: buffers and not any(buffer() is not None for buffer in buffers))


@pytest.mark.parametrize(
    ("start", "fit"),
    [
        (lambda stream: opening(stream, "echo") + frame(DATA, 0, stream, message(b"a", length=2 * MIB)), 2),
        (lambda stream: opening(stream, "lag") + frame(DATA, 0, stream, message(b"") * 15_000), 2),
        (lambda stream: call(stream, "fill", b"%d" % (2 * MIB)), 2),
    ],
    ids=["announced", "unread", "untaken"],
)
def test_messages_on_their_way_keep_within_the_budget(served, small_budget, start, fit):
    with Raw(served) as client, Raw(served) as other:
        client.send(*map(start, ODD[: fit + 2]))
        assert {client.answer(stream).status for stream in ODD[fit : fit + 2]} == {"RESOURCE_EXHAUSTED"}
        until(lambda: served.calls == fit)
        assert 3 * MIB < served.held <= small_budget
        other.send(WIDE_OPEN, call(1, "echo", bytes(2 * MIB)))
        assert other.answer(1).status == "OK"
        client.send(*map(reset, ODD[:fit]))
        until(lambda: not served.held)


def test_metadata_that_swell_count_in_the_budget(served, monkeypatch):
    monkeypatch.setattr(server, "SPARE_BYTES", MIB - LIMIT)
    swelling = block(headers("echo")) + b"\x90" * 500
    with Raw(served) as client:
        client.send(*(frame(HEADERS, END_HEADERS, stream, swelling) for stream in ODD[:15]))
        assert client.answer(ODD[14]).status == "RESOURCE_EXHAUSTED"


def test_a_compression_bomb_swells_no_further_than_the_limit(served):
    bomb = message(gzip.compress(bytes(8 * LIMIT), 1), 1)
    with Raw(served) as client:
        tracemalloc.start()
        try:
            client.send(opening(1, "echo", ("grpc-encoding", "gzip")), frame(DATA, END_STREAM, 1, bomb))
            assert client.answer(1).status == "RESOURCE_EXHAUSTED"
            assert tracemalloc.get_traced_memory()[1] < 5 * LIMIT
        finally:
            tracemalloc.stop()


def test_streams_past_the_limit_are_refused(served, monkeypatch):
    monkeypatch.setattr(connection, "MAX_STREAMS", 2)
    with Raw(served) as client:
        client.send(*(call(stream, "wait") for stream in ODD[:3]), reset(1), call(7, "echo"))
        assert (client.answer(5).reset, client.answer(7).status) == (Codes.REFUSED_STREAM, "OK")


def test_data_past_the_window_resets_its_stream(served):
    with Raw(served) as client:
        client.send(opening(1, "lag"), frame(DATA, 0, 1, message(bytes(MIB))) * 16)
        assert client.answer(1).reset == Codes.FLOW_CONTROL_ERROR


FLOODS = {
    "pings": frame(PING, payload=bytes(8)) * 5000,
    "settings": frame(SETTINGS) * 5000,
    "empty data": opening(1, "echo") + frame(DATA, 0, 1) * 5000,
    "unknown frames": frame(99) * 5000,
    "resets": b"".join(call(stream, "wait") + reset(stream) for stream in ODD[:1000]),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_is_taken_in_turns_and_leaves_nothing(served, monkeypatch, flood):
    turns, give_way = [], link.Link._give_way
    monkeypatch.setattr(link.Link, "_give_way", lambda self: turns.append(give_way(self)))
    with Raw(served) as client:
        client.send(FLOODS[flood], call(9999, "echo"))
        assert client.answer(9999).status == "OK"
        assert turns
        until(lambda: not served.running and served.calls <= 1)


def test_a_client_that_takes_no_replies_is_not_read_until_it_does(either):
    with Raw(either) as client:
        only = narrow(either)
        client.send(WIDE_OPEN, call(1, "fill", b"%d" % (2 * MIB)))
        until(lambda: only._sender.paused)
        client.send(frame(PING, payload=bytes(8)) * 7000, call(3, "wait"))
        until(lambda: only._choked)
        assert (only._transport.get_write_buffer_size() < MIB, either.begun) == (True, 0)
        assert client.answer(1).data == message(bytes(2 * MIB))
        either.open_gate()
        assert client.answer(3).status == "OK"


def test_a_client_may_write_its_whole_window_before_it_reads(either):
    with Raw(either) as client:
        narrow(either)
        part = message(bytes(MIB))
        client.send(
            WIDE_OPEN, setting(5, MIB), opening(1, "chat"), frame(DATA, 0, 1, part) * 15, frame(DATA, 1, 1)
        )
        assert client.answer(1).data == part * 15


def test_a_reset_is_heard_while_answers_wait(served):
    with Raw(served) as client:
        only = narrow(served)
        client.send(WIDE_OPEN, call(1, "wait"), call(3, "fill", b"%d" % MIB))
        until(lambda: only._sender.paused)
        client.send(reset(1), reset(3))
        until(lambda: not served.running and not served.held)


def test_a_handlers_own_task_is_not_left_reading(served):
    with Raw(served) as client:
        client.send(opening(1, "aside"))
        until(lambda: served.running)
        client.send(reset(1))
        until(served.reading.done)


@pytest.mark.parametrize("greeting", [b"", PREFACE[:9], PREFACE])
def test_a_client_that_never_greets_is_dropped(served, impatient, greeting):
    with Raw(served, greeting) as client:
        assert client.goodbyes() == []


def test_requests_that_stall_are_ended_but_idle_streams_and_slow_handlers_are_not(served, impatient):
    with Raw(served) as client:
        client.send(
            opening(1, "chat"), call(3, "wait"), opening(5, "echo"), opening(7, "echo"), opening(9, "chat")
        )
        client.send(frame(DATA, 0, 7, message(b"a")), frame(DATA, 0, 9, BIG[:99]))
        assert {client.answer(stream).status for stream in (5, 7, 9)} == {"DEADLINE_EXCEEDED"}
        client.send(frame(DATA, END_STREAM, 1))
        served.open_gate()
        assert {client.answer(stream).status for stream in (1, 3)} == {"OK"}


@pytest.mark.parametrize("then", ["nothing", "a violation", "its end"])
def test_a_client_that_never_reads_is_dropped(either, impatient, then):
    with Raw(either) as client:
        only = narrow(either)
        client.send(WIDE_OPEN, call(1, "fill", b"%d" % LIMIT))
        until(lambda: only._sender.paused)
        if then == "a violation":
            client.send(frame(DATA))
        elif then == "its end":
            client.socket.shutdown(socket.SHUT_WR)
        until(lambda: not either.connections)


def test_calls_end_with_their_connection(served):
    with Raw(served) as client:
        client.send(call(1, "wait"))
        until(lambda: served.running)
    until(lambda: not served.running and not served.connections)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="These options are Linux's.")
def test_the_system_is_told_to_look_for_clients_that_have_vanished(served):
    with Raw(served):
        get = narrow(served)._transport.get_extra_info("socket").getsockopt
        idle, interval, count, unacknowledged = (
            get(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"))
            for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT")
        )
        assert get(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert idle + interval * count == unacknowledged / 1000 == 120
