"""What HTTP/2 and gRPC allow a client to do, and what they forbid."""

import contextlib
import gzip
import random
import ssl
import struct

import hpack
import pytest
import trustme
from h2.errors import ErrorCodes as Codes
from h2.settings import SettingCodes as Settings
from hypothesis import given, settings
from hypothesis import strategies as st

from dinfer.wire.loop import run_on_loop
from tests.support.certificates import issue
from tests.wire.http2.rig import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PADDED,
    PING,
    PREFACE,
    PRIORITY,
    PUSH,
    RESET,
    SETTINGS,
    WIDE_OPEN,
    WIDEN,
    Raw,
    Strict,
    block,
    call,
    frame,
    headers,
    let_it_read,
    message,
    opening,
    reset,
    setting,
    until,
    widen,
)

NOISE = random.Random(1).randbytes(200_000)
ECHO = block(headers("echo"))


@pytest.mark.parametrize(("window", "size"), [(1, 40), (7, 300), (16384, 200_000), (1 << 20, 200_000)])
def test_answers_keep_within_windows(served, window, size):
    with Strict(served) as client:
        client.h2.update_settings({Settings.INITIAL_WINDOW_SIZE: window})
        client.settle()
        streams = [client.ask("echo", NOISE[start : start + size]) for start in range(3)]
        for start, stream in enumerate(streams):
            assert client.answer(stream).data == message(NOISE[start : start + size])


def test_a_window_that_changes_under_an_answer(served):
    with Raw(served) as client:
        client.send(setting(4, 0), call(1, "echo", NOISE[:95]))
        client.next(HEADERS)
        steps = [(setting(4, 20), 20), (setting(4, 5), 20), (widen(1, 15), 20), (widen(1, 3), 23)]
        for step, allowed in [*steps, (setting(4, 50), 68)]:
            client.send(step)
            let_it_read()
            client.send(frame(PING, payload=bytes(8)))
            client.next(PING)
            assert len(client.answers[1].data) == allowed
        client.send(widen(1, 32))
        assert client.answer(1).data == message(NOISE[:95])


def test_a_handler_that_lags_holds_its_client_back(served):
    with Strict(served) as client:
        stream, part, count = client.open("lag"), message(bytes((1 << 20) - 5)), 0
        while client.h2.local_flow_control_window(stream):
            client.h2.send_data(stream, part)
            client.settle()
            assert (count := count + 1) <= 16
        served.open_gate()
        while not client.h2.local_flow_control_window(stream):
            assert client.receive()
        client.h2.send_data(stream, part, end_stream=True)
        assert client.answer(stream).data == message(b"%d" % (17 * (len(part) - 5)))


def test_any_framing_split_anywhere(served):
    @settings(max_examples=40)
    @given(
        st.lists(st.sampled_from([0, 1, 9, 300, 40_000, 150_000]), min_size=1, max_size=3),
        st.randoms(use_true_random=True),
    )
    def check(sizes, chance):
        def pieces(data, most):
            near = [chance.randint(0, min(len(data), 12)) for _ in range(most // 2)]
            cuts = sorted(near + [chance.randint(0, len(data)) for _ in range(chance.randint(0, most // 2))])
            return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

        def padded(kind, flags, payload):
            if (size := chance.choice([None, 0, 1, 255])) is None:
                return frame(kind, flags, 1, payload)
            return frame(kind, flags | PADDED, 1, bytes([size]) + payload + bytes(size))

        body = b"".join(message(NOISE[:size]) for size in sizes)
        first, *others = pieces(hpack.Encoder().encode(headers("chat")), 2)
        sent = [PREFACE, WIDE_OPEN, padded(HEADERS, 0x20, bytes(5) + first)]
        sent += [frame(CONTINUATION, 0, 1, part) for part in others] + [frame(CONTINUATION, END_HEADERS, 1)]
        idle = [b"", frame(PRIORITY, 0, 9, bytes(5)), frame(99, 255, 1, NOISE[:70_000]), frame(99)]
        for part in pieces(body, 4):
            sent += [padded(DATA, 0, part), chance.choice(idle)]
        sent.append(chance.choice([padded(DATA, END_STREAM, b""), frame(HEADERS, 5, 1, block([("a", "b")]))]))
        with Raw(served, b"") as client:
            joined = b""
            for part in (piece for each in sent for piece in pieces(each, 2)):
                joined += part
                if chance.random() < 0.3:
                    client.send(joined)
                    let_it_read()
                    joined = b""
            client.send(joined)
            assert (client.answer(1).data, client.answer(1).status) == (body, "OK")

    check()


def test_headers_mean_what_was_sent_whatever_the_table_does(served):
    sizes = st.sampled_from([None, None, None, 0, 60, 250, 4096])

    @settings(max_examples=25)
    @given(
        st.lists(
            st.tuples(st.sampled_from(["a", "b", "c", "d" * 200]), sizes, sizes), min_size=8, max_size=16
        )
    )
    def check(steps):
        with Strict(served) as client:
            for value, own_size, servers_size in steps:
                if own_size is not None:
                    client.h2.encoder.header_table_size = own_size
                if servers_size is not None:
                    client.h2.update_settings({Settings.HEADER_TABLE_SIZE: servers_size})
                for _ in range(2):
                    assert client.answer(client.ask("tell", b"x", ("x", value))).data == message(
                        value.encode()
                    )

    check()


def test_the_same_block_is_read_again_when_the_table_has_changed(served):
    start, newest, stream = block(headers("tell")), b"\xbe", 1
    with Raw(served) as client:
        for value in b"aba":
            for end in (b"\x40\x01x\x01" + bytes([value]), newest, newest):
                client.send(frame(HEADERS, 4, stream, start + end), frame(DATA, 1, stream, message(b"x")))
                assert client.answer(stream).data == message(bytes([value]))
                stream += 2


def test_the_same_start_is_read_again_when_the_table_has_changed(served):
    start, rest, new_path = b"\x83\x86", block(headers("")[3:]), b"\x44\x07/t/echo"
    blocks = [start + new_path + rest, start + b"\xbe" + rest + b"\x40\x01x\x00", start + b"\xbe" + rest]
    with Raw(served) as client:
        for stream, each in zip((1, 3, 5), blocks, strict=True):
            client.send(
                frame(HEADERS, END_HEADERS, stream, each), frame(DATA, END_STREAM, stream, message(b""))
            )
        assert (client.answer(1).status, client.answer(3).status) == ("OK", "OK")
        assert client.answer(5).reset == Codes.PROTOCOL_ERROR  # its path has become the field x


VIOLATIONS = {
    Codes.PROTOCOL_ERROR: {
        "data for the connection": frame(DATA),
        "data for no stream": frame(DATA, 0, 1),
        "a reset of no stream": reset(1),
        "a reset of the connection": reset(0),
        "a window of no stream": widen(1, 1),
        "a window widened by nothing": widen(0, 0),
        "headers for the connection": opening(0, "echo"),
        "an even stream": opening(2, "echo"),
        "an earlier stream": opening(5, "echo") + opening(3, "echo"),
        "a stream opened twice": opening(1, "echo") * 2,
        "a continuation of nothing": frame(CONTINUATION, END_HEADERS, 1, ECHO),
        "a continuation of another": frame(HEADERS, 0, 1, ECHO) + frame(CONTINUATION, END_HEADERS, 3),
        "interrupted headers": frame(HEADERS, 0, 1, ECHO) + frame(99),
        "headers less than their padding": frame(HEADERS, 12, 1, b"\x02a"),
        "data less than its padding": opening(1, "echo") + frame(DATA, PADDED, 1, b"\x02a"),
        "padding without a length": opening(1, "echo") + frame(DATA, PADDED, 1),
        "a push": frame(PUSH, 4, 1, bytes(4)),
        "a ping of a stream": frame(PING, 0, 1, bytes(8)),
        "settings of a stream": frame(SETTINGS, 0, 1),
        "a goodbye of a stream": frame(GOAWAY, 0, 1, bytes(8)),
        "a priority of the connection": frame(PRIORITY, 0, 0, bytes(5)),
        "small frames": setting(5, 16383),
        "huge frames": setting(5, 1 << 24),
        "a bad setting before a good one": frame(SETTINGS, payload=struct.pack(">HIHI", 2, 2, 2, 0)),
    },
    Codes.FRAME_SIZE_ERROR: {
        **{
            f"a short frame of type {kind}": frame(kind, 0, 0, b"abc")
            for kind in (SETTINGS, PING, GOAWAY, WIDEN)
        },
        "a short reset": opening(1, "echo") + frame(RESET, 0, 1, b"abc"),
        "a short priority": frame(PRIORITY, 0, 1, b"abc"),
        "headers without their priority": frame(HEADERS, 0x24, 1, b"abc"),
        "an acknowledgement with settings": frame(SETTINGS, 1, 0, bytes(6)),
        "long data": opening(1, "echo") + frame(DATA, 0, 1, length=(4 << 20) + 1),
        "long headers": frame(HEADERS, 0, 1, length=1 << 20),
    },
    Codes.FLOW_CONTROL_ERROR: {
        "a wide connection": widen(0, 2**31 - 1),
        "wide streams": setting(4, 2**31),
        "a stream made wide by settings": opening(1, "echo") + widen(1, 2**31 - 65536) + setting(4, 65536),
    },
    Codes.COMPRESSION_ERROR: {
        name: frame(HEADERS, END_HEADERS, 1, bad)
        for name, bad in {
            "index 0": b"\x80",
            "an index past the table": b"\xc0",
            "a cut field": b"\x40\x05a",
            "an endless number": b"\xff" * 5000,
            "a table too large": b"\x3f\xff\x7f",
            "a late change of the table": b"\x82\x20",
            "bad Huffman code": b"\x00\x84\xff\xff\xff\xff\x00",
        }.items()
    },
    Codes.ENHANCE_YOUR_CALM: {
        "empty continuations": frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1) * 1000,
        "long continuations": frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1, bytes(16000)) * 5,
        "headers that swell": frame(HEADERS, 4, 1, hpack.Encoder().encode([("a", "b" * 3000)] * 30)),
    },
}


@pytest.mark.parametrize(
    ("code", "sent"),
    [pytest.param(code, sent, id=name) for code, cases in VIOLATIONS.items() for name, sent in cases.items()],
)
def test_a_violation_ends_the_connection(served, code, sent):
    with Raw(served) as client:
        client.send(sent)
        assert [goodbye.error_code for goodbye in client.goodbyes()] == [code]


def test_other_beginnings(served):
    with Raw(served, b"GET / HTTP/1.1\r\n\r\n") as client:
        assert client.receive().startswith(b"HTTP/1.1 400")
        assert not client.receive()
    with Raw(served, PREFACE + call(1, "echo")) as client:
        assert client.goodbyes()[0].error_code == Codes.PROTOCOL_ERROR


def with_headers(fields):
    return frame(HEADERS, END_HEADERS, 1, block(fields)) + frame(DATA, END_STREAM, 1, message(b""))


def with_data(data, *more):
    return opening(1, "echo", *more) + frame(DATA, END_STREAM, 1, data)


def changed(name, value):
    return with_headers({**dict(headers("echo")), name: value}.items())


GZIP, ZIPPED = ("grpc-encoding", "gzip"), gzip.compress(b"abc")
FAULTS = {
    Codes.PROTOCOL_ERROR: {
        "no fields": with_headers([]),
        **{
            f"no {name}": with_headers([f for f in headers("echo") if f[0] != name])
            for name, _ in headers("")[:3]
        },
        "an empty path": changed(":path", ""),
        "two paths": with_headers([(":path", "/t/wait"), *headers("echo")]),
        "a late pseudo-header": with_headers([("a", "b"), *headers("echo")]),
        "a status": with_headers([(":status", "200"), *headers("echo")]),
        **{
            f"the name {name!r}": changed(name, "")
            for name in ("A", "", "a b", "a\nb", "a:b", "é", "upgrade")
        },
        **{f"the value {value!r}": changed("a", value) for value in ("a\rb", "a\nb", "a\0b")},
        "another te": changed("te", "gzip"),
        "a window widened by nothing": opening(1, "echo") + widen(1, 0),
    },
    Codes.FLOW_CONTROL_ERROR: {"a wide window": opening(1, "echo") + widen(1, 2**31 - 1)},
    Codes.STREAM_CLOSED: {
        "data after the end": call(1, "wait") + frame(DATA, 0, 1, b"a"),
        "trailers after the end": call(1, "wait") + frame(HEADERS, 5, 1, block([("a", "b")])),
    },
    "INTERNAL": {
        "a cut prefix": with_data(b"\0\0"),
        "a cut message": with_data(message(b"a", length=2)),
        "a bad flag": with_data(message(b"", 2)),
        "no encoding": with_data(message(ZIPPED, 1)),
        "damaged gzip": with_data(message(b"abc", 1), GZIP),
        "cut gzip": with_data(message(ZIPPED[:-1], 1), GZIP),
        "more after gzip": with_data(message(ZIPPED * 2, 1), GZIP),
        "a bad timeout": changed("grpc-timeout", "soon"),
    },
    "UNIMPLEMENTED": {
        "no message": with_data(b""),
        "two messages": with_data(message(b"") * 2),
        "an unknown encoding": with_data(message(ZIPPED, 1), ("grpc-encoding", "zstd")),
    },
    "RESOURCE_EXHAUSTED": {
        "a huge message": with_data(message(b"", length=2**32 - 1)),
        "long metadata": changed("a", "b" * 40_000),
    },
    "DEADLINE_EXCEEDED": {
        "before its request": opening(1, "echo", ("grpc-timeout", "0n")),
        "in its handler": call(1, "wait", b"", ("grpc-timeout", "2m")),
    },
    "415": {kind: changed("content-type", kind) for kind in ("text/plain", "application/grpc-web")},
    "405": {"GET": changed(":method", "GET")},
}


@pytest.mark.parametrize(
    ("outcome", "sent"),
    [pytest.param(code, sent, id=name) for code, cases in FAULTS.items() for name, sent in cases.items()],
)
def test_a_fault_ends_only_its_call(served, outcome, sent):
    with Raw(served) as client:
        client.send(sent)
        answer = client.answer(1)
        assert outcome in (answer.reset, answer.status, answer.fields.get(":status"))
        client.send(call(3, "echo", b"a", ("grpc-timeout", "99999999H")))
        assert client.answer(3).data == message(b"a")


def test_mutated_conversations_break_nothing(served):
    good = setting(4, 9) + call(1, "echo", b"abcdefg") + opening(3, "chat", GZIP) + widen(1, 99)
    good += (
        frame(DATA, PADDED, 3, b"\1" + message(ZIPPED, 1) + b"\0") + reset(3) + frame(PING, payload=bytes(8))
    )

    @settings(max_examples=150)
    @given(st.lists(st.tuples(st.integers(0, len(good) - 1), st.integers(0, 255)), min_size=1, max_size=4))
    def check(changes):
        sent = bytearray(good)
        for place, byte in changes:
            sent[place] = byte
        with Raw(served) as client:
            client.send(sent)
            let_it_read()
            client.socket.shutdown(1)
            client.goodbyes()

    check()
    until(lambda: not served.connections)


def test_stopping_takes_the_calls_that_crossed_its_goodbye(served):
    with Raw(served) as client:
        client.next(SETTINGS)
        stopping = served.begin_to_stop(60)
        assert client.next(GOAWAY).last_stream_id == 2**31 - 1
        client.send(call(1, "wait"), frame(PING, 1, 0, client.next(PING).opaque_data), call(3, "echo"))
        assert client.next(GOAWAY).last_stream_id == 1
        assert client.answer(3).reset == Codes.REFUSED_STREAM
        served.open_gate()
        assert (client.answer(1).status, client.goodbyes()) == ("OK", [])
    until(stopping.done)


def test_a_handshake_that_outlasts_the_server_is_not_served(serve, tmp_path):
    served = serve(tls := issue(tmp_path / "tls", trustme.CA()))
    with Raw(served, b"") as client:
        let_it_read()
        run_on_loop(served.server.stop(0))

        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            client.secure(tls)
            client.send(PREFACE)
            assert not client.receive()
