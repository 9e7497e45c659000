import pytest

from tests.tools.loadtest.mock_server import mock_server


@pytest.fixture
def server():
    with mock_server() as mock:
        yield mock
