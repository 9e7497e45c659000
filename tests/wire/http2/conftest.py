import logging

import pytest

from dinfer.wire.loop import run_on_loop
from tests.wire.http2.rig import Served, until


@pytest.fixture
def serve(caplog):
    """Afterwards the loop must have met no exception, and each connection must have given all back."""
    started = []
    yield lambda tls=None: started.append(Served(tls)) or started[-1]
    for served in started:
        connections = served.connections
        run_on_loop(served.server.stop(0))
        until(lambda: not served.connections and not served.running)  # noqa: B023
        for each in connections:
            until(lambda: each._budget.left == each._budget._size and not each._calls)  # noqa: B023
    records = caplog.get_records("call") + caplog.records
    assert not [each for each in records if each.name == "asyncio" and each.levelno >= logging.WARNING]


@pytest.fixture
def served(serve):
    return serve()
