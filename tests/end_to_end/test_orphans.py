"""A standalone worker outlives its servers. Here it runs in this process, with shorter periods."""

import contextlib
import math
import threading

import numpy as np
import pytest

import dinfer
from dinfer import timers
from dinfer.backend.registry import parse_choices
from dinfer.ir.dialects.files import read_model
from dinfer.runtime import settings
from dinfer.runtime.wire.tokens import user_token
from dinfer.runtime.wiring import wire_alone
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer_workers.worker import Worker
from tests.support.models import onnx_file
from tests.support.processes import wait_until

ABS = "(float[2] x) => (float[2] y) { y = Abs(x) }"


def start_worker(port=0):
    choice = parse_choices("board=reference")[0]
    patient = settings.WorkerSettings(hang_timeout=math.inf, standalone=True)
    return contextlib.closing(Worker(choice, "127.0.0.1", port, user_token(), patient))


def models_on(worker):
    with contextlib.closing(WorkerClient(worker.address, user_token(), standalone=True)) as client:
        return {partition.key.model for partition in client.info.partitions}


@pytest.fixture
def path(tmp_path, shorten):
    shorten(timers.RENEWAL, 0.1)
    return onnx_file(tmp_path, ABS)


def test_the_plan_of_a_server_that_is_gone_is_unloaded_and_no_other(path):
    with start_worker() as worker:
        alive, killed = (WorkerClient(worker.address, user_token(), standalone=True) for _ in range(2))
        alive.load(wire_alone(read_model(path), "alive")[1], threads=1)
        threading.Thread(target=alive.wait_until_lost, daemon=True).start()
        killed.load(wire_alone(read_model(path), "killed")[1], threads=1)
        wait_until(lambda: models_on(worker) == {"alive"})
        assert (alive.is_still_there(), killed.is_still_there()) == (True, False)
        alive.close()
        killed.close()


@pytest.mark.usefixtures("ray_address")
def test_a_server_loads_again_whatever_its_worker_has_lost(path, monkeypatch):
    def answers():
        with contextlib.suppress(dinfer.Error):
            return client.infer("model", {"x": np.float32([-1, 2])}, timeout=1)["y"].tolist() == [1, 2]

    def replacements():
        return client.status()["replacements"]

    with contextlib.ExitStack() as running:
        worker = running.enter_context(start_worker())
        port = int(worker.address.rpartition(":")[2])
        with dinfer.serve(path, remote=worker.address) as server, dinfer.Client(server.address) as client:
            for restarts in (1, 2):
                running.close()
                worker = running.enter_context(start_worker(port))
                wait_until(lambda: replacements() == restarts and answers())  # noqa: B023
            with monkeypatch.context() as cut_off:
                cut_off.setattr(WorkerClient, "_renew", lambda *_: True)
                wait_until(lambda: not models_on(worker))
            wait_until(lambda: replacements() == 3 and answers())
