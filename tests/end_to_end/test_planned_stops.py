"""What a gateway and a worker that get SIGTERM wait for."""

import json
from urllib.request import urlopen

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import dinfer
from dinfer import timers
from tests.runtime.test_state import accumulator
from tests.runtime.wire.test_grpc_port import connections_to
from tests.support.load import steady_load
from tests.support.models import tflite_file
from tests.support.processes import is_alive, running, wait_until


def test_an_open_sequence_keeps_its_connection_its_worker_and_its_gateway(tmp_path, shorten):
    shorten(timers.UNREADY, 0)
    shorten(timers.CONNECTION_AGE, 0.5)
    line = "serve", tflite_file(tmp_path, accumulator(False)), "--name", "sum", "--replicas", 1
    log = tmp_path / "log"
    with (
        log.open("w") as errors,
        running(*line, "--grpc-port", 0, stderr=errors) as server,
        dinfer.Client(server.address) as client,
    ):

        def step(**options):
            return client.infer("sum", {"x": np.float32([1])}, sequence="s", **options)["y"].item()

        assert step() == 7**2
        connection, status = connections_to(server.address), client.status()
        gateway, worker = (psutil.Process(each["pid"]) for each in (status["gateway"], *status["workers"]))
        worker.terminate()
        wait_until(lambda: "Moved a worker" in log.read_text(), 60)
        assert (step(), connections_to(server.address)) == (8**2, connection)

        with grpc.insecure_channel(server.address) as channel:
            watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=20)
            assert next(watch).status == HealthCheckResponse.SERVING
            gateway.terminate()
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            assert [step(), step(sequence_end=True)] == [9**2, 10**2]
            with pytest.raises(grpc.RpcError, match="The server is stopping"):
                next(watch)
        wait_until(lambda: not is_alive(gateway) and not is_alive(worker))
        with grpc.insecure_channel(server.address) as channel:
            first = HealthStub(channel).Check(HealthCheckRequest(), timeout=60, wait_for_ready=True)
            assert first.status == HealthCheckResponse.SERVING
        assert "Lost" not in log.read_text()

        # The only gateway: a port that was closed for a moment would fail these, which try only once.
        def ask_and_check(number):
            x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([1]))
            once = {"sequence_id": number + 1, "sequence_start": True, "sequence_end": True}
            with triton.InferenceServerClient(server.address) as new:
                assert (kept, new)[number % 2].infer("sum", [x], **once).as_numpy("y") == 7**2
            with urlopen(f"http://{http}/v2/models/sum", timeout=20) as answer:
                assert json.load(answer)["name"] == "sum"

        http = server.ready["http_address"]
        second = psutil.Process(client.status()["gateway"]["pid"])
        with triton.InferenceServerClient(server.address) as kept, steady_load(ask_and_check):
            second.terminate()
            wait_until(lambda: not is_alive(second), 60)
