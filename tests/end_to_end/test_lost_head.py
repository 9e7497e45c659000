"""Ray's head is lost with its whole host, and a new one takes its state from Redis.

It stays away for 90 s, which is longer than Ray waits by default. One node has no dinfer, so that its code
comes through Redis. tests/kubernetes has a shorter form, which always runs.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dinfer
from tests.support.hosts import isolated_hosts, ray_environment, redis_server
from tests.support.load import steady_load
from tests.support.models import floats, onnx_file
from tests.support.processes import DINFER, wait_until

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, a) }"
TOKEN = "open-sesame"
PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"

pytestmark = pytest.mark.skipif(
    int(os.environ.get("DINFER_EFFORT", "1")) < 2, reason="it takes minutes, so it needs DINFER_EFFORT=2"
)


@pytest.fixture
def hosts():
    """As docs/guides/cluster.md says to start them."""
    redis, password = redis_server(), secrets.token_hex(16)
    with isolated_hosts(3) as hosts:
        for path in Path(sysconfig.get_path("purelib")).glob("*dinfer*"):
            hosts[2].hide(path)
        hosts[2].env["PYTHONPATH"] = ""
        shared = ray_environment(hosts.shared) | {"DINFER_TOKEN": TOKEN}
        for host in hosts:
            host.env |= shared
        store = hosts.switch.address
        hosts.switch.run(redis, "--bind", store, "--requirepass", password, "--daemonize", "yes")
        head = "--head", "--include-dashboard=false", "--num-cpus=0", f"--redis-password={password}"
        hosts.start_head = lambda: hosts[0].start_ray(*head, env={"RAY_REDIS_ADDRESS": f"{store}:6379"})
        hosts.start_head()
        hosts.ray = f"{hosts[0].address}:6379"
        patient = {PATIENCE: "86400"}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda host: host.start_ray(f"--address={hosts.ray}", env=patient), hosts[1:]))
        yield hosts


@contextlib.contextmanager
def impatient_program(host, ray):
    """It shows what becomes of a process whose wait is shorter than the head's absence."""
    script = f"import ray, time; ray.init({ray!r}); print(flush=True)\nwhile ray.nodes(): time.sleep(0.5)"
    line, variables = [*host.prefix, sys.executable, "-c", script], os.environ | host.env | {PATIENCE: "5"}
    with subprocess.Popen(line, env=variables, stdout=subprocess.PIPE) as program:
        try:
            assert program.stdout.readline()
            yield program
        finally:
            program.kill()


def workers(client):
    return {(each["host"], each["pid"]) for each in client.status()["workers"] if each["reachable"]}


def kill_one(hosts, client, name):
    pid = min(pid for host, pid in workers(client) if host == name)
    next(host for host in hosts if host.name == name).kill(pid)
    return name, pid


def wait_for_replacement(client, lost):
    wait_until(lambda: len(found := workers(client)) == 2 and lost not in found, 90)


@pytest.mark.timeout(900)
def test_no_request_fails_and_the_coordinators_take_everything_up_again(hosts, monkeypatch):
    """Of three deployments, one has its coordinator on the head, and one is stopped while that is away."""
    model, door = onnx_file(hosts.shared, CHAIN), hosts[1].address
    monkeypatch.setattr("tests.support.load._LONGEST_SECONDS", 900)

    def serving(host, name, port, replicas=2, *more):
        places = "--ray", hosts.ray, "--host", "0.0.0.0", "--resource", f"gateway.node:{door}=0.01"
        own = "--deployment", name, "--grpc-port", port, "--replicas", replicas
        return stack.enter_context(host.running("serve", model, *places, *own, *more))

    def connect(port):
        return stack.enter_context(dinfer.Client(hosts.forward(f"{door}:{port}"), token=TOKEN))

    def ask(number):
        x = floats(1000, seed=number)
        np.testing.assert_array_equal(clients[number % 2].infer("model", {"x": x}, timeout=30)["y"], -2 * x)

    with contextlib.ExitStack() as stack:
        on_head = "first", 7001, 2, "--detach"
        starts = (hosts[0], *on_head), (hosts[1], "second", 7002), (hosts[1], "third", 7003, 1)
        with ThreadPoolExecutor() as pool:
            _, elsewhere, stopped = pool.map(lambda start: serving(*start), starts)
        clients = first, second = connect(7001), connect(7002)
        load = stack.enter_context(steady_load(ask, threads=2))
        gateways = [client.status()["gateway"]["pid"] for client in clients]
        before = workers(first) | workers(second)
        with impatient_program(hosts[1], hosts.ray) as impatient, hosts.losing(hosts[0]):
            stopped.inner.terminate()  # before it has noticed
            due = time.monotonic() + 90
            wait_until(lambda: "head at 198.18.0.1:6379 does not answer" in elsewhere.log())
            lost = [kill_one(hosts, client, "h2") for client in clients]
            assert stopped.wait(60) == 0
            wait_until(lambda: "Lost the" in elsewhere.log())
            assert impatient.wait(60) != 0
            while time.monotonic() < due:
                load.goes_on()
        hosts.start_head()
        assert "Adopting 1 worker and 1 gateway" in serving(hosts[0], *on_head).log()
        for client, worker in zip(clients, lost, strict=True):
            wait_for_replacement(client, worker)
        assert before - workers(first) - workers(second) == set(lost)

        lost = [kill_one(hosts, client, "h3") for client in clients]
        for client, worker in zip(clients, lost, strict=True):
            wait_for_replacement(client, worker)
        load.end()
        assert [client.status()["gateway"]["pid"] for client in clients] == gateways
        assert (elsewhere.log().count("Lost the"), elsewhere.log().count("answers again")) == (2, 1)
        refusal = hosts[1].run(DINFER, "stop", "third", "--ray", hosts.ray, check=False).stderr
        assert "has no deployment 'third'" in refusal
