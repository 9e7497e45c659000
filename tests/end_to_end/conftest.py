"""The shared server, and Triton's two clients for the `server` of a test's module.

A module may have a `client` of its own.
"""

import pytest
import tritonclient.grpc as by_grpc
import tritonclient.http as by_http

import dinfer
from tests.support.shared_server import SharedServer


@pytest.fixture(scope="session")
def shared_server(ray_address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    allowed = {"allow_model_control": True, "allow_fault_injection": True, "allow_client_shm": True}
    with dinfer.serve(folder, replicas=1, **allowed) as server:
        yield SharedServer(server, folder)


@pytest.fixture(scope="module")
def shared(shared_server):
    """The shared server, with no model but those of this module."""
    yield shared_server
    shared_server.clear()


@pytest.fixture(params=[by_grpc, by_http], ids=["grpc", "http"])
def api(request):
    return request.param


@pytest.fixture
def client(server, api):
    with api.InferenceServerClient(server.address if api is by_grpc else server.http_address) as opened:
        yield opened
