"""What one call does with its HTTP/2 frames harms no other call on its connection."""

import gzip

import psutil
import pytest

from tests.support.frames import (
    DATA,
    END_STREAM,
    PADDED,
    PING,
    SETTINGS,
    STREAMS,
    RawClient,
    call,
    frame,
    message,
    opening,
    reset,
    stream_windows,
    widen,
)
from tests.support.listener import LIMIT, Listener
from tests.support.processes import wait_until

LAST = STREAMS[-1]
GZIP, ZIPPED = {"grpc-encoding": "gzip"}, gzip.compress(b"abc")


@pytest.fixture
def client(listener):
    """Its stream 1 waits all through the test. That call and a new one must then be answered."""
    with RawClient(listener.address) as opened:
        opened.send(call(1, "wait", b"first"))
        wait_until(lambda: listener.running)
        yield opened
        opened.send(call(LAST, "echo", b"last"))
        assert opened.answer(LAST).data == message(b"last")
        wait_until(lambda: listener.running <= 1)
        listener.open_gate()
        assert opened.answer(1).data == message(b"first")


def in_pieces(stream, data, size):
    return b"".join(frame(DATA, 0, stream, data[at : at + size]) for at in range(0, len(data), size))


def test_a_reset_of_a_stream_that_was_never_opened_is_ignored(client):
    """grpcio below 1.68 sends one for a call that is cancelled before its headers leave."""
    client.send(reset(3), reset(9), call(7, "echo", b"a"), reset(5), reset(11))
    assert client.answer(7).data == message(b"a")


def test_frames_may_be_split_anywhere(client):
    lookalike = reset(999)
    for byte in reset(3) + call(5, "echo", lookalike) + reset(7):
        client.send(bytes([byte]))
    assert client.answer(5).data == message(lookalike)


FLOODS = {
    "resets before acceptance": lambda: (call(each, "wait") + reset(each) for each in STREAMS[1:1500]),
    "resets by the server": lambda: (opening(each, "echo", {"te": "gzip"}) for each in STREAMS[1:1500]),
    "expired calls": lambda: (call(each, "wait", b"", {"grpc-timeout": "1n"}) for each in STREAMS[1:1500]),
    "data after a reset": lambda: (opening(3, "echo"), reset(3), frame(DATA, 0, 3, b"a") * 2000),
    "empty data": lambda: (opening(3, "echo"), frame(DATA, 0, 3) * 3000, reset(3)),
    "pings": lambda: [frame(PING, payload=bytes(8))] * 3000,
    "settings": lambda: [frame(SETTINGS)] * 3000,
    "unknown frames": lambda: [frame(99)] * 3000,
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_leaves_nothing(client, flood):
    client.send(*FLOODS[flood]())


@pytest.mark.parametrize(
    "filler", [b"", frame(DATA, 0, 3), frame(DATA, PADDED, 3, b"\0")], ids=["alone", "empty", "padding"]
)
def test_a_message_in_frames_of_one_byte(client, filler):
    body = bytes(range(256)) * (4 if filler else 1500)
    pieces = (frame(DATA, 0, 3, bytes([byte])) + filler for byte in message(body))
    client.send(stream_windows(1 << 20), widen(0, 1 << 20), opening(3, "echo"), *pieces)
    client.send(frame(DATA, END_STREAM, 3))
    assert client.answer(3).data == message(body)


@pytest.mark.parametrize("size", [1, 32])
def test_small_frames_may_wait_unread_and_take_little_more_than_their_bytes(listener, size):
    """As when requests of a few values are sent ahead on a stream, faster than their model runs."""
    sent = opening(1, "lag") + in_pieces(1, message(bytes(995)) * 600, size) + frame(DATA, END_STREAM, 1)
    with RawClient(listener.address) as client:
        client.settle()  # only then do the larger windows hold
        before = psutil.Process().memory_info().rss
        client.send(sent)
        client.settle()
        assert psutil.Process().memory_info().rss - before < 40 << 20
        listener.open_gate()
        assert client.answer(1).data == message(b"597000")


def with_data(data, headers=None):
    return opening(3, "echo", headers) + frame(DATA, END_STREAM, 3, data)


FAULTS = {
    "INTERNAL": {
        "a cut prefix": with_data(b"\0\0"),
        "a cut message": with_data(message(b"a", length=2)),
        "a bad flag": with_data(message(b"", 2)),
        "no encoding": with_data(message(ZIPPED, 1)),
        "damaged gzip": with_data(message(b"abc", 1), GZIP),
        "cut gzip": with_data(message(ZIPPED[:-1], 1), GZIP),
        "a bad timeout": call(3, "echo", b"", {"grpc-timeout": "soon"}),
    },
    "UNIMPLEMENTED": {
        "no message": with_data(b""),
        "two messages": with_data(message(b"") * 2),
        "an unknown encoding": with_data(message(ZIPPED, 1), {"grpc-encoding": "zstd"}),
    },
    "RESOURCE_EXHAUSTED": {
        "a huge message": with_data(message(b"", length=2**32 - 1)),
        "a message that swells": with_data(message(gzip.compress(bytes(2 * LIMIT)), 1), GZIP),
    },
    "DEADLINE_EXCEEDED": {
        "before its request": opening(3, "echo", {"grpc-timeout": "0n"}),
        "in its handler": call(3, "wait", b"", {"grpc-timeout": "2m"}),
    },
    "415": {kind: call(3, "echo", b"", {"content-type": kind}) for kind in ("a/b", "application/grpc-web")},
    "405": {"GET": call(3, "echo", b"", {":method": "GET"})},
}


@pytest.mark.parametrize(
    ("outcome", "sent"),
    [pytest.param(code, sent, id=name) for code, cases in FAULTS.items() for name, sent in cases.items()],
)
def test_a_malformed_call_gets_its_status(client, outcome, sent):
    client.send(sent)
    assert outcome in (client.answer(3).status, client.answer(3).headers[":status"])


def test_an_answer_keeps_within_its_window(listener):
    body = bytes(range(256)) * 200
    with RawClient(listener.address) as client:
        client.send(stream_windows(7), call(1, "echo", body))
        wait_until(lambda: client.settle() or client.answers[1].data)
        assert client.answers[1].data == message(body)[:7]
        client.send(widen(1, len(body)))
        assert (client.answer(1).data, client.answer(1).status) == (message(body), "OK")


def test_a_call_that_is_refused_early_is_not_reset_while_it_sends(client):
    """haproxy would give its client CANCELLED in place of the status."""
    request = message(bytes(LIMIT + 1))
    client.send(opening(3, "echo"), frame(DATA, 0, 3, request[:5]))
    assert client.answer(3).status == "RESOURCE_EXHAUSTED"
    for start in range(5, len(request), 1 << 16):
        client.send(in_pieces(3, request[start : start + (1 << 16)], 1 << 14))
        client.settle()
    client.send(frame(DATA, END_STREAM, 3))
    client.settle()
    assert not client.answers[3].is_reset


def test_requests_that_stall_are_ended_but_idle_streams_and_slow_handlers_are_not():
    with Listener(patience=0.3) as listener, RawClient(listener.address) as client:
        client.send(opening(1, "chat"), call(3, "wait"))
        client.send(opening(5, "chat"), frame(DATA, 0, 5, message(b"a", length=9)), opening(7, "echo"))
        assert {client.answer(stream).status for stream in (5, 7)} == {"DEADLINE_EXCEEDED"}
        client.send(frame(DATA, END_STREAM, 1))
        listener.open_gate()
        assert {client.answer(stream).status for stream in (1, 3)} == {"OK"}


@pytest.mark.parametrize(("method", "size"), [("echo", 200_000), ("echo", 1), ("endless", 1)])
def test_a_call_whose_answers_are_never_taken_is_ended(method, size):
    with Listener(patience=0.3) as listener, RawClient(listener.address) as client:
        client.send(stream_windows(size // 2), call(1, method, bytes(size)))
        assert client.answer(1).is_reset
