"""An ensemble of Python models, an ONNX model and a call between models, while its workers are killed."""

import numpy as np
import psutil

import dinfer
from tests.support.load import steady_load
from tests.support.models import floats
from tests.support.pipelines import add_ensemble, add_python_model, ensemble, step
from tests.support.processes import wait_until, wait_until_idle
from tests.support.shared_server import workers_of
from tests.support.triton import add_model, listed

TENSORS = listed("input", "x", -1) + listed("output", "y", -1)
# Each takes long enough to be busy when it is killed.
PYTHON_MODELS = {
    "first": "time.sleep(0.003); y = x + 1",
    "caller": "y = call('callee', x) - x",
    "callee": "time.sleep(0.003); y = abs(x)",
}


def test_no_request_is_lost_while_the_worker_of_each_step_and_of_a_callee_is_killed(ray_address, tmp_path):
    for name, body in PYTHON_MODELS.items():
        add_python_model(tmp_path, name, TENSORS, body)
    add_model(tmp_path, "network", "(float[n] x, float[n] other) => (float[n] y) { y = Mul(x, other) }")
    steps = step("first", "x", "y=a"), step("caller", "x=a", "y=b"), step("network", "x=b other=a", "y")
    add_ensemble(tmp_path, "pipeline", ensemble(TENSORS, *steps))

    def ask(number):
        x = floats((8, 100_000)[number % 2], seed=number)  # small tensors are sent, and large ones held
        answer = client.infer("pipeline", {"x": x}, timeout=60)
        np.testing.assert_array_equal(answer["y"], (abs(x + 1) - (x + 1)) * (x + 1))

    def pid_of(model):
        return next((worker["pid"] for worker in workers_of(client, model) if worker["reachable"]), None)

    with dinfer.serve(tmp_path, replicas=1) as server, dinfer.Client(server.address) as client:
        with steady_load(ask, threads=6, flat_out=True) as load:
            for models in (["first"], ["callee"], ["caller", "network"]):
                victims = {model: pid_of(model) for model in models}
                for pid in victims.values():
                    psutil.Process(pid).kill()
                for model, pid in victims.items():
                    wait_until(lambda model=model, pid=pid: pid_of(model) not in (None, pid), 60)
                load.goes_on()
        status = client.status()
        assert status["replacements"] == 4
        assert status["gateway"]["retries"] > 0
        wait_until_idle(client)
