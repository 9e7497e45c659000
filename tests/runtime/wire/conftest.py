import pytest

from tests.support.listener import Listener
from tests.support.processes import wait_until


@pytest.fixture
def listener():
    with Listener() as started:
        yield started
    wait_until(lambda: not started.running)
