"""Connections that are silent, half-sent, refused, gone, or too many."""

import contextlib
import http.client
import resource
import socket
import struct
import subprocess
import sys
import time

import grpc
import psutil
import pytest
import trustme

from tests.support.certificates import client_context, issue
from tests.support.frames import (
    CONTINUATION,
    HEADERS,
    PREFACE,
    SETTINGS,
    STREAMS,
    RawClient,
    call,
    connect,
    frame,
    message,
)
from tests.support.listener import LIMIT, Listener
from tests.support.processes import ROOT, wait_until
from tests.support.triton import fetch

POST = b"POST /echo HTTP/1.1\r\nHost: here\r\n"
UNFINISHED_HTTP = [
    b"",
    POST[:9],
    POST,
    POST + b"Content-Length: 9\r\n\r\nabc",
    POST + b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n",
    POST + b"Content-Length: 0\r\n\r\n",  # which is answered, and then idle
    POST + b"Content-Length: 0\r\n\r\n" + POST,
]
GREETING = PREFACE + frame(SETTINGS)
UNFINISHED_GRPC = [
    b"",
    PREFACE[:9],
    PREFACE,
    GREETING[:-1],
    GREETING + call(1, "echo")[:4],
    GREETING + call(1, "echo")[:20],
    GREETING + call(1, "echo", b"abc")[:-1],
    GREETING + frame(HEADERS, 0, 1),
    GREETING + frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1),
]


def all_are_closed(beginnings):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(connect(address)) for address, _ in beginnings]
        for each, (_, sent) in zip(sockets, beginnings, strict=True):
            each.sendall(sent)
        for each in sockets:
            while each.recv(1 << 16):  # it raises if the server never hangs up
                pass
    return True


def test_silent_and_half_sent_connections_are_closed():
    with Listener(patience=0.3) as listener, RawClient(listener.address) as idle:
        beginnings = [(listener.http_address, sent) for sent in UNFINISHED_HTTP]
        assert all_are_closed(beginnings + [(listener.address, sent) for sent in UNFINISHED_GRPC])
        idle.send(call(1, "echo"))
        assert idle.answer(1).status == "OK"


def test_a_frame_that_comes_slowly_is_waited_for():
    with Listener(patience=0.5) as listener, RawClient(listener.address) as client:
        sent = call(1, "echo")
        for byte in sent[:24]:
            client.send(bytes([byte]))
            time.sleep(0.05)
        client.send(sent[24:])
        assert client.answer(1).status == "OK"


def test_an_idle_connection_takes_little_memory():
    line, count = [sys.executable, "-m", "tests.support.listener"], 800
    with (
        subprocess.Popen(line, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        contextlib.ExitStack() as stack,
    ):
        address, process = server.stdout.readline().split()[0], psutil.Process(server.pid)
        stack.enter_context(RawClient(address)).settle()
        before = process.memory_info().rss
        for _ in range(count):
            stack.enter_context(RawClient(address)).settle()
        assert (process.memory_info().rss - before) / count < 18 << 10


def test_unfinished_tls_handshakes_are_closed(tmp_path):
    with Listener(patience=0.3, tls=issue(tmp_path / "tls", trustme.CA())) as listener:
        ports = listener.address, listener.http_address
        assert all_are_closed([(address, sent) for address in ports for sent in (b"", b"\x16\x03\x01")])


@pytest.mark.parametrize("secure", [False, True])
def test_an_early_refusal_reaches_an_http_client_that_sends_all_before_it_reads(tmp_path, secure):
    tls = issue(tmp_path / "tls", trustme.CA()) if secure else None
    with Listener(token="right", tls=tls) as listener:
        for path, token, status in [
            ("/echo", "wrong", 401),
            ("/absent", "right", 404),
            ("/echo", "right", 413),
        ]:
            headers, context = {"Authorization": f"Bearer {token}"}, tls and client_context(tls)
            assert (
                fetch(listener.http_address, "POST", path, bytes(4 * LIMIT), headers, context).status
                == status
            )


def test_calls_end_when_their_client_vanishes(listener):
    with RawClient(listener.address) as client:
        client.send(*(call(stream, "wait") for stream in STREAMS[:20]))
        wait_until(lambda: listener.running == 20)
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_until(lambda: not listener.running)


def test_idle_connections_do_not_keep_a_server_from_stopping(listener):
    idle_http = contextlib.closing(http.client.HTTPConnection(listener.http_address))
    with idle_http as idle, connect(listener.address) as greeting, RawClient(listener.address) as client:
        greeting.sendall(PREFACE[:9])
        idle.request("GET", "/echo")
        assert idle.getresponse().status == 200
        client.settle()
        listener.stop(600).result(30)


def test_connections_leave_half_of_few_descriptors_free_and_all_recovers():
    descriptors = 200
    line = ["prlimit", f"--nofile=100:{descriptors}", sys.executable, "-m", "tests.support.listener"]
    with subprocess.Popen(line, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address, http_address = server.stdout.readline().split()
        process = psutil.Process(server.pid)
        before = process.num_fds()
        assert process.rlimit(resource.RLIMIT_NOFILE) == (descriptors, descriptors)
        with contextlib.ExitStack() as stack:
            taken = [stack.enter_context(RawClient(address)) for _ in range(descriptors // 2 - before)]
            taken[-1].settle()
            for port in [address, http_address] * descriptors:
                assert stack.enter_context(connect(port)).recv(1) == b""
            for client in taken:
                client.send(call(1, "echo", b"a"))
                assert client.answer(1).data == message(b"a")
        wait_until(lambda: process.num_fds() <= before)
        assert fetch(http_address, "POST", "/echo", b"a").body == b"a"
        with grpc.insecure_channel(address) as channel:
            assert channel.unary_unary("/t/echo")(bytes(600_000), timeout=30) == bytes(600_000)
