"""Tokens and TLS on the ports of a gateway that runs in this process, with no model."""

import base64
import contextlib
import dataclasses
import http.client
import logging
import re
from unittest import mock

import grpc
import pytest
import trustme
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tritonclient.grpc import service_pb2

import dinfer
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.pool import POOL
from dinfer.serving.gateway import server
from dinfer.serving.gateway.access import Access
from dinfer.serving.gateway.server import Gateway
from dinfer.serving.gateway.settings import GatewaySettings
from tests.support.certificates import client_context, issue
from tests.support.triton import fetch

TOKEN, CONTROL_TOKEN = "the-inference-token-of-these-tests", "the-control-token-of-these-tests"
OPEN_CALLS = {"ServerLive", "ServerReady", "ModelReady", "Check", "Watch"}
CONTROL_CALLS = {"RepositoryModelLoad", "RepositoryModelUnload", "Faults"}
WRONG = ["", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Token {TOKEN}", "Bearer "]


@contextlib.contextmanager
def gateway(access, tls=None):
    switches = {field.name: False for field in dataclasses.fields(GatewaySettings) if field.type is bool}
    ports = {"host": "127.0.0.1", "grpc_port": 0, "http_port": 0, "metrics_port": 0}
    limits = {"max_request_bytes": 1 << 20, "max_queue": 8, "max_queue_bytes": 1 << 20}
    settings = GatewaySettings(**switches, **ports, **limits, access=access, tls=tls, worker_tls=None)
    logger, started = logging.getLogger("dinfer"), Gateway()
    # A gateway takes its process's log for its own.
    with mock.patch.multiple(logger, handlers=[], propagate=True, level=logger.level):
        started.addresses = started.start(settings)
    try:
        yield started
    finally:
        started.stop()


@pytest.fixture(scope="module")
def guarded():
    with (
        mock.patch.object(server, "Routes", wraps=server.Routes) as routes,
        gateway(Access(TOKEN, CONTROL_TOKEN)) as started,
    ):
        started.routes = [call.args[0] for call in routes.call_args_list]
        yield started


def every_call(channel):
    """Those of each service that the server lists, and all of Triton's."""
    (listed,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        iter([reflection_pb2.ServerReflectionRequest(list_services="")]), metadata=rpc.bearer(TOKEN)
    )
    services = [POOL.FindServiceByName(each.name) for each in listed.list_services_response.service]
    services += service_pb2.DESCRIPTOR.services_by_name.values()
    return {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}


def status_of(channel, method, authorization):
    metadata = [("authorization", authorization)] if authorization else []
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    call.cancel()
    return "OK", ""


def test_every_call_but_health_needs_the_token(guarded):
    with grpc.insecure_channel(guarded.addresses.grpc) as channel:
        calls = every_call(channel)
        names = {method.rpartition("/")[2] for method in calls}
        assert {"ServerReflectionInfo", "Status", "LogSettings", *OPEN_CALLS, *CONTROL_CALLS} < names
        for method in calls:
            name = method.rpartition("/")[2]
            for authorization in WRONG:
                expected = "OK" if name in OPEN_CALLS else "UNAUTHENTICATED"
                assert status_of(channel, method, authorization)[0] == expected, method
            usual, control = (status_of(channel, method, f"Bearer {t}") for t in (TOKEN, CONTROL_TOKEN))
            assert "UNAUTHENTICATED" not in (usual[0], control[0])
            assert ("control token" in usual[1], "control token" in control[1]) == (
                name in CONTROL_CALLS,
                False,
            )


def every_route(started):
    for address, routes in zip(started.addresses[1:], started.routes, strict=True):
        for route in routes:
            for method in ("GET", "POST") if route.method == "*" else (route.method,):
                yield address, method, re.sub(r"\{.*?\}|\*", "1", route.path)


def test_every_route_but_health_needs_the_token(guarded):
    routes = list(every_route(guarded))
    assert {"/", "/metrics", "/v2/models/1/infer"} < {path for _, _, path in routes}
    for address, method, path in routes:
        is_open = re.fullmatch(r"/v2/health/(live|ready)|/v2/models/.*/ready", path)
        for authorization in WRONG:
            status = fetch(address, method, path, headers={"Authorization": authorization}).status
            assert status in ((200, 400) if is_open else (401,)), (method, path)
        usual, control = (
            fetch(address, method, path, headers={"Authorization": f"Bearer {token}"})
            for token in (TOKEN, CONTROL_TOKEN)
        )
        assert 401 not in (usual.status, control.status)
        assert (b"control token" in usual.body) == path.endswith("load")
        assert b"control token" not in control.body


def test_a_browsers_password_is_good_only_for_reading(guarded):
    def status(method, path, password):
        headers = {"Authorization": "Basic " + base64.b64encode(b"anyone:" + password).decode()}
        return fetch(guarded.addresses.http, method, path, headers=headers).status

    assert [status("GET", "/v2", password) for password in (TOKEN.encode(), b"wrong", b"\xff")] == [
        200,
        401,
        401,
    ]
    assert status("POST", "/v2/repository/index", TOKEN.encode()) == 401


@pytest.mark.parametrize(
    ("access", "given", "infers", "loads"),
    [
        (Access(), "", True, True),
        (Access(TOKEN), TOKEN, True, True),
        (Access(None, CONTROL_TOKEN), "", True, False),
        (Access(None, CONTROL_TOKEN), CONTROL_TOKEN, True, True),
    ],
)
def test_with_only_one_token_or_none(access, given, infers, loads):
    with gateway(access) as started, grpc.insecure_channel(started.addresses.grpc) as channel:
        inference, load = (
            status_of(channel, f"/inference.GRPCInferenceService/{call}", f"Bearer {given}")
            for call in ("ModelInfer", "RepositoryModelLoad")
        )
    assert (inference[0] != "UNAUTHENTICATED", "token" not in load[1]) == (infers, loads)
    assert TOKEN not in repr(access)
    assert CONTROL_TOKEN not in repr(access)


def test_the_client_says_that_its_token_was_refused(guarded, monkeypatch):
    with dinfer.Client(guarded.addresses.grpc) as client, pytest.raises(dinfer.Error, match="DINFER_TOKEN"):
        client.status()
    monkeypatch.setenv("DINFER_TOKEN", TOKEN)
    with dinfer.Client(guarded.addresses.grpc) as client:
        assert client.status()["models"] == []


def grpc_problem(address, tls):
    with dinfer.Client(address, tls=tls) as client:
        try:
            client.status(timeout=30)
        except dinfer.Error as error:
            return str(error)
    return None


def answers_http(address, tls):
    try:
        return bool(fetch(address, "GET", "/metrics", context=tls and client_context(tls)).status)
    except (OSError, http.client.HTTPException):
        return False


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_every_port(tmp_path, mutual):
    ours, theirs = trustme.CA(), trustme.CA()
    own, member = issue(tmp_path / "server", ours), issue(tmp_path / "member", ours, "member")
    stranger = issue(tmp_path / "stranger", theirs, "stranger", trusting=ours)
    with gateway(Access(), own if mutual else dataclasses.replace(own, ca=None)) as started:
        for tls, expected in [
            (member, None),
            (dinfer.Tls(ca=member.ca), "a certificate" if mutual else None),
            (stranger, "a certificate" if mutual else None),
            (issue(tmp_path / "doubter", ours, "doubter", trusting=theirs), "CERTIFICATE_VERIFY_FAILED"),
            (None, "does it want TLS"),
        ]:
            problem = grpc_problem(started.addresses.grpc, tls or False)
            assert expected in problem if expected else problem is None, problem
            assert [answers_http(address, tls) for address in started.addresses[1:]] == [not expected] * 2


def test_a_certificate_for_another_name_and_tls_to_a_plain_port(guarded, tmp_path):
    other = issue(tmp_path / "server", trustme.CA(), "other.example")
    with gateway(Access(), other) as started:
        assert "Hostname Verification" in grpc_problem(started.addresses.grpc, other)
    assert "it answers without TLS" in grpc_problem(guarded.addresses.grpc, other)


def test_files_that_are_no_use_are_named_before_anything_starts(tmp_path):
    one, other = (issue(tmp_path / name, trustme.CA()) for name in ("one", "other"))
    for files, expected in [
        ({"cert": one.cert, "key": other.key}, "are not a certificate and its key"),
        ({"cert": one.cert, "key": tmp_path / "absent"}, "Cannot read .*absent"),
        ({"cert": one.cert, "key": one.key, "ca": one.key}, "holds no certificate"),
        ({"cert": one.cert}, "give both"),
        ({"ca": one.ca}, "needs a certificate"),
    ]:
        with pytest.raises(dinfer.Error, match=expected):
            dinfer.serve("absent.onnx", tls=dinfer.Tls(**files))
