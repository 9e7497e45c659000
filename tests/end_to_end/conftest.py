"""Triton's two clients, for the `server` of a test's module. A module may have a `client` of its own."""

import pytest
import tritonclient.grpc as by_grpc
import tritonclient.http as by_http


@pytest.fixture(params=[by_grpc, by_http], ids=["grpc", "http"])
def api(request):
    return request.param


@pytest.fixture
def client(server, api):
    with api.InferenceServerClient(server.address if api is by_grpc else server.http_address) as opened:
        yield opened
