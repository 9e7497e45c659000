"""While an engine compiles with the GIL held, only a worker's core answers. That is no fault."""

import contextlib
import math
import threading
import time

import pytest

from dinfer import timers
from dinfer.backend.registry import parse_choices
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.tokens import user_token
from dinfer.serving.coordinator import processes, worker_client
from dinfer_workers.orphans import Orphans
from dinfer_workers.worker import Worker
from tests.support.processes import wait_until


@pytest.fixture
def new_worker():
    """Starts one in this process, and gives its client. Each `Describe` passes through `Orphans.renew`."""

    def start():
        settings = WorkerSettings(hang_timeout=math.inf, standalone=True)
        worker = Worker(parse_choices("reference")[0], "127.0.0.1", 0, user_token(), settings)
        cleanup.callback(worker.close)
        client = worker_client.WorkerClient(worker.address, user_token(), standalone=True)
        cleanup.callback(client.close)
        return client

    with contextlib.ExitStack() as cleanup:
        yield start


def test_a_slow_renewal_does_not_end_the_watch(new_worker, shorten, monkeypatch):
    def renew_slowly(_, plan_ids):
        time.sleep(0.2)
        renewals.append(plan_ids)
        return []

    client, renewals = new_worker(), []
    shorten(timers.RENEWAL, 0.01)
    monkeypatch.setattr(worker_client, "_PROBE_SECONDS", 0.05)
    monkeypatch.setattr(Orphans, "renew", renew_slowly)
    (watch := threading.Thread(target=client.wait_until_lost, daemon=True)).start()
    wait_until(lambda: len(renewals) >= 3 or not watch.is_alive())
    assert watch.is_alive()


def test_a_link_to_a_busy_worker_is_left_for_later(new_worker, monkeypatch):
    def renew_when_free(*_):
        free.wait(60)
        return []

    one, other, free = new_worker(), new_worker(), threading.Event()
    monkeypatch.setattr(Orphans, "renew", renew_when_free)
    try:
        assert processes._link(one, other) is False
    finally:
        free.set()
    assert processes._link(one, other) is True
